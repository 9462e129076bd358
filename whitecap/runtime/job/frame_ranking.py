"""Which frame is worth a sample next: the one that is least like every picture that has been used."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing

import numpy as np
from PIL import Image

from whitecap.arrays import Floats, Size
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.frames import FrameIndex, Thumbnail
from whitecap.datasets.images import opened, upright_size
from whitecap.datasets.provenance import is_generated
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError
from whitecap.runtime.job.weather_mix import GOLDEN
from whitecap.threads import in_parallel

THUMBNAIL = Size(12, 8)
NEAR_DUPLICATE = 6  # levels of 255: the RMS difference of two thumbnails, under which they count once
FIRST_POOL = 32  # frames that the first pick is made from
GROWTH = 512  # frames that are read for each later pick, at least


def thumbnail_of(dataset: Dataset, source: Source) -> Thumbnail | None:
    """None for a picture that cannot be read, or that Whitecap made."""
    if source.photo is None or is_generated(source.photo):
        return None
    try:
        with opened(source.photo) as image:
            size = upright_size(image)
        photo = dataset.read_photo(source, at_least=THUMBNAIL)
    except WhitecapError:
        return None
    assert photo is not None
    return Thumbnail(size, Image.fromarray(photo).resize(THUMBNAIL, Image.Resampling.BOX).tobytes())


class FrameRanking:
    """Farthest-point sampling, from a pool that grows with each pick, so that the first pick comes at once."""

    def __init__(
        self, index: FrameIndex, dataset: Dataset, names: Sequence[str], used: Iterable[Thumbnail], picks: int
    ) -> None:
        """`used` are the pictures that a frame should differ from. The pool is whole by the last of `picks`."""
        self._index = index
        self._dataset = dataset
        # In this order, the first few come from all over the recordings.
        self._names = [names[row] for row in sorted(range(len(names)), key=lambda row: row * GOLDEN % 1)]
        self._growth = max(GROWTH, -(-len(names) // max(picks - 1, 1)))
        self._used = [_values(one) for one in used]
        self._pool = np.zeros((len(names), 3 * THUMBNAIL.width * THUMBNAIL.height), np.uint8)
        self._distances = np.zeros(len(names), np.float32)  # to the nearest that was used; 0 until a frame is read
        self._picked = 0
        self.read = 0

    def note_used(self, thumbnail: Thumbnail | None) -> None:
        self._picked += 1
        if thumbnail:
            self._used.append(_values(thumbnail))
            known = self._distances[: self.read]
            np.minimum(known, _distances(self._pool[: self.read], self._used[-1]), out=known)

    def pick(self, may_read: Callable[[int, int], bool]) -> str | None:
        """None once only near-duplicates are left. `may_read` is told how many are read, and of how many."""
        wanted = FIRST_POOL + self._picked * self._growth
        while self._grow_to(wanted, may_read) and self._distances.max(initial=0) < NEAR_DUPLICATE:
            if self.read == len(self._names):
                break
            wanted = self.read + self._growth
        if self._distances.max(initial=0) < NEAR_DUPLICATE:
            return None
        name = self._names[int(self._distances.argmax())]
        self.note_used(self._index.thumbnails[name])
        return name

    def _grow_to(self, count: int, may_read: Callable[[int, int], bool]) -> bool:
        """False if it had to stop."""
        index, names = self._index, self._names[self.read : count]
        used = np.array(self._used, np.float32).reshape(-1, self._pool.shape[1])
        unread = [index.source(name) for name in names if name not in index.thumbnails and index.is_present(name)]
        with closing(in_parallel(lambda source: thumbnail_of(self._dataset, source), unread)) as thumbnails:
            for name in names:
                if name not in index.thumbnails and index.is_present(name):
                    if not may_read(self.read, len(self._names)):
                        return False
                    index.add_thumbnail(name, next(thumbnails))
                if index.is_present(name) and (thumbnail := index.thumbnails[name]):
                    self._pool[self.read] = values = _values(thumbnail)
                    self._distances[self.read] = _distances(used, values).min(initial=255)
                self.read += 1
        return True


def _values(thumbnail: Thumbnail) -> Floats:
    return np.frombuffer(thumbnail.pixels, np.uint8).astype(np.float32)


def _distances(rows: np.ndarray, values: Floats) -> Floats:
    differences = rows - values
    return np.asarray(np.sqrt(np.einsum("ij,ij->i", differences, differences) / len(values)))
