"""COCO's JSON, with polygons or run lengths."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from whitecap.arrays import Mask, Region, Size
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.folder_names import split_of
from whitecap.datasets.listing import File
from whitecap.datasets.outlines.shapes import Outlines, Shape, draw, object_regions, table_of
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError

LARGEST_FILE = 1 << 30  # bytes
DEEPEST = 2  # folders below the dataset's


@dataclass(frozen=True)
class CocoImage:
    name: str
    size: Size
    shapes: list[Shape]

    def draw(self, table: ClassTable) -> Mask:
        return draw(self.shapes, self.size, table, self.name)

    def object_regions(self, table: ClassTable) -> Iterator[Region]:
        return object_regions(self.shapes, self.size, table)

    def read_bytes(self) -> bytes:
        return json.dumps([self.size, self.shapes]).encode()


def read_coco(files: list[File], photos: list[File]) -> Outlines | None:
    photos_named = defaultdict(list)
    for photo in photos:
        photos_named[photo.name].append(photo)
    found, panoptic = [], []
    for file in (file for file in files if len(file.folder.parts) <= DEEPEST):
        if file.path.stat().st_size > LARGEST_FILE:
            raise WhitecapError(f"{file.path} is past the limit of {LARGEST_FILE >> 20} MB. Split it.")
        try:
            fields = json.loads(file.path.read_bytes())
            if not (isinstance(fields, dict) and {"images", "annotations", "categories"} <= fields.keys()):
                continue
            if any("segments_info" in one for one in fields["annotations"][:1]):
                panoptic.append(file)
            elif "keypoints" not in file.stem:  # its people are in the file of instances too
                found.append(_outlines(file, fields, photos_named))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise WhitecapError(f"{file.path} cannot be read as COCO's JSON: {error!r}") from None
    if panoptic and not found:
        raise WhitecapError(
            f"{panoptic[0].path} is in COCO's panoptic format, which is not read. Export semantic masks or "
            "COCO's instance format, or convert it with panopticapi."
        )
    if not found:
        return None
    _refuse_rivals(found)
    return found[0]._replace(sources=[source for one in found for source in one.sources])


def _outlines(file: File, fields: dict[str, Any], photos_named: dict[str, list[File]]) -> Outlines:
    shapes = defaultdict(list)
    for one in fields["annotations"]:
        shapes[one["image_id"]].append((one["category_id"], one.get("segmentation")))
    file_split = split_of([*file.folder.parts, file.stem])
    sources = []
    for image in fields["images"]:
        path = image["file_name"].replace("\\", "/")
        split = file_split or split_of(PurePosixPath(path).parts[:-1])
        photo = _photo(photos_named[PurePosixPath(path).name], path, split, file)
        name = f"{file.path_from_root}/{path}"
        drawing = CocoImage(name, Size(int(image["width"]), int(image["height"])), shapes[image["id"]])
        if photo:
            sources.append(Source(name, drawing, photo.path, split or photo.folder.split))
        else:
            sources.append(Source(name, drawing, None, split))
    return Outlines(sources, table_of((one["id"], one["name"]) for one in fields["categories"]), file.path)


def _photo(same_name: list[File], path: str, split: str | None, file: File) -> File | None:
    near = [photo for photo in same_name if None in (split, photo.folder.split) or photo.folder.split == split]
    near = [photo for photo in near if photo.path == file.folder.path / path] or near
    near = [photo for photo in near if photo.path.as_posix().endswith(f"/{path}")] or near
    near = [photo for photo in near if split and photo.folder.split == split] or near
    near = [photo for photo in near if photo.path.is_relative_to(file.folder.path)] or near
    if len(near) > 1:
        raise WhitecapError(f"Both {near[0].path} and {near[1].path} could be {path} of {file.path}. Pass --images.")
    return near[0] if near else None


def _refuse_rivals(found: list[Outlines]) -> None:
    way_out = "Move one away, or name the right one with --masks."
    first = found[0]
    labelled_in: dict[object, Outlines] = {}
    for one in found:
        if one.classes != first.classes:
            raise WhitecapError(f"{first.classes_from} and {one.classes_from} list different classes. {way_out}")
        for source in (source for source in one.sources if source.photo is not None):
            if (other := labelled_in.setdefault((source.photo, source.split), one)) is not one:
                raise WhitecapError(f"Both {other.classes_from} and {one.classes_from} label {source.photo}. {way_out}")
