"""Finds masks and their photos in a folder, by the words in folder names and the ends of file names."""

import os
import re
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from whitecap.errors import WhitecapError

Kind = Literal["photo", "mask", "other"]

EXTENSIONS = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp")
# The first pattern that a folder's name holds decides. The innermost such folder decides for a file.
FOLDERS: tuple[tuple[Kind, str], ...] = (
    ("other", r"\b(imus?|panoptic|instances?|segmentationobject|conditions|images seq|label colou?r)\b"),
    ("photo", r"frames with annotations|pylon camera node$"),
    ("mask", r"\b(masks?|labels?|annotations?|ann|gts?|gtfine|gtcoarse|segmentationclass)\b"),
    ("photo", r"\b(images?|imgs?|photos?|frames|rgb|jpegimages|leftimg8bit)\b"),
)
# What a dataset appends to the stem that a mask and its photo share.
ENDINGS = {
    "mask": ("_gtfine_labelids", "_gtfine_labeltrainids", "_labelids", "_mask", "_label", "_seg", "_gt", "m"),
    "photo": ("_leftimg8bit", "_windshield_vis", "_front", "_camera_left", "_realsense", "_image", "_img"),
}
COMPANIONS = ("_color", "_instanceids", "_nir")  # other views of a frame, beside the ones that we read
SPLITS = {"train": "train", "training": "train", "val": "val", "valid": "val", "validation": "val"}
SPLITS |= {"test": "test", "testing": "test"}


class File(NamedTuple):
    folder: Path
    name: str
    place: tuple[str, ...]  # its folders below the root, less those that only say its kind

    @property
    def path(self) -> Path:
        return self.folder / self.name

    @property
    def stem(self) -> str:
        return self.name.rpartition(".")[0]

    @property
    def split(self) -> str | None:
        return split_of(self.place)


def find_files(root: Path, kind: Kind | None = None) -> tuple[list[File], list[File]]:
    """The masks and the photos under `root`. With `kind`, all its pictures are of that kind."""
    if not root.is_dir():
        raise WhitecapError(f"{root} is not a folder.")
    found: dict[Kind | None, list[File]] = {"mask": [], "photo": [], "other": [], None: []}
    for folder, parts, names in _walk(root):
        kinds = [found_kind for part in parts if (found_kind := kind_of(part))]
        place = tuple(part for part in parts if not kind_of(part))
        here = "other" if "other" in kinds else kind or (kinds[-1] if kinds else None)
        found[here] += (File(folder, name, place) for name in names)
    if not found["mask"] and not found["photo"]:
        return _sorted_by_name(found[None])
    return found["mask"], found["photo"]


def pair_up(masks: list[File], photos: list[File]) -> list[tuple[File, File | None]]:
    by_stem: dict[tuple[tuple[str, ...], str], list[File]] = {}
    for photo in _without_companions(photos):
        for stem in {photo.stem, without_ending(photo.stem, "photo")}:
            by_stem.setdefault((photo.place, stem), []).append(photo)
    pairs = []
    for mask in _without_companions(masks):
        stems = mask.stem, without_ending(mask.stem, "mask")
        matches = by_stem.get((mask.place, stems[0])) or by_stem.get((mask.place, stems[1])) or []
        if len(matches) > 1:
            raise WhitecapError(
                f"Both {matches[0].path} and {matches[1].path} could be the photo of {mask.path}. "
                "Move one away, or name the folders with --images and --masks."
            )
        pairs.append((mask, matches[0] if matches else None))
    if photos and not any(photo for _, photo in pairs):
        raise WhitecapError(
            f"No mask has a photo of the same name: {masks[0].path} and {photos[0].path}, for example. "
            "Name the two folders with --images and --masks, or --masks alone to do without photos."
        )
    return pairs


@cache
def kind_of(folder_name: str) -> Kind | None:
    words = " ".join(re.split(r"[\s_.-]+", folder_name.lower()))
    return next((kind for kind, pattern in FOLDERS if re.search(pattern, words)), None)


def split_of(folders: Iterable[str]) -> str | None:
    words = (name.lower().rstrip("0123456789_-") for name in folders)  # train2017
    return next((SPLITS[word] for word in words if word in SPLITS), None)


def _walk(root: Path) -> Iterator[tuple[Path, tuple[str, ...], list[str]]]:
    seen = set()
    for folder, children, names in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        # A link back up the tree would loop, and an earlier run's output is no source.
        if real in seen or ("samples.jsonl" in names and "run.json" in names and Path(folder) != root):
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted(child for child in children if not child.startswith((".", "__MACOSX")))
        pictures = sorted(name for name in names if name.lower().endswith(EXTENSIONS) and name[0] != ".")
        yield Path(folder), Path(folder).relative_to(root).parts, pictures


def _sorted_by_name(files: list[File]) -> tuple[list[File], list[File]]:
    """Where no folder says: JPEGs are photos, and other files are masks unless some are named so."""
    lossless = [file for file in files if not file.name.lower().endswith((".jpg", ".jpeg"))]
    named = [file for file in lossless if file.stem.lower().endswith(ENDINGS["mask"][:-1])]
    masks = named or lossless
    return masks, sorted(set(files) - set(masks))


def without_ending(stem: str, kind: str) -> str:
    lower = stem.lower()
    return next((stem[: -len(ending)] for ending in ENDINGS[kind] if lower.endswith(ending)), stem)


def _without_companions(files: list[File]) -> list[File]:
    endings = COMPANIONS + ("_labeltrainids",) * any(file.stem.lower().endswith("_labelids") for file in files)
    return [file for file in files if not file.stem.lower().endswith(endings)] or files
