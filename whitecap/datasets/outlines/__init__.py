"""Labels that are stored as outlines, by COCO, YOLO or labelme. They are drawn into masks when read."""

from collections.abc import Sequence
from pathlib import Path

from whitecap.datasets.layouts import NOT_A_LABEL
from whitecap.datasets.listing import File, Folder, files_in
from whitecap.datasets.outlines.coco import read_coco
from whitecap.datasets.outlines.labelme import read_labelme
from whitecap.datasets.outlines.shapes import Outlines
from whitecap.datasets.outlines.yolo import read_yolo


def find_outlines(root: Path, folders: Sequence[Folder], photos: list[File], only: Path | None) -> Outlines | None:
    """`only` is the one file of labels to read, if the user named one."""
    folders = [folder for folder in folders if folder.kind != "other"]
    files = files_in(folders, ".json", ".yaml", ".yml")
    files = [file for file in files if (file.path.samefile(only) if only else not NOT_A_LABEL.search(file.stem))]
    json_files = [file for file in files if file.name.lower().endswith(".json")]
    settings = [file for file in files if _is_yolo_settings(file)]
    if settings and (found := read_yolo(root, settings[0].path, photos)):
        return found
    return read_labelme(json_files, photos) or read_coco(json_files, photos)


def _is_yolo_settings(file: File) -> bool:
    return not file.folder.parts and file.name.lower() in ("data.yaml", "data.yml", "dataset.yaml", "dataset.yml")
