"""YOLO's segmentation format: a text file of polygons for each photo."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import yaml

from whitecap.arrays import Mask, Size
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.images import opened, upright_size
from whitecap.datasets.listing import File
from whitecap.datasets.outlines.shapes import Outlines, Shape, draw, table_of
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError


@dataclass(frozen=True)
class YoloFile:
    path: Path
    photo: Path

    def draw(self, table: ClassTable) -> Mask:
        with opened(self.photo) as photo:
            size = upright_size(photo)
        lines = self.path.read_text("utf-8-sig", errors="replace").splitlines()
        shapes = [self._shape(number, line, size) for number, line in enumerate(lines, 1) if line.strip()]
        return draw(shapes, size, table, str(self.path))

    def read_bytes(self) -> bytes:
        return self.path.read_bytes()

    def _shape(self, number: int, line: str, size: Size) -> Shape:
        class_id, *cells = line.split()
        try:
            points = np.array(cells, float).reshape(-1, 2)
            if len(points) >= 3 and (np.abs(points - 0.5) < 1).all():
                return int(class_id), [(points * size).ravel().tolist()]
        except ValueError:
            pass
        raise WhitecapError(
            f"Line {number} of {self.path} is not a class id and three or more points from 0 to 1. "
            "Boxes cannot be used: export YOLO's segmentation format."
        )


def read_yolo(root: Path, settings: Path, photos: list[File]) -> Outlines | None:
    sources = []
    for photo in photos:
        folders = ["labels" if part == "images" else part for part in photo.folder.parts]
        label = root.joinpath(*folders, f"{photo.stem}.txt")
        if label.exists():
            name = label.relative_to(root).as_posix()
            sources.append(Source(name, YoloFile(label, photo.path), photo.path, photo.folder.split))
    if not sources:
        return None
    try:
        names = yaml.load(settings.read_bytes(), yaml.BaseLoader)["names"]  # as text: `no` is a name, not False
        table = table_of(names.items() if isinstance(names, dict) else enumerate(names))
    except (yaml.YAMLError, ValueError, KeyError, TypeError) as error:
        raise WhitecapError(f"{settings} does not list YOLO's class `names`: {error!r}") from None
    return Outlines(sources, table, settings)
