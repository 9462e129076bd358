"""The marine paper's "Traditional" augmentation, which generated data has to beat."""

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from whitecap.arrays import Mask


def augmented(picture: Image.Image, mask: Mask, outside: int, rng: np.random.Generator) -> tuple[Image.Image, Mask]:
    """Flip, rotate within 5 degrees, shift and scale, brightness and contrast, then mild blur or noise."""
    angle, scale, flip = np.radians(rng.uniform(-5, 5)), rng.uniform(0.9, 1.1), rng.choice([-1, 1])
    matrix = scale * np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [flip, 1]
    centre = np.array(picture.size) / 2
    affine = np.c_[matrix, centre * (1 + rng.uniform(-0.1, 0.1, 2)) - matrix @ centre].ravel().tolist()
    moved = picture.transform(picture.size, Image.Transform.AFFINE, affine, Image.Resampling.BILINEAR)
    label = Image.fromarray(mask).transform(picture.size, Image.Transform.AFFINE, affine, fillcolor=outside)
    for enhancer in (ImageEnhance.Brightness, ImageEnhance.Contrast):
        moved = enhancer(moved).enhance(rng.uniform(0.8, 1.2))
    if rng.random() < 0.5:
        return moved.filter(ImageFilter.GaussianBlur(rng.uniform(0, 1.2))), np.asarray(label)
    noisy = np.asarray(moved) + rng.normal(0, rng.uniform(0, 8), (*mask.shape, 3))
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8)), np.asarray(label)
