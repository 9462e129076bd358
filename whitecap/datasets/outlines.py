"""Labels that are stored as outlines, in COCO's JSON or YOLO's text files, drawn into masks when read."""

import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pycocotools import mask as coco

from whitecap.arrays import Mask, Size
from whitecap.datasets.classes import USUAL_IGNORE_ID, ClassTable, LabelClass
from whitecap.datasets.layouts import File, split_of
from whitecap.datasets.sources import LARGEST_FILE, MOST_PIXELS, Source, opened, upright_size
from whitecap.errors import WhitecapError

Shape = tuple[int, Any]  # a class id, and COCO's polygons or run lengths
Found = tuple[list[tuple[Source, str | None]], ClassTable, Path]  # sources with their splits, classes, and their file


@dataclass(frozen=True)
class CocoImage:
    name: str
    size: Size
    shapes: list[Shape]

    def draw(self) -> Mask:
        return _drawn(self.shapes, self.size, self.name)

    def read_bytes(self) -> bytes:
        return json.dumps([self.size, self.shapes]).encode()


@dataclass(frozen=True)
class YoloFile:
    path: Path
    photo: Path

    def draw(self) -> Mask:
        with opened(self.photo) as photo:
            size, shapes = upright_size(photo), []
        for number, line in enumerate(self.path.read_text("utf-8-sig").splitlines(), 1):
            if cells := line.split():
                try:
                    class_id, points = int(cells[0]), np.array(cells[1:], float).reshape(-1, 2)
                except ValueError:
                    class_id, points = 0, np.zeros((0, 2))
                if len(points) < 3 or not (np.abs(points - 0.5) < 1).all():
                    raise WhitecapError(
                        f"Line {number} of {self.path} is not a class id and three or more points from 0 to 1. "
                        "Boxes cannot be used: export YOLO's segmentation format."
                    )
                shapes.append((class_id, [(points * size).ravel().tolist()]))
        return _drawn(shapes, size, str(self.path))

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()


def find_outlines(root: Path, photos: list[File]) -> Found | None:
    if settings := [path for name in ("data", "dataset") for path in root.glob(f"{name}.y*ml")]:
        return _yolo(root, settings[0], photos)
    files = sorted(path for depth in ("*.json", "*/*.json") for path in root.glob(depth) if path.name[0] != ".")
    found = [one for path in files if (one := _coco(root, path, photos))]
    if any(table != found[0][1] for _, table, _ in found):
        raise WhitecapError(f"{found[0][2]} and another COCO file in {root} list different classes. Move one away.")
    return ([source for sources, _, _ in found for source in sources], *found[0][1:]) if found else None


def _coco(root: Path, path: Path, photos: list[File]) -> Found | None:
    if path.stat().st_size > 4 * LARGEST_FILE:
        raise WhitecapError(f"{path} is past the limit of {4 * LARGEST_FILE >> 20} MB. Split it.")
    by_name, shapes = defaultdict(list), defaultdict(list)
    for photo in photos:
        by_name[photo.name].append(photo)
    where = path.relative_to(root).as_posix()
    split = split_of(where.replace("_", "/").replace(".", "/").split("/"))
    try:
        fields = json.loads(path.read_bytes())
        if not (isinstance(fields, dict) and {"images", "annotations", "categories"} <= fields.keys()):
            return None
        for one in fields["annotations"]:
            shapes[one["image_id"]].append((one["category_id"], one.get("segmentation")))
        sources = []
        for image in fields["images"]:
            file = image["file_name"].replace("\\", "/")
            near = [p for p in by_name[Path(file).name] if p.split in (split, None) or split is None]
            near = [p for p in near if p.path.as_posix().endswith(f"/{file}")] or near
            if len(near) > 1:
                raise WhitecapError(f"Both {near[0].path} and {near[1].path} could be {file} of {path}. Pass --images.")
            drawing = CocoImage(f"{where}/{file}", Size(int(image["width"]), int(image["height"])), shapes[image["id"]])
            sources.append((Source(drawing.name, drawing, near[0].path if near else None), split))
        return sources, _table((one["id"], one["name"]) for one in fields["categories"]), path
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise WhitecapError(f"{path} cannot be read as COCO's JSON: {error!r}") from None


def _yolo(root: Path, settings: Path, photos: list[File]) -> Found:
    try:
        names = yaml.load(settings.read_bytes(), yaml.BaseLoader)["names"]  # as text: `no` is a name, not False
        table = _table(names.items() if isinstance(names, dict) else enumerate(names))
    except (yaml.YAMLError, ValueError, KeyError, TypeError) as error:
        raise WhitecapError(f"{settings} does not list YOLO's class `names`: {error!r}") from None
    sources = []
    for photo in photos:
        if photo.folder.is_relative_to(root):
            folders = ["labels" if part == "images" else part for part in photo.folder.relative_to(root).parts]
            if (label := root.joinpath(*folders, f"{photo.stem}.txt")).exists():
                name = label.relative_to(root).as_posix()
                sources.append((Source(name, YoloFile(label, photo.path), photo.path), photo.split))
    return sources, table, settings


def _table(names: Iterable[tuple[Any, Any]]) -> ClassTable:
    classes = [LabelClass(int(class_id), str(name)) for class_id, name in names]
    return ClassTable(tuple(one.completed() for one in [*classes, LabelClass(USUAL_IGNORE_ID, "unlabelled")]))


def _drawn(shapes: list[Shape], size: Size, name: str) -> Mask:
    """Small shapes lie on large ones, as a buoy does on the water. Where there is none, there is no class."""
    if not all(shape for _, shape in shapes):  # it would get the label of whatever lies under it
        raise WhitecapError(
            f"{name} has an object with no polygon and no run-length mask. Boxes alone are no segmentation labels."
        )
    if not 0 < size.width * size.height <= MOST_PIXELS:
        raise WhitecapError(f"{name} is {size}, past the limit of {MOST_PIXELS // 10**6} megapixels.")
    mask = np.full(size[::-1], USUAL_IGNORE_ID, np.uint8)
    try:
        encoded = [(class_id, _run_lengths(shape, size)) for class_id, shape in shapes]
        for class_id, runs in sorted(encoded, key=lambda pair: -int(coco.area(pair[1]))):
            mask[coco.decode(runs) > 0] = bytes([class_id])[0]
    except Exception as error:  # pycocotools raises the base class itself
        raise WhitecapError(f"{name} has an outline that cannot be drawn: {error}") from None
    return mask


def _run_lengths(shape: Any, size: Size) -> Any:
    if isinstance(shape, list):
        return coco.merge(coco.frPyObjects([one for one in shape if len(one) >= 6], size.height, size.width))
    if list(shape["size"]) != [size.height, size.width]:
        raise ValueError(f"its mask is {shape['size']}, and the image {size}")
    return coco.frPyObjects(shape, size.height, size.width) if isinstance(shape["counts"], list) else shape
