"""Fits a picture into a canvas of another shape without squashing it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from whitecap.arrays import Mask, Photo, Size


class Letterbox(NamedTuple):
    canvas: Size
    inner: Size  # of the picture, which lies in the canvas's middle

    @classmethod
    def fitting(cls, picture: Size, canvas: Size) -> "Letterbox":
        scale = min(canvas.width / picture.width, canvas.height / picture.height)
        return cls(canvas, Size(*(max(round(side * scale), 1) for side in picture)))

    def padded(self, mask: Mask) -> Mask:
        """Its edges go on outwards."""
        top, left = self._corner
        bottom = self.canvas.height - self.inner.height - top
        right = self.canvas.width - self.inner.width - left
        return np.pad(mask, ((top, bottom), (left, right)), "edge")

    def cropped(self, photo: Photo) -> Photo:
        top, left = self._corner
        return photo[top : top + self.inner.height, left : left + self.inner.width]

    @property
    def _corner(self) -> tuple[int, int]:
        return (self.canvas.height - self.inner.height) // 2, (self.canvas.width - self.inner.width) // 2


def stretch(picture: Size, canvas: Size) -> float:
    """How many times too wide, or too high, the picture would be if it filled the canvas."""
    across = canvas.width * picture.height
    down = canvas.height * picture.width
    return max(across, down) / min(across, down)


def nearest_in_aspect(picture: Size, sizes: Sequence[Size]) -> Size:
    return min(sizes, key=lambda size: stretch(picture, size))
