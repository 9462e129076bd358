"""A dataset: its sources, and the class table that goes with them."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from whitecap.datasets.class_files import read_classes
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.layouts import SPLITS, File, find_files, kind_of, pair_up, split_of
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError

if TYPE_CHECKING:
    from whitecap.datasets.outlines import Found

TABLE_FILES = ("classes.csv", "class_dict.csv", "labelmap.txt", "*colormap.txt", "*label_mapping.csv")
# Known datasets, by how the path of a mask ends.
SIGNATURES = {
    "mastr1325": r"(mastr1325_masks[^/]*/[^/]+|masks/(\d{4}|old_\w+))m\.png",
    "lars": r"semantic_masks/[^/]+",
    "cityscapes": r"_gtfine_labelids\.png",
    "cityscapes-train": r"_gtfine_labeltrainids\.png",
    "goose": r"_\d{19}_labelids\.png",
    "rellis3d": r"pylon_camera_node_label_id/[^/]+",
    "voc": r"segmentationclass/[^/]+",
    "rugd": r"rugd_annotations/.+",
}


@dataclass(frozen=True)
class Dataset:
    sources: Sequence[Source]
    classes: ClassTable
    classes_from: str = ""  # a file, or a known dataset's name; empty where none was found
    left_out: int = 0  # masks in splits other than train

    @classmethod
    def open(
        cls,
        folder: str | Path | None,
        classes: str | Path | None = None,
        images: str | Path | None = None,
        masks: str | Path | None = None,
        every_split: bool = False,
    ) -> "Dataset":
        if (root_name := folder or masks) is None:
            raise WhitecapError("Name a dataset's folder, or its masks with --masks.")
        root = Path(root_name)
        mask_files, photo_files = find_files(Path(masks), "mask") if masks else find_files(root)
        photo_files = find_files(Path(images), "photo")[1] if images else photo_files
        in_mask_folders = masks or any(
            kind_of(part) for mask in mask_files[:1] for part in mask.folder.relative_to(root).parts
        )
        if outlined := None if in_mask_folders else _outlines(root, photo_files + mask_files):
            found, table, origin = *outlined[:2], classes or outlined[2]
        elif mask_files:
            named_from = root if not masks or Path(masks).resolve().is_relative_to(root.resolve()) else Path(masks)
            found, table = _named(pair_up(mask_files, photo_files), named_from), ClassTable(())
            origin = classes or _find_table(root, mask_files) or ""
        if not (outlined or mask_files) or not found:
            raise WhitecapError(
                f"No masks were found in {masks or root}. They belong in a folder named masks, labels or annotations, "
                "beside one named images, or in COCO's or YOLO's files. Or name the folders with --masks and --images."
            )
        sources = [source for source, _ in found] if every_split else _training_split(found, root)
        table = read_classes(origin) if classes or (origin and not outlined) else table
        return cls(sources, table, str(origin), len(found) - len(sources))

    def ready_classes(self) -> ClassTable:
        if not self.classes.classes:
            raise WhitecapError(
                "The dataset does not say what its classes are. Pass --classes with a known dataset's "
                "name or a class table. `whitecap inspect DATASET -o classes.csv` writes one to fill in."
            )
        return self.classes.ready()


def _outlines(root: Path, photos: list[File]) -> "Found | None":
    from whitecap.datasets.outlines import find_outlines  # its libraries are slow to import, and seldom needed

    return find_outlines(root, photos)


def _named(pairs: list[tuple[File, File | None]], root: Path) -> list[tuple[Source, str | None]]:
    """Each source, named by its mask's path from `root`, with its split."""
    folders = {mask.folder: mask for mask, _ in pairs}
    prefixes = {folder: "".join(f"{part}/" for part in Path(os.path.relpath(folder, root)).parts) for folder in folders}
    splits = {folder: mask.split for folder, mask in folders.items()}
    return [
        (Source(prefixes[mask.folder] + mask.name, mask.path, photo.path if photo else None), splits[mask.folder])
        for mask, photo in pairs
    ]


def _training_split(found: list[tuple[Source, str | None]], root: Path) -> list[Source]:
    """Augmenting test frames would leak them into training."""
    listed, has_splits = _listed_for_training(root), any(split for _, split in found)
    if listed:
        chosen = [source for source, _ in found if Path(source.name).stem in listed]
    else:
        chosen = [source for source, split in found if split == "train" or not has_splits]
    if not chosen:
        first, other = found[0][0], root / found[0][0].name.partition("/")[0]
        halves = {"--masks": first.mask, "--images": first.photo}
        flags = " ".join(f"{flag} {path.parent}" for flag, path in halves.items() if isinstance(path, Path))
        raise WhitecapError(
            f"{root} has splits, but no labels in train, the only one that is augmented by default. "
            f"To use another, point at it: {other if split_of([other.name]) else flags}"
        )
    return chosen


def _listed_for_training(root: Path) -> set[str]:
    """RELLIS-3D and VOC keep their splits in lists."""
    lists = [root / "train.lst", root / "ImageSets/Segmentation/train.txt"]
    lines = [line for path in lists if path.exists() for line in path.read_text("utf-8-sig").splitlines()]
    return {name for line in lines for name in (line.strip(), Path(line.strip()).stem)}


def _find_table(root: Path, masks: list[File]) -> Path | str | None:
    folders = [root.resolve()]
    while folders[-1].name.lower() in SPLITS or kind_of(folders[-1].name):  # a part of a larger dataset
        folders.append(folders[-1].parent)
    for folder in folders:
        for pattern in TABLE_FILES:
            if tables := sorted(path for path in folder.glob(pattern) if not path.name.startswith(".")):
                return tables[0]
    paths = [mask.path.absolute().as_posix().lower() for mask in masks[:8]]
    known = (name for name, ending in SIGNATURES.items() if any(re.search(f"(?:{ending})$", path) for path in paths))
    return next(known, None)
