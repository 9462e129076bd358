"""labelme's JSON: a file of named shapes for each photo."""

import base64
import io
import json
import math
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from whitecap.arrays import Mask, Region, Size
from whitecap.datasets.classes import ClassTable, LabelClass, readable
from whitecap.datasets.images import LARGEST_FILE
from whitecap.datasets.listing import File
from whitecap.datasets.masks import unknown_label
from whitecap.datasets.outlines.shapes import Outlines, draw, require_size, run_lengths_of, table_of
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError

IGNORE = "ignore"  # labelme's `__ignore__`, as `readable` gives it


@dataclass(frozen=True)
class LabelmeFile:
    path: Path

    def draw(self, table: ClassTable) -> Mask:
        try:
            fields = json.loads(self.read_bytes())
            size = Size(int(fields["imageWidth"]), int(fields["imageHeight"]))
            require_size(size, str(self.path))
            ids = self._ids([shape["label"] for shape in fields["shapes"]], table)
            outlines = [run_lengths_of(_region(shape, size)) for shape in fields["shapes"]]
        except (ValueError, KeyError, TypeError, AttributeError, OSError) as error:
            raise WhitecapError(f"{self.path} cannot be read as labelme's JSON: {error!r}") from None
        return draw(list(zip(ids, outlines, strict=True)), size, table, str(self.path))

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()

    def _ids(self, labels: list[str], table: ClassTable) -> list[int]:
        id_of = {IGNORE: table.ignore_id} | {one.phrase: one.id for one in reversed(table.classes)}
        if unknown := {readable(label): label for label in labels if readable(label) not in id_of}:
            unlisted = [LabelClass(-1, label).completed() for label in unknown.values()]
            raise unknown_label(str(self.path), f"the class '{unlisted[0].name}'", unlisted)
        return [id_of[readable(label)] for label in labels]


def read_labelme(files: list[File], photos: list[File]) -> Outlines | None:
    """Classes are numbered in the order of their names."""
    photos_of = defaultdict(list)
    for picture in photos:
        photos_of[picture.stem].append(picture)
    sources, names = [], dict[str, str]()
    for file in files:
        fields = _fields(file, is_beside_photo=file.stem in photos_of)
        if fields is None:
            continue
        for shape in fields.get("shapes", []):
            if isinstance(shape, dict) and isinstance(label := shape.get("label"), str):
                names.setdefault(readable(label), label)
        photo = _photo(file, str(fields.get("imagePath", "")), photos_of)
        split = file.folder.split or (photo.folder.split if photo else None)
        sources.append(Source(file.path_from_root, LabelmeFile(file.path), photo.path if photo else None, split))
    if not names:
        return None
    table = table_of(enumerate(names[phrase] for phrase in sorted(names) if phrase != IGNORE))
    return Outlines(sources, table, files[0].folder.path, by_name=True)


def _fields(file: File, is_beside_photo: bool) -> dict[str, Any] | None:
    """None for another tool's file. Empty for a damaged one, which then fails its own sample and no other."""
    if file.path.stat().st_size > LARGEST_FILE:
        return None
    content = file.path.read_bytes()
    try:
        fields = json.loads(content) if b'"shapes"' in content or is_beside_photo else None
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) and isinstance(fields.get("shapes"), list) else None


def _photo(file: File, stated_path: str, photos_of: dict[str, list[File]]) -> File | None:
    """The file's own stem comes first: renaming both files leaves the stated path behind."""
    stated = PurePosixPath(stated_path.replace("\\", "/"))
    for stem in (file.stem, stated.stem):
        near = [photo for photo in photos_of[stem] if photo.folder.split in (file.folder.split, None)]
        near = near if file.folder.split else near or photos_of[stem]
        near = [photo for photo in near if photo.folder.place == file.folder.place] or _in_stated_folder(near, stated)
        near = [photo for photo in near if photo.folder.path == file.folder.path] or near
        near = [photo for photo in near if photo.name == stated.name] or near
        if len(near) > 1:
            raise WhitecapError(f"Both {near[0].path} and {near[1].path} could be the photo of {file.path}.")
        if near:
            return near[0]
    return None


def _in_stated_folder(photos: list[File], stated: PurePosixPath) -> list[File]:
    return [photo for photo in photos if photo.folder.path.name == stated.parent.name or not photo.folder.place]


def _region(shape: dict[str, Any], size: Size) -> Region:
    """The pixels that labelme itself gives the shape."""
    kind = shape.get("shape_type") or "polygon"
    points = [(float(x), float(y)) for x, y in shape["points"]]
    canvas = Image.new("1", size)
    if kind in ("polygon", "oriented_rectangle"):
        ImageDraw.Draw(canvas).polygon(points, fill=1, outline=1)
    elif kind == "rectangle":
        xs, ys = zip(*points, strict=True)
        ImageDraw.Draw(canvas).rectangle((min(xs), min(ys), max(xs), max(ys)), fill=1)
    elif kind == "circle":
        (x, y), radius = points[0], math.dist(*points)
        ImageDraw.Draw(canvas).ellipse((x - radius, y - radius, x + radius, y + radius), fill=1)
    elif kind == "mask":
        with Image.open(io.BytesIO(base64.b64decode(shape["mask"]))) as patch:
            require_size(Size(*patch.size), "A shape's mask")
            canvas.paste(Image.fromarray(np.asarray(patch) > 0), (round(points[0][0]), round(points[0][1])))
    else:
        raise ValueError(f"'{shape['label']}' is a {kind}, which has no area. Draw it as a polygon, or remove it")
    return np.asarray(canvas)
