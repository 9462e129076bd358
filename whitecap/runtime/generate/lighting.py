"""Brings a generated scene and its source photo together, at the photo's size.

The scene's parts get the photo's grain. The photo's obstacles get the scene's light and haze. All is worked out on the
scene's own grid, as a gain and an offset for each layer.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from whitecap.arrays import Floats, Photo, Region, Size
from whitecap.imaging.blur import box_blurred
from whitecap.imaging.fields import coarser, local_means, mean_over, no_wider, planes_of, smoothed
from whitecap.imaging.layers import Layer, paint_layers
from whitecap.imaging.regions import eroded, grown, used_rows
from whitecap.imaging.resampling import BILINEAR, BOX
from whitecap.imaging.resize import resize_maps, resize_photo, resized_planes
from whitecap.runtime.generate.distance import clarity, distances, feet_of, mirrored, rows_of

BLACK_LEVEL = 16  # keeps the ratio of two dark tones within reason
LEAST_GAIN = 0.1
MOST_GAIN = 1.2  # more would burn out white hulls, and show the photo's noise
TINT = 0.6  # how much of the light's change of colour an obstacle takes. The sun is whiter than the sky
SKY_LIGHT = 0.7  # the sky's share in lighting an obstacle; the water gives the rest
OWN_COLOUR = 40  # levels from the water's, at which a small obstacle follows only half of the water's change
FIELD_WIDTH = 96  # cells, of the grid for light and haze
BANDS = (3, 9, 27)  # sizes of detail that a generator may lack, in pixels of the scene
SKY_BANDS = (3,)  # the photo's clouds are not wanted in another weather
STRONGEST_GRAIN = 2  # times a layer's usual detail. What is stronger is an outline in the photo, and is toned down
MOST_SEEN_HAZE = 0.6
NIGHT_NOISE = 2.5  # levels, in the dark
FOG_BLUR = 1 / 2000  # of the picture's width, in the densest haze


class Regions(NamedTuple):
    """Each pixel of the photo is in just one."""

    surface: Region
    sky: Region
    drawn: Region  # objects and shore that the generator drew
    real: Region  # what comes from the photo


class Tones(NamedTuple):
    """Mean colours: (3, 1, 1) for a whole layer, or (3, h, w) on a coarse grid."""

    generated: Floats
    photo: Floats

    @property
    def gain(self) -> Floats:
        return (self.generated + BLACK_LEVEL) / (self.photo + BLACK_LEVEL)


class Band(NamedTuple):
    """The photo's detail of one size."""

    detail: Floats  # (h, w), in grey levels
    missing: float  # how much of it the generated picture needs, to have as much detail of that size


class Look(NamedTuple):
    """What varies from sample to sample, beside the generated picture."""

    haze: float  # the share of the light that the weather takes away at the horizon
    photo_water: float  # the photo's share in the water


def relight(
    photo: Photo, generated: Photo, regions: Regions, horizon: Floats, look: Look, rng: np.random.Generator
) -> Photo:
    scene = Scene(photo, generated, regions, horizon, look)
    layers = [scene.generated_layer(name) for name in scene.tones]
    if regions.real.any():
        layers.append(scene.real_layer())
    radius = FOG_BLUR * max(look.haze, scene.seen_haze) * photo.shape[1]
    if radius > 0.25:  # pixels
        photo = box_blurred(photo, radius)
    darkening = max(1 - float(scene.light.mean()), 0)
    return paint_layers(photo, layers, NIGHT_NOISE * darkening, rng)


def tempered(gain: Floats) -> Floats:
    """For an obstacle: all of the change in brightness, and some of the change in colour. Channels come first."""
    brightness = gain.mean(axis=0)
    return np.asarray(brightness.clip(LEAST_GAIN, MOST_GAIN) * (gain / brightness) ** TINT)


