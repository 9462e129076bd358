"""`--layout source`: the lists by which a dataset's loader finds its frames, written for the samples."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from whitecap.datasets.folder_names import TRAIN, TRAINVAL
from whitecap.datasets.listing import Folder
from whitecap.datasets.records import Record
from whitecap.datasets.sources import Source
from whitecap.datasets.split_lists import find_lists, read_entries
from whitecap.datasets.splits import FrameIndex
from whitecap.errors import WhitecapError
from whitecap.files import is_inside, make_folder, write_whole

LINE_LISTS = (".txt", ".lst", ".list")
LARS_LIST = "image_list.txt"


def lines_by_source(sources: Sequence[Source], root: Path, folders: Sequence[Folder]) -> dict[str, dict[Path, str]]:
    """For each source, the lists of its own split that name it or its recording, and the line that does."""
    lines: defaultdict[str, dict[Path, str]] = defaultdict(dict)
    entries = []
    for path in find_lists(root, folders):
        with suppress(WhitecapError):  # opening the dataset has said so
            entries += read_entries(path) if path.suffix.lower() in LINE_LISTS else []
    index = FrameIndex(sources if entries else [], root)
    for entry in entries:
        for source in (sources[row] for row in index.rows_of(entry)):
            split = source.split or TRAIN
            if entry.split == split or (entry.split == TRAINVAL and split != "test"):
                lines[source.name][entry.file] = entry.names[0]
    return dict(lines)


def with_mark(line: str, stem: str, mark: str) -> str:
    """`mark` after the stem of each file that the line names. A folder of that name stays as it is."""
    at_file_name = rf"""(?<![^\s/\\,;|"']){re.escape(stem)}(?!\d)(?=[^\s/\\,;|]*([\s,;|]|$))"""
    return re.sub(at_file_name, lambda found: found[0] + mark, line, flags=re.IGNORECASE)


def usual_lines(image: PurePosixPath, mask: PurePosixPath, split: str, is_listed: bool) -> Iterator[tuple[str, str]]:
    """The lists of the known layouts, and a sample's line in each. `is_listed` says that the dataset has its own."""
    if mask.parent.name == "semantic_masks":
        yield str(mask.parent.with_name(LARS_LIST)), mask.stem
        if image.parent.name == "images":  # LaRS's photos come in an archive of their own
            yield str(image.parent.with_name(LARS_LIST)), mask.stem
    elif mask.parent.name == "SegmentationClass" and not is_listed:
        yield str(mask.parents[1] / f"ImageSets/Segmentation/{split}.txt"), mask.stem
    elif mask.parent.name == "pylon_camera_node_label_id" and len(mask.parts) > 2 and not is_listed:
        yield str(mask.parents[2] / f"{split}.lst"), " ".join("/".join(one.parts[-3:]) for one in (image, mask))


def write_lists(folder: Path, records: Iterable[Record]) -> None:
    """They name the samples that are in the set and have both files. Lines that the user added stay."""
    own: defaultdict[str, dict[str, bool]] = defaultdict(dict)  # whether each line belongs in its list
    for record in records:
        if listed := record.get("listed"):
            is_there = "aside" not in record and all((folder / record[kind]).exists() for kind in ("image", "mask"))
            for name, line in listed.items():
                own[name][line] = own[name].get(line, False) or is_there
    for name, lines in own.items():
        if is_inside(name):
            _write_list(folder / name, {os.fsencode(line): belongs for line, belongs in lines.items()})


def _write_list(path: Path, own: dict[bytes, bool]) -> None:
    present = path.read_bytes() if path.exists() else b""
    if b"\0" in present:
        raise WhitecapError(f"{path} is not UTF-8, so it cannot be kept up to date. Save it as UTF-8, or delete it.")
    lines = [line.strip() for line in present.removeprefix(b"\xef\xbb\xbf").splitlines()]
    added = [line for line in lines if line and line not in own]
    content = b"".join(line + b"\n" for line in (*added, *sorted(line for line in own if own[line])))
    if content != present:
        make_folder(path.parent)
        write_whole(path, content)
