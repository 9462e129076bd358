"""The three sizes of obstacle, and how many of each a mask holds."""

from bisect import bisect_right
from collections.abc import Iterable
from math import inf

from whitecap.arrays import Mask, Size
from whitecap.datasets.classes import ClassTable
from whitecap.imaging.regions import connected_parts

SIZES = {"small": 1 / 64, "medium": 1 / 16, "large": inf}  # an obstacle's width is under this share of the picture's
SIZE_TITLES = ("Small, under 1/64", "Medium, under 1/16", "Large")
COARSE = Size(500, 400)  # objects are counted on a mask that is thinned to about this size


def object_widths(mask: Mask, table: ClassTable) -> tuple[float, ...]:
    """As shares of the mask's width."""
    coarse = mask[:: max(mask.shape[0] // COARSE.height, 1), :: max(mask.shape[1] // COARSE.width, 1)]
    return tuple(part.width / coarse.shape[1] for part in connected_parts(table.where(coarse, "object")))


def counts_by_size(widths: Iterable[float]) -> list[int]:
    sizes = [bisect_right(list(SIZES.values()), width) for width in widths]
    return [sizes.count(size) for size in range(len(SIZES))]
