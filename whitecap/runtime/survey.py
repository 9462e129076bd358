"""A first look at sources, a window at a time, so that a large dataset starts as soon as a small one."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from whitecap.arrays import Size
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.sources import Source, read_mask
from whitecap.errors import WhitecapError

WINDOW = 256  # sources


@dataclass(frozen=True, slots=True)
class Survey:
    source: Source
    size: Size = field(default=Size(1, 1))
    class_ids: frozenset[int] = frozenset()
    digest: str = ""  # of the mask's and the photo's bytes
    fault: WhitecapError | None = None


def survey(sources: Sequence[Source], table: ClassTable) -> list[Survey]:
    def look(source: Source) -> Survey:
        try:
            mask = read_mask(source, table)
        except WhitecapError as error:
            return Survey(source, fault=error.with_traceback(None))
        return Survey(source, Size.of(mask), frozenset(table.shares(mask)), _digest(source))

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(look, sources))


def _digest(source: Source) -> str:
    digest = hashlib.sha256()
    for picture in (source.mask, source.photo):
        if picture is not None:
            digest.update(picture.tobytes() if isinstance(picture, np.ndarray) else Path(picture).read_bytes())
    return digest.hexdigest()[:16]
