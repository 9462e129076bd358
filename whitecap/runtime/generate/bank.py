"""The bank: free-floating objects that are cut out of the training photos."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np
from PIL import Image

from whitecap.arrays import Floats, Photo
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.folder_names import TRAIN
from whitecap.datasets.instances import Instance, instances_in, outline_digest
from whitecap.datasets.records import Record
from whitecap.datasets.sources import Source, spread_photos
from whitecap.errors import WhitecapError
from whitecap.imaging.regions import Part, dilated, grown
from whitecap.progress import Progress, track
from whitecap.runtime.generate.seascape import Seascape
from whitecap.runtime.generate.visibility import is_visible
from whitecap.threads import in_parallel

MOST_SOURCES = 400
MOST_FROM_ONE = 4  # objects of one source, so that a marina does not fill the bank
LEAST_SIDE = 5  # pixels
MOST_SIDE = 384  # pixels; a larger object is stored smaller
LEAST_FILL = 0.3  # of its box. Less is a mast or a rope
LEAST_DEPTH = 0.01  # of the photo's height, below the horizon. Nearer to it, an object's distance cannot be told
AFLOAT = 0.6  # of the pixels just below an object, that must be water


@dataclass(frozen=True)
class CutOut:
    picture: Image.Image  # RGBA
    class_id: int
    depth: float  # of its waterline below the horizon, in the picture's pixels
    light: Floats  # (3,), the mean colour of its photo
    photo_width: int
    origin: Record  # its source, that source's digest, and its outline's, by which a correction is noticed


def collect_bank(dataset: Dataset, table: ClassTable, waters: Sequence[str], progress: Progress) -> list[CutOut]:
    """From all over the dataset, so the bank is the same whatever the shard or the limit."""
    some = spread_photos(_training_sources(dataset), MOST_SOURCES)

    def objects_of(source: Source) -> list[CutOut]:
        try:
            mask = dataset.read_mask(source)
            seascape = Seascape(mask, instances_in(source, mask, table), table, waters)
            floating = [one for one in seascape.instances if floats_freely(one, seascape)]
            photo = dataset.read_photo(source) if floating else None
        except WhitecapError:  # it fails its own sample, which says why
            return []
        return [] if photo is None else _cut_outs(photo, seascape, floating, source)

    with closing(in_parallel(objects_of, some)) as results:
        return [one for _ in track(some, "Collecting obstacles", progress) for one in next(results)]


def floats_freely(instance: Instance, seascape: Seascape) -> bool:
    """It is whole, stands on water, and touches no other object. A labelled instance may stand before the shore."""
    part = instance.part
    rows, columns = part.box
    height, width = seascape.mask.shape
    reach = 2 + width // 256  # past the line that is often ignored around an object
    is_cut = min(rows.start, columns.start) < reach or rows.stop + reach > height or columns.stop + reach > width
    if is_cut or min(part.own.shape) < LEAST_SIDE or part.own.mean() < LEAST_FILL:
        return False
    if _depth(part, seascape) < LEAST_DEPTH * height:
        return False
    bottoms = rows.stop - 1 - part.own[::-1].argmax(axis=0)
    if seascape.water[bottoms + reach, np.arange(columns.start, columns.stop)].mean() < AFLOAT:
        return False
    others = [one for one in seascape.instances if one is not instance and one.is_labelled >= instance.is_labelled]
    around = grown(part.box, reach)
    near = dilated(np.pad(part.own, reach), reach)
    return not any((one.part.within(around) & near).any() for one in others)


def light_of(photo: Photo) -> Floats:
    return np.asarray(photo[::16, ::16].mean(axis=(0, 1)))


def _training_sources(dataset: Dataset) -> list[Source]:
    """An object of a held-out frame must not reach a sample of another split."""
    splits = {source.split for source in dataset.sources}
    wanted = splits if len(splits) == 1 else {TRAIN if TRAIN in splits else None}
    return [source for source in dataset.sources if source.split in wanted]


def _cut_outs(photo: Photo, seascape: Seascape, floating: list[Instance], source: Source) -> list[CutOut]:
    visible = [one.part for one in floating if is_visible([photo], one.part, seascape.open)]
    objects = sorted(visible, key=lambda part: -part.width)[:MOST_FROM_ONE]
    origin = {"from": source.name, "from_digest": source.digest()}
    return [_cut_out(photo, seascape, part, origin) for part in objects]


def _cut_out(photo: Photo, seascape: Seascape, part: Part, origin: Record) -> CutOut:
    class_id = int(seascape.mask[part.box][part.own][0])
    picture = Image.fromarray(np.dstack([photo[part.box], part.own * np.uint8(255)]))
    picture.thumbnail((MOST_SIDE, MOST_SIDE), Image.Resampling.LANCZOS)
    depth = _depth(part, seascape) * picture.width / part.width
    origin = origin | {"outline": outline_digest(part, class_id)}
    return CutOut(picture, class_id, depth, light_of(photo), photo.shape[1], origin)


def _depth(part: Part, seascape: Seascape) -> float:
    rows, columns = part.box
    return float(rows.stop - seascape.horizon[(columns.start + columns.stop) // 2])
