"""What one real pair teaches: its classes, and how an object on its open water or ground would look."""

from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFilter
from scipy import ndimage

from whitecap.arrays import Floats, Mask, Photo, Region, Size, enlarged, resize_photo
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.sources import Source, spread
from whitecap.engines.networks import Runner
from whitecap.runtime.checks.comparison import CLOSE_SIDE, Label, suspects, window_on
from whitecap.runtime.checks.features import WHOLE, Window, patch_features
from whitecap.runtime.checks.head import Patches
from whitecap.runtime.checks.segmenters import UNSEEN
from whitecap.runtime.diffusion.noise import sample_seed

CLOSE_LOOKS = 4  # of each kind: on objects, on the clear at random, and where the clear is least plain
PLANTED = 8
PLANTED_WIDTHS = (WHOLE.width / 45, WHOLE.width / 9)
CLEAR, INTRUDER = 0, 1  # the spotters' classes


class TrainingFeatures:
    """Views for three heads: `classes`, and for spotting objects, `whole_spots` and `close_spots`."""

    def __init__(self, run: Runner, dataset: Dataset, source: Source, names: Sequence[str]) -> None:
        rng = np.random.default_rng(sample_seed(0, source.name, 0))
        mask, photo = dataset.read_mask(source), dataset.read_photo(source)
        assert photo is not None
        picture = Image.fromarray(_in_any_weather(photo, rng))
        self.label = label = Label.of(mask, np.ones(mask.shape, bool), dataset.ready_classes(), names)
        self.features = cache(lambda window: patch_features(run, picture, window).astype(np.float16))
        on_objects = np.isin(label.indices, label.object_indices)

        boxes = [box for _, box, _ in label.objects] + label.unverified
        windows = spread([window for window in map(window_on, boxes) if window], CLOSE_LOOKS)
        windows += _windows_in(on_objects, CLOSE_LOOKS - len(windows), rng) + _windows_in(
            label.clear, CLOSE_LOOKS // 2, rng
        )
        windows += suspects(_oddness(self.features(None)), label.clear)  # glitter, foam and reflections
        views = [(window, self.features(window)) for window in [None, *windows]]
        self.classes = _patches(views, label.indices, len(names))

        # Real objects that stand free in the clear are what an invented one looks like, but they are few.
        spots = [_spots(views, label.clear, label.free_standing)]
        if on_objects.any() and label.clear.any():
            crowded, planted, centres = _plant(picture, on_objects, label.clear, rng)
            windows = [Window.around(y, x, CLOSE_SIDE) for y, x in centres]
            spots.append(_spots([(w, patch_features(run, crowded, w)) for w in [None, *windows]], label.clear, planted))
        self.whole_spots = [whole for whole, *_ in spots]
        self.close_spots = [view for _, *close in spots for view in close]


def _spots(views: Sequence[tuple[Window | None, Floats]], clear: Region, intruders: Region) -> list[Patches]:
    """An object's surroundings count with it: features are coarser than a small object."""
    truth = np.where(clear, np.uint8(CLEAR), np.uint8(UNSEEN))
    truth[ndimage.maximum_filter(intruders, 11)] = UNSEEN
    truth[ndimage.maximum_filter(intruders, 3)] = INTRUDER
    return _patches(views, truth, 2)


def _oddness(features: Floats) -> Floats:
    """How far each patch is from its neighbours, on the grid."""
    wide = features.astype(np.float32)
    distances = np.linalg.norm(wide - ndimage.uniform_filter(wide, (3, 5, 1)), axis=2)
    return np.asarray(enlarged(distances[None], WHOLE)[0])


def _patches(views: Sequence[tuple[Window | None, Floats]], indices: Mask, classes: int) -> list[Patches]:
    return [Patches.of(features, indices[window.box] if window else indices, classes) for window, features in views]


def _windows_in(region: Region, count: int, rng: np.random.Generator) -> list[Window]:
    return [Window.around(y, x, CLOSE_SIDE) for y, x in rng.choice(np.argwhere(region), count)] if region.any() else []


def _plant(
    picture: Image.Image, objects: Region, clear: Region, rng: np.random.Generator
) -> tuple[Image.Image, Region, list[tuple[float, float]]]:
    """Soft-edged scraps of the picture's own objects, moved into the clear. Also where they are."""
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
        scrap = picture.resize(Size(*size.astype(int)), Image.Resampling.BICUBIC, box)
        if rng.random() < 0.5:  # vessels and buoys are painted, unlike most shores
            scrap = Image.blend(
                scrap, Image.new("RGB", scrap.size, tuple(rng.integers(256, size=3))), rng.uniform(0, 0.6)
            )
        angles = np.linspace(0, 2 * np.pi, 9, endpoint=False)
        corners = (1 + np.c_[np.cos(angles), np.sin(angles)] * rng.uniform(0.6, 1.2, (9, 1))) * size / 2
        ImageDraw.Draw(outline := Image.new("L", scrap.size)).polygon(corners.ravel().tolist(), 255)
        left, top = (place - size / 2).astype(int).tolist()
        crowded.paste(scrap, (left, top), outline.filter(ImageFilter.GaussianBlur(rng.uniform(0, to_picture[0]))))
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
