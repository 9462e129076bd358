"""Rendered seascapes with a shore, boats and buoys, so that the demo needs nobody's photos."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from scipy import ndimage

from starter_training.seascapes import OBSTACLE, SKY, WATER

WIDTH, HEIGHT = 1280, 720
HULLS = [(240, 240, 235), (175, 45, 40), (30, 55, 105), (35, 95, 75)]
BUOYS = [(215, 50, 35), (30, 140, 75), (240, 190, 30)]
WALLS = [(232, 222, 200), (215, 180, 140), (190, 190, 185), (222, 205, 150)]


def draw(rng: np.random.Generator, shore_height: float, has_town: bool) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """A photo and its mask. `shore_height` is a share of the picture's."""
    horizon = round(HEIGHT * rng.uniform(0.38, 0.46))
    above = Image.fromarray(_sky(rng)).convert("RGBA")
    shore = _shore(rng, horizon, shore_height * HEIGHT, has_town)
    above.alpha_composite(shore)
    mask = np.where(np.asarray(shore)[..., 3] > 127, OBSTACLE, SKY).astype(np.uint8)
    mask[horizon:] = WATER
    waves = _waves(rng, horizon)
    photo = np.array(above.convert("RGB"), np.float32)
    photo[horizon:] = _water(photo, waves, horizon)

    places = rng.permutation(np.linspace(0.12, 0.88, 5)) * WIDTH
    for x, depth, draw_object in zip(
        places, (0.1, 0.16, 0.3, 0.42, 0.62), (_boat, _buoy, _boat, _buoy, _buoy), strict=True
    ):
        waterline = round(horizon + depth * (HEIGHT - horizon))
        layer = Image.new("RGBA", (2 * WIDTH, 2 * HEIGHT))
        draw_object(ImageDraw.Draw(layer), 2 * x, 2 * waterline, 2 * (waterline - horizon), rng)
        pixels = np.asarray(layer.reduce(2), np.float32)
        reflection = _mirrored(pixels, waves[waterline - horizon :], waterline)
        photo[waterline:] += 0.45 * reflection[..., 3:] / 255 * (0.7 * reflection[..., :3] - photo[waterline:])
        photo += pixels[..., 3:] / 255 * (pixels[..., :3] - photo)
        mask[pixels[..., 3] > 127] = OBSTACLE
    return (photo + rng.normal(0, 1.5, (HEIGHT, WIDTH, 1))).clip(0, 255).astype(np.uint8), mask


def _noise(rng: np.random.Generator, *scales: tuple[float, float]) -> NDArray[np.float32]:
    """Each scale is a feature's width and height."""
    shapes = [(round(HEIGHT / height) + 2, round(WIDTH / width) + 2) for width, height in scales]
    layers = [Image.fromarray(rng.standard_normal(shape, np.float32)) for shape in shapes]
    return sum(
        0.6**index * np.asarray(one.resize((WIDTH, HEIGHT), Image.Resampling.BICUBIC))
        for index, one in enumerate(layers)
    )


def _sky(rng: np.random.Generator) -> NDArray[np.uint8]:
    blue = np.linspace((105, 155, 215), (320, 300, 260), HEIGHT)[:, None]
    clouds = (0.45 * _noise(rng, (320, 70), (110, 30), (40, 12), (12, 5)) - 0.1).clip(0, 0.9)[..., None]
    return (blue + clouds * (240 - blue)).clip(0, 255).astype(np.uint8)


