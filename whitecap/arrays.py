"""Names for the array types that cross module borders, and for an image's size."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from whitecap.errors import WhitecapError

Floats = NDArray[np.floating[Any]]  # float32, which numpy's annotations cannot follow through arithmetic
Region = NDArray[np.bool_]  # (H, W)
Mask = NDArray[np.uint8]  # (H, W) class ids
Photo = NDArray[np.uint8]  # (H, W, 3) RGB

CELL = 8  # pixels that one latent spans, each way
SIZE_STEP = 64  # the UNet halves the latent three times
LARGEST_SIDE = 2048
# Pixels that are worked on at once. More would leave the CPU's cache, and with fewer the threads wait for the GIL.
STRIP = 1 << 16


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"

    @classmethod
    def of(cls, image: Mask | Photo | Region) -> "Size":
        return cls(image.shape[1], image.shape[0])

    @classmethod
    def parse(cls, given: str | tuple[int, int]) -> "Size":
        """A size that the networks can work at."""
        text = given if isinstance(given, str) else "{}x{}".format(*given)
        match = re.fullmatch(r"\s*(\d{1,9})\s*[xX\u00d7]\s*(\d{1,9})\s*", text)
        if not match:
            raise WhitecapError(f"'{text}' is not a size. Write width x height, such as 512x384.")
        size = cls(*map(int, match.groups()))
        nearest = cls(*(min(max(round(side / SIZE_STEP), 1) * SIZE_STEP, LARGEST_SIDE) for side in size))
        if size != nearest:
            raise WhitecapError(
                f"The size {size} cannot be built: each side must be a multiple of {SIZE_STEP}, "
                f"up to {LARGEST_SIDE}. The nearest is {nearest}."
            )
        return size


def strips_of(size: Size) -> list[slice]:
    """A picture's rows, a few at a time."""
    height = max(STRIP // size.width, 1)
    return [slice(top, min(top + height, size.height)) for top in range(0, size.height, height)]
