"""Rendered off-road scenes, in which the truth about every pixel is known."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 192, 128
# Name: mean colour, strength of the fine texture. A class's id is its position here.
MATERIALS = {
    "sky": ((135, 180, 230), 0),
    "tree": ((38, 82, 40), 16),
    "grass": ((98, 148, 62), 10),
    "gravel": ((140, 135, 128), 11),
    "dirt": ((128, 92, 56), 8),
    "snow": ((234, 239, 247), 3),
    "sand": ((222, 188, 124), 5),
    "volcanic ash": ((44, 40, 42), 6),
    "rock": ((84, 84, 98), 12),
    "person": ((200, 40, 50), 4),
}
ID = {name: index for index, name in enumerate(MATERIALS)}
GROUND = [ID["grass"], ID["gravel"], ID["dirt"]]
SURFACES = ["snow", "sand", "volcanic ash"]
OBJECTS = ["person", "rock"]
CLOTHES = [(200, 40, 50), (235, 110, 20), (35, 60, 180), (150, 40, 150)]


@dataclass(frozen=True)
class Landscape:
    photo: NDArray[np.uint8]
    mask: NDArray[np.uint8]

    def painted(self, where: NDArray[np.bool_], name: str, rng: np.random.Generator) -> "Landscape":
        photo = np.where(where[..., None], _texture(name, rng), self.photo)
        return Landscape(photo, np.where(where, np.uint8(ID[name]), self.mask))

    def frosted(self, rng: np.random.Generator) -> "Landscape":
        frost = np.clip(0.4 + 0.2 * _noise(rng, 5), 0, 0.8) * (self.mask == ID["tree"])[..., None]
        return replace(self, photo=(self.photo + frost * (235.0 - self.photo)).astype(np.uint8))

    def with_object(self, region: NDArray[np.bool_], rng: np.random.Generator) -> "Landscape":
        """A figure or a rock centred in `region`, larger where it is nearer."""
        y, x = rng.choice(np.argwhere(region)).tolist()
        r = rng.uniform(4, 6) + 5 * y / HEIGHT
        name, shape = str(rng.choice(OBJECTS)), Image.new("1", (WIDTH, HEIGHT))
        pen = ImageDraw.Draw(shape)
        if name == "rock":
            pen.regular_polygon((x, y, 1.2 * r), int(rng.integers(5, 8)), int(rng.integers(360)), 1)
        else:
            pen.ellipse((x - 0.4 * r, y - 2 * r, x + 0.4 * r, y - r), 1)
            pen.rounded_rectangle((x - 0.7 * r, y - 1.2 * r, x + 0.7 * r, y + 0.5 * r), 2, 1)
            for side in (-1, 1):
                pen.line((x + side * 0.3 * r, y, x + side * 0.45 * r, y + 1.7 * r), 1, int(0.55 * r))
        return self.painted(np.asarray(shape), name, rng)


def _noise(rng: np.random.Generator, grain: int) -> NDArray[np.float32]:
    coarse = rng.standard_normal((HEIGHT // grain + 2, WIDTH // grain + 2), np.float32)
    smooth = Image.fromarray(coarse).resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC)
    return np.asarray(smooth)[..., None]


def _texture(name: str, rng: np.random.Generator) -> NDArray[np.uint8]:
    colour, roughness = MATERIALS[name]
    base = rng.choice(CLOTHES) if name == "person" else np.array(colour)
    pixels = base + rng.normal(0, 4, 3) + rng.normal(0, 6) + roughness * _noise(rng, 3)
    pixels += 5 * _noise(rng, 24)
    if name == "sky":
        pixels += np.linspace(-10, 90, HEIGHT)[:, None, None] * [1, 0.6, 0.2]
    return pixels.clip(0, 255).astype(np.uint8)


def draw(rng: np.random.Generator) -> Landscape:
    """A track through a meadow under a tree line, now and then with someone or something on it."""
    y, x = np.mgrid[:HEIGHT, :WIDTH]
    horizon = rng.uniform(0.3, 0.55) * HEIGHT + rng.normal(0, 0.05) * (x - WIDTH / 2)
    tree_line = horizon - rng.uniform(8, 30) + 8 * _noise(rng, 14)[0, :, 0]
    depth = (y - horizon) / (HEIGHT - horizon)
    centre = WIDTH * (rng.uniform(0.3, 0.7) + rng.normal(0, 0.2) * depth**2)
    track = (depth > 0) & (np.abs(x - centre) < 4 + rng.uniform(30, 70) * depth)
    scene = Landscape(_texture("sky", rng), np.zeros((HEIGHT, WIDTH), np.uint8))
    scene = scene.painted(y > tree_line, "tree", rng).painted(depth > 0, "grass", rng)
    scene = scene.painted(track, str(rng.choice(["gravel", "dirt"])), rng)
    return scene.with_object(depth > 0.1, rng) if rng.random() < 0.35 else scene


def some_ground(scene: Landscape, rng: np.random.Generator) -> NDArray[np.bool_]:
    present = rng.permutation(np.intersect1d(scene.mask, GROUND))
    return np.isin(scene.mask, present[: rng.integers(1, len(present) + 1)])


def draw_any_season(rng: np.random.Generator) -> Landscape:
    scene = draw(rng)
    if rng.random() < 0.75:
        region = some_ground(scene, rng)
        scene = scene.painted(region, str(rng.choice(SURFACES, p=[0.6, 0.2, 0.2])), rng)
        scene = scene.with_object(region, rng) if rng.random() < 0.6 else scene
    return scene.frosted(rng) if rng.random() < 0.2 else scene
