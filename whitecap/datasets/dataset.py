"""A dataset: its sources, and the class table that goes with them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from whitecap.datasets.class_files import read_classes
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.layouts import SPLITS, File, find_files, kind_of, pair_up
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError

TABLE_FILES = ("classes.csv", "class_dict.csv", "labelmap.txt", "*colormap.txt", "*label_mapping.csv")
# Known datasets, by how the path of a mask ends.
SIGNATURES = {
    "mastr1325": r"(mastr1325_masks[^/]*/[^/]+|masks/(\d{4}|old_\w+))m\.png",
    "lars": r"semantic_masks/[^/]+",
    "cityscapes": r"_gtfine_labelids\.png",
    "cityscapes-train": r"_gtfine_labeltrainids\.png",
    "goose": r"_\d{19}_labelids\.png",
    "rellis3d": r"pylon_camera_node_label_id/[^/]+",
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
        mask_files, photo_files = _find(root, images, masks)
        pairs = pair_up(mask_files, photo_files)
        chosen = pairs if every_split else _training_split(pairs, root)
        named_from = root if not masks or Path(masks).resolve().is_relative_to(root.resolve()) else Path(masks)
        prefixes = {
            place: "".join(f"{part}/" for part in place.absolute().relative_to(named_from.absolute()).parts)
            for place in {mask.folder for mask, _ in chosen}
        }
        sources = [Source(prefixes[mask.folder] + mask.name, mask.path, photo and photo.path) for mask, photo in chosen]
        origin = classes or _find_table(root, chosen[0][0].path)
        table = read_classes(origin) if origin else ClassTable(())
        return cls(sources, table, str(origin or ""), len(pairs) - len(chosen))

    def ready_classes(self) -> ClassTable:
        if not self.classes.classes:
            raise WhitecapError(
                "The dataset does not say what its classes are. Pass --classes with a known dataset's "
                "name or a class table. `whitecap inspect DATASET -o classes.csv` writes one to fill in."
            )
        return self.classes.ready()


def _find(root: Path, images: str | Path | None, masks: str | Path | None) -> tuple[list[File], list[File]]:
    if masks:
        found = find_files(Path(masks), "mask")[0], find_files(Path(images), "photo")[1] if images else []
    else:
        found = find_files(root)
        found = found[0], find_files(Path(images), "photo")[1] if images else found[1]
    if not found[0]:
        raise WhitecapError(
            f"No masks were found in {masks or root}. They belong in a folder named masks, labels or "
            "annotations, beside one named images. Or name the two with --masks and --images."
        )
    return found


def _training_split(pairs: list[tuple[File, File | None]], root: Path) -> list[tuple[File, File | None]]:
    """Augmenting test frames would leak them into training."""
    if listed := _listed_for_training(root):
        return [pair for pair in pairs if pair[0].stem in listed] or _refuse_split(pairs, root)
    if not any(mask.split for mask, _ in pairs):
        return pairs
    return [pair for pair in pairs if pair[0].split == "train"] or _refuse_split(pairs, root)


def _listed_for_training(root: Path) -> set[str]:
    """RELLIS-3D and VOC keep their splits in lists."""
    lists = [root / "train.lst", root / "ImageSets/Segmentation/train.txt"]
    lines = [line for path in lists if path.exists() for line in path.read_text("utf-8-sig").splitlines()]
    return {name for line in lines for name in (line.strip(), Path(line.strip()).stem)}


def _refuse_split(pairs: list[tuple[File, File | None]], root: Path) -> list[tuple[File, File | None]]:
    mask, photo = pairs[0]
    other = f"--masks {mask.folder}" + (f" --images {photo.folder}" if photo else "")
    if mask.split and (root / mask.place[0]).is_dir():
        other = str(root / mask.place[0])
    raise WhitecapError(
        f"{root} has splits, but no masks in train, the only one that is augmented by default. "
        f"To use another, point at it: {other}"
    )


def _find_table(root: Path, first_mask: Path) -> Path | str | None:
    folders = [root.resolve()]
    while folders[-1].name.lower() in SPLITS or kind_of(folders[-1].name):  # a part of a larger dataset
        folders.append(folders[-1].parent)
    for folder in folders:
        for pattern in TABLE_FILES:
            if tables := sorted(path for path in folder.glob(pattern) if not path.name.startswith(".")):
                return tables[0]
    path = first_mask.resolve().as_posix().lower()
    return next((name for name, ending in SIGNATURES.items() if re.search(f"(?:{ending})$", path)), None)
