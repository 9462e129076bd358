"""Strong classical augmentation. Every training gets it, and generated data has to add to it."""

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from whitecap.arrays import Size
from whitecap.datasets.classes import NO_INDEX
from whitecap.evaluation.pairs import Pair

MOST_TURN = 10  # degrees
ENHANCERS = (ImageEnhance.Brightness, 0.4), (ImageEnhance.Contrast, 0.4), (ImageEnhance.Color, 0.7)  # up or down
ZOOMS = (0.4, 1.1)  # a picture's width in training, over its width in the test
CROP = 0.4  # of the test's width


def random_crop(pair: Pair, test_width: int, rng: np.random.Generator) -> Pair:
    """Every picture is seen at the same range of widths, whatever its own."""
    size = Size(round(CROP * test_width), round(0.75 * CROP * test_width))
    scale = test_width * np.exp(rng.uniform(*np.log(ZOOMS))) / pair.photo.width
    play = np.abs(np.array(pair.photo.size) - np.array(size) / scale) / 2
    centre = np.array(pair.photo.size) / 2 + play * rng.uniform(-1, 1, 2)
    return augmented(pair, centre, scale, size, rng)


def augmented(pair: Pair, centre: np.ndarray, scale: float, size: Size, rng: np.random.Generator) -> Pair:
    """A turned and maybe mirrored view around `centre`, in other colours, and at times blurred or noisy."""
    angle = np.radians(rng.uniform(-MOST_TURN, MOST_TURN))
    rotation = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    matrix = rotation * [rng.choice([-1, 1]), 1] / scale
    affine = np.c_[matrix, centre - matrix @ (np.array(size) / 2)].ravel().tolist()
    photo = pair.photo.transform(size, Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
    label = pair.label.transform(size, Image.Transform.AFFINE, affine, fillcolor=NO_INDEX)

    for enhancer, most in ENHANCERS:
        photo = enhancer(photo).enhance(rng.uniform(1 - most, 1 + most))
    if rng.random() < 0.25:
        photo = photo.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.5)))
    gamma = np.exp(rng.uniform(-0.3, 0.3))
    curves = 255 * np.linspace(0, 1, 256) ** gamma * rng.uniform(0.8, 1.2, (3, 1))
    photo = photo.point(curves.clip(0, 255).round().astype(int).ravel().tolist())
    if rng.random() < 0.25:
        noise = rng.uniform(0, 8) * rng.standard_normal((size.height, size.width, 3), np.float32)
        photo = Image.fromarray((np.asarray(photo) + noise).clip(0, 255).astype(np.uint8))
    return Pair(photo, label)