def _shore(rng: np.random.Generator, horizon: int, height: float, has_town: bool) -> Image.Image:
    profile = np.linspace(1.2, -0.35, WIDTH)[:: rng.choice([1, -1])]
    ridge = height * (profile + 0.12 * _noise(rng, (260, 99), (90, 99), (24, 99), (6, 99))[0])
    rows = np.arange(HEIGHT)[:, None]
    colours = np.array([62, 92, 62]) + 11 * _noise(rng, (30, 14), (9, 6), (3, 3))[..., None]
    colours[horizon - 5 :] += (85, 50, 55)  # rocks
    shore = Image.fromarray(np.dstack([colours, 255 * ((rows > horizon - ridge) & (rows < horizon))]).astype(np.uint8))
    pen = ImageDraw.Draw(shore)
    for x in rng.choice(np.flatnonzero(ridge > 40), 46 if has_town else 0):
        bottom, width, tall = horizon - 5 - rng.integers(ridge[x] // 4), rng.integers(16, 34), rng.integers(12, 26)
        pen.rectangle((x, bottom - tall, x + width, bottom), WALLS[rng.integers(len(WALLS))])
        pen.polygon(
            [(x - 2, bottom - tall), (x + width // 2, bottom - tall - 7), (x + width + 2, bottom - tall)], (160, 80, 55)
        )
        for left in range(x + 3, x + width - 3, 7):
            pen.rectangle((left, bottom - tall + 4, left + 2, bottom - tall + 8), (60, 65, 75))
    return shore


def _waves(rng: np.random.Generator, horizon: int) -> NDArray[np.float32]:
    """The water's slope, in perspective."""
    rows, columns = np.mgrid[: HEIGHT - horizon, :WIDTH]
    distance = 1 / (rows + 14)
    plane = ndimage.gaussian_filter(rng.standard_normal((512, 512)), (1.2, 2.2), mode="wrap")
    slope = ndimage.map_coordinates(
        plane, [42_000 * distance, 60 * (columns - WIDTH / 2) * distance], order=1, mode="grid-wrap"
    )
    return (slope / plane.std() * np.minimum(rows / 90 + 0.25, 1)).astype(np.float32)


def _mirrored(picture: NDArray[np.float32], waves: NDArray[np.float32], waterline: int) -> NDArray[np.float32]:
    rows, columns = np.mgrid[: len(waves), :WIDTH]
    sway = waves * (1 + rows / 14)
    return picture[
        (waterline - 1 - rows + sway).astype(int).clip(0, waterline - 1),
        (columns + sway / 2).astype(int).clip(0, WIDTH - 1),
    ]


def _water(above: NDArray[np.float32], waves: NDArray[np.float32], horizon: int) -> NDArray[np.float32]:
    shine = (np.linspace(0.55, 0.25, len(waves))[:, None] + 0.09 * waves).clip(0, 1)[..., None]
    return shine * _mirrored(above, waves, horizon) + (1 - shine) * np.array([28, 70, 92])


def _boat(pen: ImageDraw.ImageDraw, x: float, y: float, size: float, rng: np.random.Generator) -> None:
    heading = rng.choice([1, -1])

    def shape(colour: tuple[int, ...], *points: tuple[float, float]) -> None:
        pen.polygon([(x + heading * size * along, y - size * up) for along, up in points], colour)

    shape((70, 70, 75), (-0.11, 0.4), (-0.11, 0.8), (-0.095, 0.8), (-0.095, 0.4))
    shape((228, 230, 226), (-0.36, 0.16), (-0.34, 0.43), (0.1, 0.43), (0.22, 0.16))
    shape((45, 62, 80), (-0.29, 0.29), (-0.29, 0.38), (0.08, 0.38), (0.12, 0.29))
    shape(HULLS[rng.integers(len(HULLS))], (-0.64, 0), (-0.68, 0.17), (0.2, 0.18), (0.74, 0.27), (0.54, 0))
    shape((35, 35, 40), (-0.64, 0), (-0.65, 0.03), (0.56, 0.03), (0.54, 0))


def _buoy(pen: ImageDraw.ImageDraw, x: float, y: float, size: float, rng: np.random.Generator) -> None:
    colour, radius = np.array(BUOYS[rng.integers(len(BUOYS))]), 0.075 * size
    for left, shade in ((-1, 1), (0.2, 0.72)):
        fill = tuple((shade * colour).astype(int))
        pen.rectangle((x + left * radius, y - 0.7 * radius, x + radius, y), fill)
        pen.polygon(
            [(x + 0.7 * left * radius, y - 0.7 * radius), (x, y - 2.8 * radius), (x + 0.7 * radius, y - 0.7 * radius)],
            fill,
        )
