"""Finds a folder's sources and its class table, whichever tool or dataset laid it out."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from whitecap.datasets.class_files import read_classes
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.folder_names import NOT_LABELS, parse_name, split_of, words_of
from whitecap.datasets.layouts import NOT_A_LABEL, all_but, masks_and_photos, masks_beside_photos, pair_up
from whitecap.datasets.listing import File, Folder, files_in, list_folders, pictures_in, with_parents
from whitecap.datasets.other_files import unlabelled_photos
from whitecap.datasets.sources import Source
from whitecap.datasets.split_lists import find_lists
from whitecap.datasets.splits import ALL, choose_split, with_listed_splits
from whitecap.errors import WhitecapError

if TYPE_CHECKING:
    from whitecap.datasets.outlines.shapes import Outlines

OWN_TABLE = "classes.csv"
TABLE_FILES = (
    OWN_TABLE,
    "_classes.csv",  # Roboflow
    "class_dict.csv",
    "labelmap.txt",  # CVAT
    "class_names.txt",  # labelme
    "label_colors.txt",  # CamVid
    "obj_class_to_machine_color.json",  # Supervisely
    "*colormap.txt",
    "*label_mapping.csv",
)
CAMVID = r"(0001tp|0006r0|0016e5|seq05vd)_f?\d+"
# Known datasets, by how the path of a mask ends.
SIGNATURES = {
    "mastr1325": r"(mastr1325_masks[^/]*/[^/]+|masks/(\d{4}|old_\w+))m\.png",
    "lars": r"semantic_masks/[^/]+",
    "cityscapes": r"_gtfine_labelids\.png",
    "cityscapes-train": r"_gtfine_labeltrainids\.png",
    "goose": r"_\d{19}_labelids\.png",
    "rellis3d": r"pylon_camera_node_label_id/[^/]+",
    "voc": r"segmentationclass/20\d\d_\d{6}\.png",
    "rugd": r"rugd_annotations/.+",
    "camvid": rf"{CAMVID}_l\.png",
    "camvid-11": rf"annot/{CAMVID}\.png",
}
LABEL_STUDIO_LAYER = re.compile(r"task-\d+-annotation-\d+-by-.+-\d+\.png")
MOST_FOLDERS_NAMED = 3
Classes = str | Path | ClassTable


@dataclass(frozen=True)
class Discovery:
    sources: list[Source]
    classes: ClassTable
    classes_from: str
    notes: tuple[str, ...]
    unlabelled: Callable[[], list[Path]]  # the photos, in any split. Only `inspect` needs them


def discover(
    folder: Path | None, classes: Classes | None, images: Path | None, masks: Path | None, split: str | None
) -> Discovery:
    label_file = masks if masks and masks.is_file() else None
    mask_folder = None if label_file else masks
    root = folder or (label_file.parent if label_file else masks)
    if root is None:
        raise WhitecapError("Name a dataset's folder, or its masks with --masks.")
    _refuse_halves_of_two_splits(images, masks)
    folders = list_folders(root)
    mask_files, photos = _pictures(root, folders, images, mask_folder)
    _refuse_layers(mask_files, folders)

    has_mask_folder = mask_folder or any(mask.folder.kind == "mask" for mask in mask_files[:1])
    outlines = None
    if label_file or not has_mask_folder:
        outlines = _outlines(root, folders, photos if images else photos + mask_files, label_file)
    sources = outlines.sources if outlines else _paired(mask_files, photos, root, mask_folder)
    if not sources or (label_file and not outlines):
        raise _nothing_found(masks or root, folders)

    unlabelled = partial(_unlabelled, folders, images, sources)
    notes = []
    try:
        sources = with_listed_splits(sources, find_lists(root, folders), root)
    except WhitecapError as error:
        if split != ALL:
            raise
        notes.append(str(error))
    sources, split_notes = choose_split(sources, split, mask_folder or root)
    notes += split_notes
    notes += [] if mask_folder else _passed_over(folders, mask_files)
    if outlines:
        return Discovery(sources, *_outline_classes(outlines, classes, root), tuple(notes), unlabelled)
    origin = classes or _find_table(root, sources)
    return Discovery(sources, *table_and_origin(origin or ClassTable(())), tuple(notes), unlabelled)


def table_and_origin(classes: Classes) -> tuple[ClassTable, str]:
    return (classes, "") if isinstance(classes, ClassTable) else (read_classes(classes), str(classes))


def _pictures(
    root: Path, folders: list[Folder], images: Path | None, masks: Path | None
) -> tuple[list[File], list[File]]:
    def all_in(named: Path) -> list[File]:
        return pictures_in(one for one in (folders if named == root else list_folders(named)) if one.kind != "other")

    if masks:
        pictures = all_in(masks)
        mask_files = (masks_beside_photos(pictures) if images == masks else []) or pictures
        return mask_files, all_but(mask_files, all_in(images)) if images else []
    mask_files, photos = masks_and_photos(folders, parse_name(root.absolute().name).kind == "mask")
    return mask_files, all_in(images) if images else photos


def _unlabelled(folders: list[Folder], images: Path | None, sources: list[Source]) -> list[Path]:
    if images:
        folders = [replace(one, kind=one.kind or "photo") for one in list_folders(images)]
    return unlabelled_photos(folders, sources)


def _outlines(root: Path, folders: list[Folder], photos: list[File], only: Path | None) -> "Outlines | None":
    if not files_in(folders, ".json", ".yaml", ".yml"):
        return None
    from whitecap.datasets.outlines import find_outlines  # its libraries are slow to import, and seldom needed

    return find_outlines(root, folders, photos, only)


def _paired(mask_files: list[File], photos: list[File], root: Path, mask_folder: Path | None) -> list[Source]:
    """Each source is named by its mask's path from the dataset's folder."""
    prefix = ""
    if mask_folder and mask_folder.resolve().is_relative_to(root.resolve()):
        parts = Path(os.path.relpath(mask_folder, root)).parts
        prefix = "".join(f"{part}/" for part in parts)
    return [
        Source(prefix + pair.mask.path_from_root, pair.mask.path, pair.photo.path if pair.photo else None, pair.split)
        for pair in pair_up(mask_files, photos)
    ]


def _outline_classes(outlines: "Outlines", given: Classes | None, root: Path) -> tuple[ClassTable, str]:
    """The user's table gives roles to the file's classes. It must not number them differently."""
    names = (OWN_TABLE, "class_names.txt", "labels.txt") if outlines.by_name else (OWN_TABLE,)
    origin = given or next((root / name for name in names if (root / name).is_file()), None)
    if origin is None:
        return outlines.classes, str(outlines.classes_from)
    table, origin = table_and_origin(origin)
    for one in () if outlines.by_name else outlines.classes:
        ids = [other.id for other in table if other.key == one.key]
        if ids and one.id not in ids and one.role != "ignore":
            raise WhitecapError(
                f"The class '{one.name}' has the id {one.id} in {outlines.classes_from}, and {ids[0]} in {origin}. "
                "Give it the same id in the class table."
            )
    return table, origin


def _find_table(root: Path, sources: Sequence[Source]) -> Path | str | None:
    """In the dataset's folder, in those above it, beside the masks, or else by the look of a known dataset."""
    for folder in with_parents(root):
        if table := _table_in(folder):
            return table
    mask_paths = [source.mask for source in sources if isinstance(source.mask, Path)]
    inner = {root / name for name in {source.name.rpartition("/")[0] for source in sources}}
    inner |= {parent for folder in inner for parent in folder.parents if parent.is_relative_to(root)}
    tables = [table for folder in sorted(inner) if (table := _table_in(folder))]
    for table in tables[1:]:
        if read_classes(table) != read_classes(tables[0]):
            raise WhitecapError(f"{tables[0]} and {table} list different classes. Use one of their folders at a time.")
    if tables:
        return tables[0]
    paths = [path.absolute().as_posix().lower() for path in mask_paths[:8]]
    known = (name for name, ending in SIGNATURES.items() if any(re.search(f"(?:{ending})$", path) for path in paths))
    return next(known, None)


