"""What the heads learn from one real pair: its classes, and how an object on its open water or ground would look."""

from collections.abc import Callable, Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

from whitecap.arrays import Floats, Mask, Photo, Region, Size
from whitecap.bundle.graphs import WHOLE
from whitecap.datasets.classes import NO_INDEX
from whitecap.datasets.sources import Source, spread
from whitecap.engines.networks import Networks
from whitecap.imaging.regions import dilated
from whitecap.imaging.resize import resize_maps, resize_photo
from whitecap.runtime.checks.comparison import CLOSE_SIDE, Label, suspects, window_on
from whitecap.runtime.checks.features import Window, close_features, whole_features
from whitecap.runtime.checks.head import Patches
from whitecap.runtime.checks.judges import CLEAR, FALSE_OBJECT
from whitecap.runtime.checks.reference import Reference
from whitecap.runtime.diffusion.noise import sample_seed

CLOSE_LOOKS = 4  # of each kind: on objects, on the clear at random, and where the clear is least plain
PLANTED = 8
PLANTED_WIDTHS = (WHOLE.width / 45, WHOLE.width / 9)
Stored = Callable[[Callable[[], list[Floats]]], list[Floats]]  # computes some arrays, or finds them stored


class TrainingFeatures:
    """`views` holds the patches that each of the heads is fitted on."""

    def __init__(self, networks: Networks, reference: Reference, source: Source, stored: Stored) -> None:
        rng = np.random.default_rng(sample_seed(0, source.name, 0))
        mask = reference.dataset.read_mask(source)
        photo = reference.dataset.read_photo(source)
        assert photo is not None
        table = reference.dataset.ready_classes()
        self.label = label = Label.of(mask, np.ones(mask.shape, bool), table, reference.classes, reference.waters)
        self._networks = networks
        self._picture = picture = Image.fromarray(_in_any_weather(photo, rng))
        (self.whole,) = stored(lambda: _halved([whole_features(networks, picture)]))

        on_objects = np.isin(label.indices, label.object_indices)
        boxes = [part.box for _, part in label.objects] + label.unverified
        windows = spread([window for window in map(window_on, boxes) if window], CLOSE_LOOKS)
        windows += _windows_in(on_objects, CLOSE_LOOKS - len(windows), rng)
        windows += _windows_in(label.clear, CLOSE_LOOKS // 2, rng)
        windows += suspects(_oddness(self.whole), label.clear)  # glitter, foam and reflections
        close = stored(lambda: _halved(close_features(networks, picture, windows)))
        self._close = dict(zip(windows, close, strict=True))
        views = [(None, self.whole), *zip(windows, close, strict=True)]

        # Real objects that stand free in the clear are what an invented one looks like, but they are few.
        spots = [_spots(views, label.clear, label.free_standing)]
        if on_objects.any() and label.clear.any():
            crowded, planted, centres = _plant(picture, on_objects, label.clear, rng)
            around = [Window.around(y, x, CLOSE_SIDE) for y, x in centres]
            features = stored(
                lambda: _halved([whole_features(networks, crowded), *close_features(networks, crowded, around)])
            )
            spots.append(_spots(list(zip([None, *around], features, strict=True)), label.clear, planted))
        self.views = {
            "classes": _patches(views, label.indices, len(reference.classes)),
            "whole_spots": [one[0] for one in spots],
            "close_spots": [view for one in spots for view in one[1:]],
        }

    def close(self, windows: Sequence[Window]) -> list[Floats]:
        new = [window for window in windows if window not in self._close]
        self._close.update(zip(new, _halved(close_features(self._networks, self._picture, new)), strict=True))
        return [self._close[window] for window in windows]


def _halved(features: list[Floats]) -> list[Floats]:
    """Forty pairs' features take 240 MB in half precision."""
    return [one.astype(np.float16) for one in features]


def _spots(views: Sequence[tuple[Window | None, Floats]], clear: Region, false_objects: Region) -> list[Patches]:
    """An object's surroundings count with it: features are coarser than a small object."""
    truth = np.where(clear, np.uint8(CLEAR), np.uint8(NO_INDEX))
    truth[dilated(false_objects, 5)] = NO_INDEX
    truth[dilated(false_objects, 1)] = FALSE_OBJECT
    return _patches(views, truth, 2)


def _oddness(features: Floats) -> Floats:
    """How far each patch is from its neighbours, on the grid."""
    wide = features.astype(np.float32)
    distances = np.linalg.norm(wide - ndimage.uniform_filter(wide, (3, 5, 1)), axis=2)
    return np.asarray(resize_maps(distances, WHOLE))


def _patches(views: Sequence[tuple[Window | None, Floats]], indices: Mask, classes: int) -> list[Patches]:
    return [Patches.of(features, indices[window.box] if window else indices, classes) for window, features in views]


def _windows_in(region: Region, count: int, rng: np.random.Generator) -> list[Window]:
    return [Window.around(y, x, CLOSE_SIDE) for y, x in rng.choice(np.argwhere(region), count)] if region.any() else []


def _plant(
    picture: Image.Image, objects: Region, clear: Region, rng: np.random.Generator
) -> tuple[Image.Image, Region, list[tuple[float, float]]]:
    """Soft-edged pieces of the picture's own objects, moved into the clear. Also where they are."""
    crowded, planted, centres = picture.copy(), Image.new("L", picture.size), []
    to_picture = np.divide(picture.size, WHOLE)
    inner = ndimage.binary_erosion(objects, iterations=3)
    origins, places = (
        np.argwhere(region)[:, ::-1] * to_picture for region in (inner if inner.any() else objects, clear)
    )
    for origin, place in zip(rng.choice(origins, PLANTED), rng.choice(places, PLANTED), strict=True):
        width = np.exp(rng.uniform(*np.log(PLANTED_WIDTHS))) * to_picture[0]
        size = np.maximum([width, width * np.exp(rng.uniform(-1.2, 0.4))], 2)
        reach = size / 2 * rng.uniform(0.5, 2)
        box = *np.maximum(origin - reach, 0), *np.minimum(origin + reach, picture.size)
        piece = picture.resize(Size(*size.astype(int)), Image.Resampling.BICUBIC, box)
        if rng.random() < 0.5:  # vessels and buoys are painted, unlike most shores
            piece = Image.blend(
                piece, Image.new("RGB", piece.size, tuple(rng.integers(256, size=3))), rng.uniform(0, 0.6)
            )
        angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
        corners = (1 + np.c_[np.cos(angles), np.sin(angles)] * rng.uniform(0.6, 1.2, (9, 1))) * size / 2
        ImageDraw.Draw(outline := Image.new("L", piece.size)).polygon(corners.ravel().tolist(), 255)
        left, top = (place - size / 2).astype(int).tolist()
        crowded.paste(piece, (left, top), outline.filter(ImageFilter.GaussianBlur(rng.uniform(0, to_picture[0]))))
        planted.paste(255, (left, top), outline)
        x, y = place / to_picture + rng.uniform(-10, 10, 2)
        centres.append((y, x))
    return crowded, np.asarray(planted.resize(WHOLE, Image.Resampling.NEAREST)) > 0, centres


def _in_any_weather(photo: Photo, rng: np.random.Generator) -> Photo:
    """Some pairs go soft, and dark or foggy, or such samples would be rejected for being hard."""
    is_hard = rng.random() < 0.4
    width = min(photo.shape[1], round(WHOLE.width * (rng.uniform(0.4, 1) if is_hard else 2)))
    photo = resize_photo(photo, Size(width, max(round(width * photo.shape[0] / photo.shape[1]), 1)))
    if not is_hard:
        return photo
    weathered = photo * rng.uniform(0.8, 1.2, 3) * rng.uniform(0.25, 0.6) + rng.choice([0, 100])
    return np.asarray(weathered.clip(0, 255), np.uint8)
