"""MaSTr1325's photos, reframed and put under weather, as the marine starter's training pictures."""

from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageFilter
from scipy import ndimage

from support.data import DATA, is_held_out

DATASET = DATA / "mastr1325-256"
SIZE = (256, 192)
OBSTACLE, WATER, SKY, IGNORE = 0, 1, 2, 255
COLOURS = {OBSTACLE: (59, 193, 246), WATER: (222, 168, 51), SKY: (161, 78, 69)}

# Colour gain for the scene, colour gain for the sky, share of haze.
WEATHERS = {
    "as recorded": ((1, 1, 1), (1, 1, 1), 0.0),
    "clear": ((0.95, 1, 1.2), (0.75, 0.9, 1.2), 0.0),
    "fog": ((1.03, 1, 1.08), (1.03, 1, 1.08), 0.4),
    "storm": ((0.62, 0.6, 0.68), (0.55, 0.53, 0.6), 0.12),
    "sunset": ((1.15, 0.8, 0.62), (1.35, 0.82, 0.55), 0.0),
    "dusk": ((0.68, 0.55, 0.82), (0.85, 0.6, 0.88), 0.0),
    "night": ((0.27, 0.33, 0.5), (0.2, 0.25, 0.42), 0.0),
}
WATER_GAINS = {
    "as recorded": (1, 1, 1),
    "blue": (0.55, 0.8, 1.25),
    "green": (0.65, 1.08, 1.0),
    "brown": (1.2, 0.95, 0.68),
}


@dataclass(frozen=True)
class Seascape:
    photo: NDArray[np.uint8]
    mask: NDArray[np.uint8]
    weather: str
    water: str


@cache
def recorded() -> list[tuple[Image.Image, Image.Image]]:
    pairs = []
    for path in sorted((DATASET / "train/images").iterdir()):
        if not is_held_out(path.stem):
            colours = np.asarray(Image.open(DATASET / f"train/masks/{path.stem}m.png").convert("RGB"))
            distances = [np.abs(colours - np.array(rgb)).sum(-1) for rgb in COLOURS.values()]
            mask = np.argmin(distances, axis=0).astype(np.uint8)
            pairs.append((Image.open(path).convert("RGB"), Image.fromarray(mask)))
    return pairs


def draw(rng: np.random.Generator) -> Seascape:
    photo, mask = recorded()[rng.integers(len(recorded()))]
    # Zooming moves the horizon and enlarges obstacles, as other vessels' cameras do.
    side = photo.width * rng.choice([1, rng.uniform(0.55, 1)])
    left, top = rng.uniform(0, photo.width - side, 2)
    box, mirror = (left, top, left + side, top + side), rng.choice([1, -1])
    # The copies are soft from being squashed to a square.
    sharp = photo.resize(SIZE, Image.Resampling.LANCZOS, box).filter(ImageFilter.UnsharpMask(2, 60, 0))
    pixels = np.asarray(sharp, np.float32)[:, ::mirror]
    ids = np.asarray(mask.resize(SIZE, Image.Resampling.NEAREST, box))[:, ::mirror]

    weather = "as recorded" if rng.random() < 0.35 else str(rng.choice(list(WEATHERS)[1:]))
    water = "as recorded" if rng.random() < 0.55 else str(rng.choice(list(WATER_GAINS)[1:]))
    scene_gain, sky_gain, haze = WEATHERS[weather]
    gains = np.array([scene_gain, np.multiply(scene_gain, WATER_GAINS[water]), sky_gain], np.float32)
    pixels = pixels * ndimage.uniform_filter(gains[ids], (3, 3, 1))
    pixels += haze * (np.percentile(pixels[::4, ::4], 85) - pixels)
    return Seascape(pixels.clip(0, 255).astype(np.uint8), ids, weather, water)