def _table_in(folder: Path) -> Path | None:
    for pattern in TABLE_FILES:
        if tables := sorted(path for path in folder.glob(pattern) if not path.name.startswith(".")):
            return tables[0]
    return None


def _passed_over(folders: Sequence[Folder], mask_files: list[File]) -> list[str]:
    """What might have been meant as labels. A known dataset's other files need no mention."""
    names = []
    for folder in (folder for folder in folders if folder.kind == "other" and (folder.pictures or folder.other_files)):
        for depth, part in enumerate(folder.parts, 1):
            if parse_name(part).kind == "other" and not NOT_LABELS.isdisjoint(words_of(part)):
                names.append("/".join(folder.parts[:depth]))
                break
        if not any(parse_name(part).kind == "other" for part in folder.parts):  # an earlier run's output
            names.append("/".join(folder.parts))
    names += [mask.path_from_root for mask in mask_files if NOT_A_LABEL.search(mask.stem)]
    if not (names := list(dict.fromkeys(names))):
        return []
    more = f" and {len(names) - MOST_FOLDERS_NAMED} more" if len(names) > MOST_FOLDERS_NAMED else ""
    return [f"Passed over as old, predicted, generated or for viewing: {', '.join(names[:MOST_FOLDERS_NAMED])}{more}."]


def _refuse_halves_of_two_splits(images: Path | None, masks: Path | None) -> None:
    if images and masks:
        photo_split, mask_split = (split_of(one.name for one in with_parents(half)[:-1]) for half in (images, masks))
        if photo_split and mask_split and photo_split != mask_split:
            raise WhitecapError(f"{masks} is of the {mask_split} split, and {images} of the {photo_split} split.")


def _refuse_layers(mask_files: list[File], folders: Sequence[Folder]) -> None:
    if layer := next((mask for mask in mask_files if LABEL_STUDIO_LAYER.fullmatch(mask.name)), None):
        raise WhitecapError(
            f"{layer.path} is a layer of Label Studio's brush export, which has one file for each class and task. "
            "Merge each task's layers into one mask that is named like its photo, or export polygons as COCO."
        )
    if any("label_names.txt" in mask.folder.other_files for mask in mask_files[:1]) and not files_in(folders, ".json"):
        raise WhitecapError(
            f"{mask_files[0].folder.path} is labelme's export of one frame, whose ids differ from other frames'. "
            "Use the folder with labelme's JSON files."
        )


def _nothing_found(where: Path, folders: Sequence[Folder]) -> WhitecapError:
    if any(folder.path.name == "ann" and files_in([folder], ".json") for folder in folders):
        return WhitecapError(
            f"{where} holds Supervisely's JSON annotations, which are not read. Export the project with its app "
            "'Export as masks', or convert it to COCO."
        )
    advice = (
        f"No masks were found in {where}. They belong in a folder named masks, labels or annotations, beside one "
        "named images, or in COCO's, YOLO's or labelme's files. Or name the folders with --masks and --images."
    )
    return WhitecapError(" ".join([advice, *_passed_over(folders, [])]))
