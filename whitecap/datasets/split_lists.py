"""Files that say which frames are in which split: plain lists, tables with a split column, JSON and YAML."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from whitecap.datasets.folder_names import parse_name, split_of, words_of
from whitecap.datasets.listing import Folder, files_in, with_parents
from whitecap.errors import WhitecapError

LISTS = (".txt", ".lst", ".list", ".csv", ".tsv")
TREES = (".json", ".yaml", ".yml")
SPLIT_COLUMNS = {"split", "set", "subset", "partition", "phase"}
HEADING_LINES = 5  # a title may stand above the headings
LARGEST_FILE = 32 << 20  # bytes


class Entry(NamedTuple):
    file: Path
    split: str
    names: list[str]  # the ways to read its line; the first that names a source counts


def find_lists(root: Path, folders: Sequence[Folder]) -> list[Path]:
    paths = []
    for folder in (folder for folder in folders if folder.kind != "other"):
        frames = {name.rpartition(".")[0] for name in folder.pictures} if folder.other_files else set()
        for file in files_in([folder], *LISTS, *TREES):
            if file.stem not in frames and _may_be_a_list(file.name, among_labels=folder.kind == "mask"):
                paths.append(file.path)
    if parse_name(root.name).kind and not parse_name(root.name).split:  # the lists lie beside the masks' folder
        above = with_parents(root)[1:2]
        near = [
            path
            for folder in above
            for pattern in ("*", "[Ss]plit*/*", "ImageSets/*/*")
            for path in folder.glob(pattern)
        ]
        paths += [path for path in sorted(near) if path.suffix.lower() in LISTS and _may_be_a_list(path.name, False)]
    # VOC's other folders of lists are for other tasks.
    for_segmentation = [path for path in paths if path.parent.name.lower() == "segmentation"]
    return for_segmentation or paths


def read_entries(path: Path) -> list[Entry]:
    split = parse_name(path.stem).split
    is_named = bool(split) or "split" in path.stem.lower()
    is_tree = path.suffix.lower() in TREES
    if not (is_named or is_tree or _has_split_column(path)):
        return []
    try:
        if is_tree:
            return _tree_entries(path, split)
        if path.stat().st_size > LARGEST_FILE:
            raise ValueError(f"It is over {LARGEST_FILE >> 20} MB")
        return list(_line_entries(path, path.read_text("utf-8-sig").splitlines(), split))
    except ValueError as error:
        if is_tree and not is_named:  # some other program's settings
            return []
        reason = "It is not UTF-8" if isinstance(error, UnicodeError) else error
        raise WhitecapError(
            f"{path} may list a split, and cannot be read. {reason}. Mend it, or pass --split all."
        ) from None


def _may_be_a_list(file_name: str, among_labels: bool) -> bool:
    stem, _, suffix = file_name.rpartition(".")
    if among_labels and any(char.isdigit() for char in stem):  # one frame's outlines
        return False
    if parse_name(stem).split or {"split", "splits"} & set(words_of(stem)):
        return True
    return suffix.lower() in ("csv", "tsv") or stem.lower() in ("data", "dataset")


def _has_split_column(path: Path) -> bool:
    with path.open("rb") as file:
        start = file.read(4096).replace(b"\0", b"").decode(errors="ignore")  # in any encoding
    return any(_split_column(line) is not None for line in start.splitlines()[:HEADING_LINES])


def _split_column(line: str) -> int | None:
    return next((index for index, cell in enumerate(_cells(line)) if cell.lower() in SPLIT_COLUMNS), None)


def _cells(line: str) -> list[str]:
    return [cell.strip(" \"'\ufeff") for cell in re.split(r"[,;\t|]", line)]


def _line_entries(path: Path, lines: list[str], split: str | None) -> Iterator[Entry]:
    lines = [line.strip() for line in lines if line.strip() and not line.startswith("#")]
    if any("\0" in line for line in lines):
        raise UnicodeError
    column = next((index for line in lines[:HEADING_LINES] if (index := _split_column(line)) is not None), None)
    is_understood = column is None or len(lines) == 1
    for line in lines:
        cells = _cells(line)
        words = [word for cell in cells for word in cell.split()]
        if column is not None:
            row_split = split_of(cells[column : column + 1]) or split
        else:
            row_split = split or split_of(filter(_is_split, words))
        # A row's number must not be taken for a frame's name, so file names are tried first.
        cells.sort(key=lambda cell: "." not in cell)
        if row_split:
            is_understood = True
            yield Entry(path, row_split, [line, *cells, *words])
    if not is_understood and "split" in "".join(lines[:HEADING_LINES]).lower():
        raise ValueError("Its split column holds none of train, val and test")


def _tree_entries(path: Path, split: str | None) -> list[Entry]:
    if path.stat().st_size > LARGEST_FILE:  # it holds annotations
        return []
    if path.suffix.lower() == ".json":
        tree = json.loads(path.read_bytes())
    else:
        import yaml  # slow to import, and seldom needed

        try:
            tree = yaml.load(path.read_bytes(), yaml.BaseLoader)
        except yaml.YAMLError as error:
            raise ValueError(error) from None
    if isinstance(tree, dict) and tree.keys() & {"annotations", "shapes", "objects"}:
        return []
    if isinstance(tree, dict) and "names" in tree:  # YOLO's settings, whose class names may include `train`
        tree = {key: value for key, value in tree.items() if _is_split(key)}
    return [Entry(path, found, names) for found, names in _leaves(tree, split)]


def _leaves(tree: Any, split: str | None) -> Iterator[tuple[str, list[str]]]:
    if isinstance(tree, list):
        for branch in tree:
            yield from _leaves(branch, split)
    elif isinstance(tree, dict):
        column = next((tree[key] for key in tree if key.lower() in SPLIT_COLUMNS and _is_split(tree[key])), None)
        for key, branch in tree.items():
            if _is_split(key):
                yield from _leaves(branch, parse_name(key).split)
            elif _is_split(branch):  # {"frame": "val"}
                yield from _leaves(key, parse_name(branch).split)
            elif not isinstance(branch, int):
                yield from _leaves(branch, parse_name(column).split if column else split)
    elif split and isinstance(tree, str | int):
        yield split, [str(tree)]


def _is_split(value: object) -> bool:
    if not isinstance(value, str) or not re.fullmatch(r"[A-Za-z_ -]+", value):
        return False
    return parse_name(value).is_plain and parse_name(value).split is not None
