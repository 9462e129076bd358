"""A labelled photo as compositing sees it: its water, its sky, its horizon and its objects."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from whitecap.arrays import Floats, Mask, Region
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.instances import Instance

HORIZON_COLUMNS = 128  # that the horizon is fitted on
OPEN_HORIZON = 0.3  # of those, in which the sky must meet the water for a tilt to be believed


@dataclass(frozen=True)
class Seascape:
    mask: Mask
    instances: list[Instance]
    table: ClassTable
    waters: Sequence[str]  # ADE20K classes

    @cached_property
    def water(self) -> Region:
        return self.table.where_any(self.mask, self.table.waters(self.waters))

    @cached_property
    def surface(self) -> Region:
        """What obstacles stand on."""
        return self.water | self.table.where(self.mask, "ground")

    @cached_property
    def sky(self) -> Region:
        return self.table.where_any(self.mask, [one for one in self.table if "sky" in one.ade20k]) & ~self.surface

    @cached_property
    def open(self) -> Region:
        return self.surface | self.sky

    @cached_property
    def labelled_obstacles(self) -> Region:
        return ~(self.open | self.table.where(self.mask, "ignore"))

    @cached_property
    def horizon(self) -> Floats:
        """Its row in each column. Behind a shore it is taken to be level, at the farthest water."""
        height, width = self.mask.shape
        columns = np.arange(0, width, max(width // HORIZON_COLUMNS, 1))
        columns = columns[self.surface[:, columns].any(axis=0)]
        if len(columns) == 0:
            return np.full(width, height, np.float32)
        tops = self.surface[:, columns].argmax(axis=0)
        is_open = self.sky[np.maximum(tops - 1 - height // 80, 0), columns]  # above the line that is often ignored
        if is_open.sum() < max(OPEN_HORIZON * len(columns), 8):
            return np.full(width, np.quantile(tops, 0.03), np.float32)
        slope, start = np.polyfit(columns[is_open], tops[is_open], 1)
        return np.asarray(start + slope * np.arange(width), np.float32)
