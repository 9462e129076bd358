"""Photos with their labels, as a segmenter is trained and tested on them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from whitecap.arrays import Size
from whitecap.datasets.classes import NO_INDEX
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.records import RECORDS_FILE, Record, read_records
from whitecap.datasets.sources import Source
from whitecap.errors import WhitecapError
from whitecap.imaging.fields import no_wider
from whitecap.imaging.resize import resize_mask
from whitecap.runtime.checks.comparison import class_indices


class Pair(NamedTuple):
    photo: Image.Image
    label: Image.Image  # indices into the evaluation's class names


@dataclass(frozen=True)
class Item:
    """A pair that is still on the disk."""

    origin: str  # the option or the folder that it came from
    source: Source = field(compare=False)
    dataset: Dataset = field(compare=False)
    name: str
    record: Record = field(default_factory=dict, compare=False)  # a sample's
    ignored_boxes: tuple[tuple[int, ...], ...] = ()  # left, top, right and bottom

    def read(self, names: Sequence[str], most_width: int) -> Pair:
        mask, photo = self.dataset.read_mask(self.source), self.dataset.read_photo(self.source)
        assert photo is not None
        indices = class_indices(mask, self.dataset.ready_classes(), names)
        for left, top, right, bottom in self.ignored_boxes:
            indices[top:bottom, left:right] = NO_INDEX
        size = no_wider(Size.of(mask), most_width)
        reduced = Image.fromarray(photo).resize(size, Image.Resampling.LANCZOS)
        return Pair(reduced, Image.fromarray(resize_mask(indices, size)))


def items_of(dataset: Dataset, most: int, origin: str, among: Sequence[Source] | None = None) -> list[Item]:
    """From all over the dataset, or over those of its sources that are given."""
    if not (sources := dataset.whole_pairs(most, among)):
        raise WhitecapError(f"{origin} holds no mask with a photo that can be read.")
    return [Item(origin, source, dataset, source.name) for source in sources]


def samples_in(folder: Path) -> list[Item]:
    """The kept samples of a run's output, with their records."""
    if not (folder / RECORDS_FILE).exists():
        raise WhitecapError(f"{folder} has no {RECORDS_FILE}, so the sources of its samples cannot be told.")
    dataset = Dataset.open(folder, split="all")
    items = [Item(str(folder), source, dataset, source.name) for source in dataset.sources if source.photo is not None]
    return [item for item in with_records(items, folder) if item.record]


def with_records(items: Sequence[Item], folder: Path) -> list[Item]:
    """Those that `folder` has no record of stay as they are."""
    records = {folder.absolute() / record["mask"]: record for record in read_records(folder) if record["mask"]}
    paths = (item.source.mask.absolute() if isinstance(item.source.mask, Path) else Path() for item in items)
    return [replace(item, record=records.get(path, {})) for item, path in zip(items, paths, strict=True)]
