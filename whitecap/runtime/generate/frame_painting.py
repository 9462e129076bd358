"""Paints over all that a frame's layout calls water, ground or sky. This is where the safety rule is kept.

The head may have missed an obstacle anywhere in those parts. So they are drawn anew from statistics that hold no shape,
and from what the head is sure is an obstacle, which the water mirrors.
"""

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from whitecap.arrays import Floats, Photo, Region, Size
from whitecap.imaging.blending import pasted
from whitecap.imaging.fields import local_means, mean_over, no_wider, photo_of, planes_of, size_of
from whitecap.imaging.regions import used_rows
from whitecap.imaging.resize import resize_maps, resize_photo, resize_region
from whitecap.imaging.texture import noise_like, wide_medians
from whitecap.runtime.generate.seascape import Seascape

COLOUR_WIDTH = 640  # pixels, at which colours and reflections are painted
WAVE_WIDTH = 1920  # and waves
GRAIN_CELLS = 107  # across the frame. Grain is the detail within one
STRONGEST_WAVE = 2.5  # standard deviations. What is stronger may be an object
ROUGHNESS = (0.02, 0.3)  # by how much of its depth the waves shift a reflection
REFLECTANCE = (0.1, 0.9)
SCATTERED_LIGHT = (5, 40)  # levels that come from within the water, so that no reflection is black


def painted_over(frame: Photo, seascape: Seascape, rng: np.random.Generator) -> Photo:
    """The result shows just what the layout says, so it can be composited as a labelled photo is."""
    size = no_wider(Size.of(frame), COLOUR_WIDTH)
    small = planes_of(_reduced(frame, size))
    surface, sky = (resize_region(region, size) for region in (seascape.surface, seascape.sky))
    sky_colours, colours = (_usual_colours(small, region) for region in (sky, surface))
    fine = _reduced(frame, no_wider(Size.of(frame), WAVE_WIDTH))
    waves, strength = _waves_like(fine, colours, resize_region(seascape.surface, Size.of(fine)), rng)
    # Only their finest part is shown. With the larger blotches, a segmenter did worse.
    coarse_waves = resize_maps(resize_maps(waves, no_wider(size, GRAIN_CELLS)), Size.of(fine))
    grain = (waves - coarse_waves) * strength * np.float32(rng.random())

    if seascape.water.any() and surface.any():
        reflectance = rng.uniform(*REFLECTANCE)
        scene = _mirrored_scene(frame, seascape, np.where(surface, colours, sky_colours))
        obstacles = resize_region(seascape.labelled_obstacles, size)
        reflection = _reflection(scene, surface, obstacles, resize_maps(waves, size), rng)
        colours = colours + reflectance * (_in_tone(reflection, colours, surface) - colours)
        grain *= 1 - reflectance / 2

    water = np.array(Image.fromarray(photo_of(colours)).resize(Size.of(fine), Image.Resampling.BICUBIC))
    rows = used_rows(grain)
    water[rows] = photo_of(planes_of(water[rows]) + grain[rows])
    new_sky = np.asarray(Image.fromarray(photo_of(sky_colours)).resize(Size.of(frame), Image.Resampling.BILINEAR))
    painted = pasted(resize_photo(water, Size.of(frame)), seascape.surface, onto=new_sky)
    return pasted(frame, ~seascape.open, onto=painted)


def _reduced(photo: Photo, size: Size) -> Photo:
    return np.asarray(Image.fromarray(photo).resize(size, Image.Resampling.BOX)) if Size.of(photo) != size else photo


def _usual_colours(planes: Floats, region: Region) -> Floats:
    return resize_maps(wide_medians(planes, region if region.any() else ~region), size_of(planes))


def _waves_like(photo: Photo, colours: Floats, surface: Region, rng: np.random.Generator) -> tuple[Floats, Floats]:
    """Noise of unit variance, and how strong the photo's waves are in each place, in grey levels."""
    size = Size.of(photo)
    grey = np.asarray(Image.fromarray(photo).convert("L"), np.float32)
    usual = np.asarray(Image.fromarray(photo_of(colours)).convert("L"), np.float32)
    detail = grey - resize_maps(usual, size)
    thinned = np.s_[:: 1 + size.width // 512, :: 1 + size.width // 512]
    deviations = wide_medians(np.abs(detail[thinned])[None], surface[thinned] | ~surface[thinned].any())
    (strength,) = resize_maps(1.25 * deviations + 0.3, size)  # a standard deviation, from the mean absolute one
    return noise_like((detail / strength).clip(-STRONGEST_WAVE, STRONGEST_WAVE), surface, rng), strength


def _mirrored_scene(frame: Photo, seascape: Seascape, background: Floats) -> Floats:
    """What the water may mirror. An ignored part takes the colour of the obstacles near it."""
    size = size_of(background)
    obstacles = seascape.labelled_obstacles
    cover = np.asarray(Image.fromarray(obstacles * np.uint8(255)).resize(size, Image.Resampling.BOX)) / np.float32(255)
    if not (cover == 1).any():
        return background
    own = planes_of(_reduced(pasted(frame, obstacles, onto=np.zeros_like(frame)), size))  # times their cover
    nearby = resize_maps(local_means(own, cover == 1, no_wider(size, 40)), size)
    return np.asarray(own + (1 - cover) * np.where(resize_region(seascape.open, size), background, nearby))


def _reflection(scene: Floats, water: Region, obstacles: Region, waves: Floats, rng: np.random.Generator) -> Floats:
    """The scene is mirrored about the water's far edge, and an obstacle that floats about its own waterline."""
    height, width = water.shape
    rows = np.arange(height, dtype=np.float32)[:, None]
    roughness = np.exp(rng.uniform(*np.log(ROUGHNESS)))
    slopes = ndimage.gaussian_filter(waves, (0.6, 2))
    slopes *= roughness / (slopes[used_rows(water)].std() + 1e-6)

    tops = np.where(water.any(axis=0), water.argmax(axis=0), height)
    edge = ndimage.uniform_filter1d(ndimage.median_filter(tops, width // 16 | 1, mode="nearest"), width // 32 + 1)
    depth = (rows - edge).clip(0)
    x = _index(np.arange(width) + 0.15 * depth * np.roll(slopes, width // 3, axis=1), width)
    y = _index(np.abs(edge - 1 - depth * (1 + slopes)), height)  # above the frame, it folds back
    waterline = np.maximum.accumulate(np.where(obstacles, rows, -1), axis=0)
    near_y = _index(waterline - (rows - waterline) * (1 + slopes), height)
    is_near = (waterline > edge + 2) & (near_y > edge) & obstacles[near_y, x]
    mirrored = scene.reshape(3, -1).take(np.where(is_near, near_y, y) * width + x, axis=1)
    blurred = ndimage.gaussian_filter(mirrored, (0, rng.uniform(0.5, 2), rng.uniform(0.3, 1)))  # most along the depth
    return blurred + rng.uniform(*SCATTERED_LIGHT)


def _index(positions: Floats, length: int) -> NDArray[np.intp]:
    return np.asarray(positions.round().astype(np.intp).clip(0, length - 1))


def _in_tone(reflection: Floats, colours: Floats, water: Region) -> Floats:
    """It takes the water's brightness and most of its colour, and is no brighter than what it mirrors."""
    gain = (mean_over(colours, water) + 1) / mean_over(reflection, water)
    return np.asarray(reflection * np.minimum(gain.mean() * (gain / gain.mean()) ** 0.7, 1))
