"""Small strips of source, result and label. They are kept with the run, as rejected pictures are not."""

import io
import json
from base64 import b64encode
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from whitecap.arrays import Mask, Photo, Size
from whitecap.datasets.classes import ClassTable, Colour
from whitecap.datasets.records import Record
from whitecap.datasets.sample import Sample
from whitecap.files import append_json_lines, json_lines
from whitecap.imaging.fields import no_wider
from whitecap.imaging.resize import resize_mask

FILE = ".previews.jsonl"
MOST = 120  # kept ones, and as many rejected; this bounds the report's size
WIDTH = 256  # pixels, of each panel
SIGNATURE = Size(4, 3)
ROLE_COLOURS = {"object": (255, 64, 64), "ignore": (0, 0, 0), "keep": (160, 160, 160)}
OTHER_COLOURS = [(0, 114, 178), (240, 228, 66), (0, 158, 115), (204, 121, 167), (86, 180, 233), (230, 159, 0)]


class Previews:
    def __init__(self, folder: Path, table: ClassTable) -> None:
        self._path, self._counts = folder / FILE, {True: 0, False: 0}
        for preview in read_previews(folder):
            self._counts[preview["reason"] is None] += 1
        self._colours = colour_lookup(table)

    def render(self, sample: Sample, source: Photo | None) -> list[Record]:
        """Those that there may still be room for. Any thread may call it."""
        pictures: list[tuple[Photo, Mask, str | None]] = list(sample.rejected)
        if sample.image is not None and sample.mask is not None:
            pictures.append((sample.image, sample.mask, None))
        return [
            {"name": sample.name, "index": index, "reason": reason, "jpeg": self._strip(source, image, mask)}
            for index, (image, mask, reason) in enumerate(pictures)
            if self._counts[reason is None] < MOST
        ]

    def add(self, previews: list[Record]) -> None:
        for preview in previews:
            is_kept = preview["reason"] is None
            if self._counts[is_kept] < MOST:
                self._counts[is_kept] += 1
                append_json_lines(self._path, [preview])

    def _strip(self, source: Photo | None, image: Photo, mask: Mask) -> str:
        size = Size(WIDTH, min(max(round(WIDTH * image.shape[0] / image.shape[1]), 1), 2 * WIDTH))
        result, label = _shrunk(image, size), self._colours[resize_mask(mask, size)]
        panels = [label if source is None else _shrunk(source, size), result, result // 2 + label // 2]
        return as_jpeg(np.hstack(panels))


def as_jpeg(photo: Photo) -> str:
    """In base 64, for a page."""
    Image.fromarray(photo).save(jpeg := io.BytesIO(), "JPEG", quality=80)
    return b64encode(jpeg.getvalue()).decode()


def read_previews(folder: Path) -> Iterator[Record]:
    """A sample that was made again after a kill counts once."""
    yield from {(one["name"], one["index"]): one for one in json_lines(folder / FILE)}.values()


def merge_previews(shards: Sequence[Path], out: Path) -> None:
    previews = [preview for shard in shards for preview in read_previews(shard)]
    kept, rejected = ([one for one in previews if (one["reason"] is None) == kind][:MOST] for kind in (True, False))
    (out / FILE).write_text("\n".join(map(json.dumps, kept + rejected)))


def overlay_colours(table: ClassTable) -> dict[int, Colour]:
    return {
        one.id: one.colour or ROLE_COLOURS.get(one.role, OTHER_COLOURS[(one.id - 1) % len(OTHER_COLOURS)])
        for one in table
    }


def colour_lookup(table: ClassTable) -> NDArray[np.uint8]:
    """(256, 3), by class id."""
    lookup = np.zeros((256, 3), np.uint8)
    for class_id, colour in overlay_colours(table).items():
        lookup[class_id] = colour
    return lookup


def colour_signature(image: Photo) -> str:
    """The picture as 4x3 colours, in hex. The report measures diversity on these."""
    return _thinned(image).resize(SIGNATURE, Image.Resampling.BOX).tobytes().hex()


def _shrunk(photo: Photo, size: Size) -> Photo:
    return np.asarray(_thinned(photo).resize(size, Image.Resampling.BILINEAR))


def _thinned(photo: Photo) -> Image.Image:
    """Of a large photo, only as many pixels as a panel needs."""
    return Image.fromarray(resize_mask(photo, no_wider(Size.of(photo), 2 * WIDTH)))
