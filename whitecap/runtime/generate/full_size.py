"""A sample at its photo's size: generated water and sky, around obstacles that come from photos."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from whitecap.arrays import Mask, Photo, Region, Size
from whitecap.datasets.classes import DRAWN_ROLES, ClassTable, LabelClass
from whitecap.datasets.instances import Instance
from whitecap.imaging.blending import pasted
from whitecap.imaging.resize import resize_mask, resize_region
from whitecap.runtime.generate.composite import Composed, is_small, nearest_classes
from whitecap.runtime.generate.lighting import Look, Regions, relight
from whitecap.runtime.generate.placement import Placed
from whitecap.runtime.generate.seascape import Seascape
from whitecap.runtime.generate.visibility import is_visible

MOST_KINDS = 2  # of labelled instances that a prompt names, which bounds its length


@dataclass(frozen=True)
class FullSizeComposite:
    photo: Photo  # with what was placed
    seascape: Seascape  # the source's
    placed: list[Placed]
    has_real_obstacles: bool  # the large ones and the shore come from the photo, as small ones always do
    size: Size  # at which the scene is drawn
    small_width: float
    look: Look
    rng: np.random.Generator

    @cached_property
    def drawn(self) -> Region:
        seascape = self.seascape
        drawn = seascape.open.copy() if self.has_real_obstacles else drawable(seascape, self.size, self.small_width)
        for part in (one.part for one in self.placed):
            drawn[part.box] &= ~part.own
        return drawn

    @cached_property
    def scene(self) -> Mask:
        """The classes to draw, as ids of `scene_classes`."""
        seascape = self.seascape
        mask = seascape.mask.copy() if self._kinds else seascape.mask
        for instance in self._large:
            if kind := self._kinds.get((instance.class_id, instance.kind)):
                mask[instance.part.box][instance.part.own] = kind.id
        label, drawn = resize_mask(mask, self.size), resize_region(self.drawn, self.size)
        sky, surface = (resize_region(region, self.size) for region in (seascape.sky, seascape.surface))
        if not (self.has_real_obstacles and sky.any() and surface.any()):
            return nearest_classes(label, drawn)
        # Behind the photo's shore, the open sea goes on to a straight horizon.
        horizon = np.interp(np.linspace(0, 1, self.size.width), [0, 1], seascape.horizon[[0, -1]]) / len(mask)
        is_below = np.arange(self.size.height)[:, None] >= horizon * self.size.height
        behind = np.where(is_below, _commonest(label[surface]), _commonest(label[sky]))
        return np.where(drawn, label, behind)

    @property
    def scene_classes(self) -> ClassTable:
        return ClassTable((*self.seascape.table, *self._kinds.values()))

    def compose(self, generated: Photo) -> Composed:
        seascape, table, drawn = self.seascape, self.seascape.table, self.drawn
        regions = Regions(seascape.surface & drawn, seascape.sky & drawn, drawn & ~seascape.open, ~drawn)
        image = relight(self.photo, generated, regions, seascape.horizon, self.look, self.rng)
        if (kept := table.where(seascape.mask, "keep")).any():
            image = pasted(self.photo, kept, onto=image)

        label = seascape.mask.copy()
        background = seascape.open & drawn
        placed = [Instance(one.part, one.cut_out.class_id) for one in self.placed]
        objects = {"drawn": 0, "pasted": 0, "ignored": 0, "placed": 0}
        for fate, instances in (("drawn", self._large), ("pasted", self._pasted), ("placed", placed)):
            for instance in instances:
                # A label on bare water can come out as a patch that shows, so it must show in the photo too.
                pictures = [image] if fate == "drawn" else [image, self.photo]
                is_seen = is_visible(pictures, instance.part, background)
                label[instance.part.box][instance.part.own] = instance.class_id if is_seen else table.ignore_id
                objects[fate if is_seen else "ignored"] += 1
        details = {"objects": objects, "placed": [_record(one, table) for one in self.placed]}
        return Composed(image, label, self._to_check, details)

    @cached_property
    def _to_check(self) -> Region:
        """A placed object's reflection is water by construction, though the check would take it for an object."""
        region = self.drawn.copy()
        for rows, columns in (one.part.box for one in self.placed):
            region[rows.start : 2 * rows.stop - rows.start, columns] = False
        return region

    def _is_pasted(self, instance: Instance) -> bool:
        return self.has_real_obstacles or is_small(instance.part, Size.of(self.photo), self.size, self.small_width)

    @cached_property
    def _pasted(self) -> list[Instance]:
        return [one for one in self.seascape.instances if self._is_pasted(one)]

    @cached_property
    def _large(self) -> list[Instance]:
        """The objects that are drawn, the largest first."""
        large = [one for one in self.seascape.instances if not self._is_pasted(one)]
        return sorted(large, key=lambda one: -np.count_nonzero(one.part.own))

    @cached_property
    def _kinds(self) -> dict[tuple[int, str], LabelClass]:
        """A class of its own for each kind of instance, so that a boat at the quay is drawn and named as a boat."""
        table = self.seascape.table
        wanted = list(dict.fromkeys((one.class_id, one.kind) for one in self._large if one.kind))[:MOST_KINDS]
        free_ids = sorted(set(range(256)) - {one.id for one in table})
        return {
            key: replace(as_kind(table[key[0]], key[1]), id=free) for key, free in zip(wanted, free_ids, strict=False)
        }


def drawable(seascape: Seascape, size: Size, small_width: float) -> Region:
    """All that a generator at this size can be trusted with."""
    region = seascape.table.where(seascape.mask, *DRAWN_ROLES)
    for part in (one.part for one in seascape.instances):
        if is_small(part, Size.of(region), size, small_width):
            region[part.box] &= ~part.own
    return region


def as_kind(label_class: LabelClass, kind: str) -> LabelClass:
    """It keeps its name, by which a fine-tuned ControlNet's palette knows it."""
    common = LabelClass(0, kind).completed()
    return replace(label_class, noun=common.noun or kind, ade20k=common.ade20k)


def _commonest(class_ids: Mask) -> np.uint8:
    return np.uint8(np.bincount(class_ids).argmax())


def _record(placed: Placed, table: ClassTable) -> dict[str, object]:
    rows, columns = placed.part.box
    return {
        "class": table[placed.cut_out.class_id].name,
        "box": [int(side) for side in (columns.start, rows.start, columns.stop, rows.stop)],
        **placed.cut_out.origin,
    }
