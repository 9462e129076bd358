"""Water-edge error and obstacle detection, after the MODS benchmark, from semantic masks alone."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from whitecap.arrays import Region
from whitecap.imaging.regions import EIGHT_NEIGHBOURS
from whitecap.runtime.generate.condition import afloat_parts

LEAST_AREA = 25  # pixels; smaller obstacles and detections do not count
LEAST_OVERLAP = 0.5


@dataclass
class MarineTally:
    found: int = 0
    missed: int = 0
    false_alarms: int = 0
    edge_squares: float = 0.0
    edge_points: int = 0

    def add(self, water: Region, obstacle: Region, seen_water: Region, seen_obstacle: Region) -> None:
        """The truth, then the prediction. Whatever is neither water nor sky is an obstacle."""
        afloat = afloat_parts(obstacle, water)
        parts, _ = ndimage.label(afloat, EIGHT_NEIGHBOURS)
        areas, covered = np.bincount(parts[afloat]), np.bincount(parts[afloat], seen_obstacle[afloat])
        hit, counts = covered >= LEAST_OVERLAP * areas, areas >= LEAST_AREA
        self.found += int((counts & hit).sum())
        self.missed += int((counts & ~hit).sum())

        detections, _ = ndimage.label(seen_obstacle & (water | obstacle), EIGHT_NEIGHBOURS)
        on_water, on_obstacle = (np.bincount(detections.ravel(), truth.ravel())[1:] for truth in (water, obstacle))
        self.false_alarms += int(((on_water >= LEAST_AREA) & (on_obstacle == 0)).sum())

        # In each column where the water ends at the shore or the sky: how far off is the nearest predicted edge?
        top, columns = water.argmax(0), np.arange(water.shape[1])
        counted = water.any(0) & (top > 0) & ~afloat[top - 1, columns]
        seen_edges = seen_water & ~np.pad(seen_water, ((1, 0), (0, 0)))[:-1]
        distances = np.abs(np.arange(len(water))[:, None] - top)
        errors = np.where(seen_edges, distances, len(water) - top).min(0)[counted]
        self.edge_squares += float(np.square(errors).sum())
        self.edge_points += len(errors)

    def metrics(self) -> dict[str, float]:
        return {
            "water-edge RMSE": _ratio(self.edge_squares, self.edge_points) ** 0.5,
            "obstacle precision": 100 * _ratio(self.found, self.found + self.false_alarms),
            "obstacle recall": 100 * _ratio(self.found, self.found + self.missed),
            "obstacle F1": 100 * _ratio(2 * self.found, 2 * self.found + self.missed + self.false_alarms),
        }


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else np.nan
