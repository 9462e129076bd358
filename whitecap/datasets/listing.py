"""The files under a dataset's folder, listed once."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from whitecap.datasets.folder_names import Kind, parse_name, place_of, split_of
from whitecap.datasets.records import ASIDE_FOLDERS, RECORDS_FILE, RUN_FILE
from whitecap.errors import WhitecapError

PICTURE_TYPES = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")


@dataclass(frozen=True, eq=False)
class Folder:
    path: Path
    parts: tuple[str, ...]  # below the root
    kind: Kind | None
    split: str | None
    place: tuple[str, ...]
    qualifiers: tuple[str, ...]  # of the names that say its kind: `day 1` for day1_masks
    pictures: list[str]
    other_files: list[str]


class File(NamedTuple):
    folder: Folder
    name: str

    @property
    def path(self) -> Path:
        return self.folder.path / self.name

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def path_from_root(self) -> str:
        return "/".join((*self.folder.parts, self.name))


def list_folders(root: Path) -> list[Folder]:
    if not root.is_dir():
        raise WhitecapError(f"{root} is not a folder.")
    return list(_walk(root))


def pictures_in(folders: Iterable[Folder]) -> list[File]:
    return [File(folder, name) for folder in folders for name in folder.pictures]


def files_in(folders: Iterable[Folder], *suffixes: str) -> list[File]:
    return [File(folder, name) for folder in folders for name in folder.other_files if name.lower().endswith(suffixes)]


def with_parents(root: Path) -> list[Path]:
    """`root`, and the folders above it for as long as it is only a part of a dataset, such as train/masks."""
    folders = [Path(os.path.abspath(root))]  # noqa: PTH100  links stay links
    while (name := parse_name(folders[-1].name)).kind or (name.split and name.is_plain):
        folders.append(folders[-1].parent)
    return folders


def _walk(root: Path) -> Iterator[Folder]:
    seen = set()
    for location, children, names in os.walk(root, followlinks=True):
        real = os.path.realpath(location)
        if real in seen:  # a link back up the tree would loop
            children.clear()
            continue
        seen.add(real)
        path = Path(location)
        children[:] = sorted(child for child in children if not child.startswith((".", "__MACOSX")))
        is_output = RUN_FILE in names and RECORDS_FILE in names
        if is_output:
            children[:] = [child for child in children if child not in ASIDE_FOLDERS]
        # A split's folder has these two files if a run's output was copied into it.
        if is_output and path != root and not parse_name(path.name).split:
            children.clear()
            yield Folder(path, path.relative_to(root).parts, "other", None, (), (), [], [RUN_FILE])
        else:
            yield _folder(path, path.relative_to(root).parts, sorted(name for name in names if name[0] != "."))


def _folder(path: Path, parts: tuple[str, ...], names: list[str]) -> Folder:
    telling = [name for name in map(parse_name, parts) if name.kind]
    kinds = [name.kind for name in telling]
    innermost = kinds[-1] if kinds else None
    return Folder(
        path,
        parts,
        kind="other" if "other" in kinds else innermost,
        split=split_of(parts),
        place=place_of(parts),
        qualifiers=tuple(word for name in telling for word in name.qualifiers),
        pictures=[name for name in names if name.lower().endswith(PICTURE_TYPES)],
        other_files=[name for name in names if not name.lower().endswith(PICTURE_TYPES)],
    )