class Scene:
    """The photo and the generated picture on one grid, which is no finer than either."""

    def __init__(self, photo: Photo, generated: Photo, regions: Regions, horizon: Floats, look: Look) -> None:
        self._regions = regions._asdict()
        self._haze = look.haze
        self._horizon = horizon / len(photo)
        self._size = size = min(Size.of(generated), Size.of(photo))
        self._field_size = no_wider(size, FIELD_WIDTH)
        self._both = np.concatenate([planes_of(resize_photo(generated, size)), resized_planes(photo, size, BILINEAR)])
        self._generated, self._photo = np.split(self._both, 2)  # views, which are changed in place
        # Each layer's share of each cell.
        self._covers = {name: resize_maps(region, size, BOX) for name, region in self._regions.items() if region.any()}
        self._pure = {name: _purest(cover) for name, cover in self._covers.items() if name != "real"}
        self.tones = {
            name: Tones(mean_over(self._generated, pure), mean_over(self._photo, pure))
            for name, pure in self._pure.items()
        }
        surface = self.tones.get("surface") or next(iter(self.tones.values()))
        sky = self.tones.get("sky", surface)
        self.light = tempered(sky.gain**SKY_LIGHT * surface.gain ** (1 - SKY_LIGHT))
        self.seen_haze = _seen_haze(surface, sky) if sky is not surface else 0.0
        self._airlight = sky.generated
        self._reflection = np.zeros(size[::-1], np.float32)  # its weight in each cell
        if "surface" in self._covers:
            self._mix_in_photo_water(look.photo_water)
        if "surface" in self._covers and "real" in self._covers:
            self._add_reflections()

    def generated_layer(self, name: str) -> Layer:
        """The generated picture, plus whatever detail of the photo is too fine for it."""
        (rows,) = grown((used_rows(self._covers[name]),), 4)  # with those that enlarging reads
        generated, photo, pure = self._generated[:, rows], self._photo[:, rows], self._pure[name][rows]
        gain = float(self.tones[name].gain.mean().clip(LEAST_GAIN, MOST_GAIN))
        fine, *coarse = _bands(generated, gain * photo, pure, SKY_BANDS if name == "sky" else BANDS)
        # Where the photo's shading is not carried over, its outlines would look embossed.
        shading = np.maximum(coarse[0].missing if coarse else 0, self._reflection[rows])
        kept = np.maximum(_without_outlines(fine.detail, pure), shading)
        added = kept * fine.missing * fine.detail + sum(band.missing * band.detail for band in coarse)
        grain = gain * kept
        offset = generated + (1 - self._reflection[rows]) * added - grain * photo
        offset = np.where(pure, offset, smoothed(offset, pure, 4))  # cells on an edge hold other layers' colours

        clear = resize_maps(clarity(self._haze, self._distances(name)), self._size)[rows]
        gains = np.zeros((1, *self._size[::-1]), np.float32)
        offsets = np.zeros_like(self._generated)
        gains[:, rows] = clear * grain
        offsets[:, rows] = clear * (offset - self._airlight) + self._airlight
        return Layer(self._regions[name], gains, offsets)

    def real_layer(self) -> Layer:
        """A large obstacle is lit by the whole scene. A small one follows the water around it, to show no rim."""
        size = self._field_size
        around = self._local_tones(np.logical_or.reduce(list(self._pure.values())), size)
        brightness = Tones(around.generated.mean(axis=0), around.photo.mean(axis=0)).gain
        small_gain = brightness.clip(LEAST_GAIN, MOST_GAIN) * self.light / self.light.mean()
        own_colour = local_means(self._photo, self._covers["real"] >= self._covers["real"].max() / 2, size)
        unlikeness = (np.abs(own_colour - around.photo).max(axis=0) / OWN_COLOUR).clip(0, 1)
        small_offset = (1 - unlikeness / 2) * (around.generated - small_gain * around.photo)

        cover = ndimage.uniform_filter(resize_maps(self._covers["real"], size), FIELD_WIDTH // 8 + 1)
        largeness = ndimage.uniform_filter(ndimage.maximum_filter((4 * cover - 1).clip(0, 1), 5), 3)

        def by_size(large: Floats, small: Floats) -> Floats:
            return np.asarray(largeness * large + (1 - largeness) * small)

        distance = by_size(self._distances("real"), distances(rows_of(size), self._horizon))
        clear = clarity(self._haze, distance)
        more = np.minimum(clarity(self.seen_haze, distance) / clear, 1)  # through the generator's own haze, if denser
        offset = more * (1 - largeness) * small_offset + (1 - more) * by_size(self._airlight, around.generated)
        hazy = clear * (offset - self._airlight) + self._airlight
        return Layer(self._regions["real"], clear * more * by_size(self._light_beside_sky(), small_gain), hazy)

    def _mix_in_photo_water(self, share: float) -> None:
        """If only obstacles had real colours and smooth areas, a segmenter would take real water for an obstacle."""
        weight = share * (1 - self.seen_haze) * self._covers["surface"]
        self._generated += weight * (self.light * self._photo - self._generated)

    def _add_reflections(self) -> None:
        """Below a real obstacle, the water is the photo's own under the new light. That holds its true reflection."""
        size = no_wider(self._size, 3 * FIELD_WIDTH)
        is_real = resize_maps(self._covers["real"], size) > 0.5
        weight = resize_maps(mirrored(is_real), self._size)
        clear = self._pure["surface"] & (weight < 0.5)
        coarse = coarser(self._field_size, 4)
        local_gain = self._local_tones(clear if clear.any() else self._pure["surface"], coarse).gain
        # A narrow reflection must match the water beside it. Beside a shore's there is only more reflection.
        breadth = (3 * resize_maps(weight, coarse) - 1).clip(0, 1)
        gain = breadth * np.minimum(local_gain, self.light) + (1 - breadth) * local_gain
        relit = resize_maps(gain, self._size) * (self._photo + BLACK_LEVEL) - BLACK_LEVEL
        seen = resize_maps(clarity(self.seen_haze, self._distances("surface")), self._size)
        self._reflection = weight * self._covers["surface"] * seen
        self._generated += self._reflection * (relit - self._generated)

    def _light_beside_sky(self) -> Floats:
        """An outline takes in bits of sky, which must not stay brighter than the new sky beside them."""
        if "sky" not in self._covers:
            return self.light
        size = self._field_size
        nearness = ndimage.uniform_filter(ndimage.maximum_filter(resize_maps(self._covers["sky"], size), 5), 3)
        dimmed = np.minimum(self._local_tones(self._pure["sky"], size).gain, self.light)
        return np.asarray(self.light + nearness * (dimmed - self.light))

    def _local_tones(self, known: Region, size: Size) -> Tones:
        return Tones(*np.split(local_means(self._both, known, size), 2))

    def _distances(self, name: str) -> Floats:
        size = self._field_size
        if name == "sky":
            return np.ones(size[::-1], np.float32)
        if name == "surface":
            return distances(rows_of(size), self._horizon)
        return distances(feet_of(resize_maps(self._covers[name], size) > 0), self._horizon)


def _without_outlines(detail: Floats, pure: Region) -> Floats:
    """How much of the photo's detail to keep. Without their shading, its outlines would look embossed."""
    (strength,) = np.sqrt(smoothed(detail[None] ** 2, pure, 2 * BANDS[0]))
    most = STRONGEST_GRAIN * np.median(strength[pure][::7]) + 1
    return np.asarray(most / np.maximum(strength, most))


def _bands(generated: Floats, photo: Floats, pure: Region, sizes: Sequence[int]) -> list[Band]:
    """The finest first."""
    greys = np.stack([generated.mean(axis=0), photo.mean(axis=0)])
    levels = [greys, *(smoothed(greys, pure, size) for size in sizes)]
    bands = []
    for finer, smoother in pairwise(levels):
        details = finer - smoother
        own_energy, wanted_energy = mean_over(details**2, pure).ravel()
        bands.append(Band(details[1], float(np.sqrt(np.clip(1 - own_energy / (wanted_energy + 1e-6), 0, 1)))))
    return bands


def _purest(cover: Floats) -> Region:
    """The cells that no other layer's colour has reached, or else the best that there are."""
    fullest = cover >= 0.999 * cover.max()
    inner = eroded(fullest, 1)
    return inner if inner.any() else fullest


def _seen_haze(surface: Tones, sky: Tones) -> float:
    """Haze lifts the water's darkest channel towards the sky's brightness. This is how much more than in the photo."""
    generated = 1 - float(surface.generated.min() / (sky.generated.max() + BLACK_LEVEL))
    photo = 1 - float(surface.photo.min() / (sky.photo.max() + BLACK_LEVEL))
    return float(np.clip(1 - generated / max(photo, 0.3), 0, MOST_SEEN_HAZE))
