"""Puts cut-outs of the bank on a photo's open water. From then on they are treated like the photo's own objects."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image
from scipy import ndimage

from whitecap.arrays import Floats, Photo, Region
from whitecap.imaging.regions import Part, grown, part_around
from whitecap.recipes.schema import CompositeSettings
from whitecap.runtime.generate.bank import Bank, CutOut, light_of
from whitecap.runtime.generate.lighting import BLACK_LEVEL, tempered
from whitecap.runtime.generate.seascape import Seascape

TRIES = 12  # for each cut-out that is wanted
SCALES = (0.25, 1.2)  # any more would blur it
LEAST_AREA = 30  # pixels
MOST_WIDTH = 1 / 6  # of the photo
REFLECTION = 0.5  # its opacity at the waterline
PATCH_CONTRAST = 1.2  # times that of the water around it
RIPPLE = 0.04  # of an object's width, by which the waves shift a row of its reflection


class Placed(NamedTuple):
    part: Part
    cut_out: CutOut


def place(
    photo: Photo, seascape: Seascape, bank: Bank, settings: CompositeSettings, rng: np.random.Generator
) -> tuple[Photo, list[Placed]]:
    """A copy of the photo, with the cut-outs in it. None covers or touches anything but water and sky."""
    photo = photo.copy()
    free = seascape.open.copy()
    placed = []
    for cut_outs, mean in ((bank.objects, settings.placed_objects), (bank.water_patches, settings.water_patches)):
        for _ in range(rng.poisson(mean) if cut_outs else 0):
            if found := _find_place(cut_outs, seascape, free, rng):
                cut_out, box = found
                placed.append(Placed(_paste(photo, cut_out, box, seascape.water, rng), cut_out))
                free[_with_reflection(box)] = False
    return photo, placed


def _find_place(
    cut_outs: Sequence[CutOut], seascape: Seascape, free: Region, rng: np.random.Generator
) -> tuple[CutOut, tuple[slice, slice]] | None:
    """On a flat sea, an object's size is in proportion to its distance below the horizon."""
    rows, columns = free.shape
    for _ in range(TRIES):
        cut_out = cut_outs[int(rng.integers(len(cut_outs)))]
        scale = np.exp(rng.uniform(*np.log(SCALES)))
        width, height = (round(side * scale) for side in cut_out.picture.size)
        if width * height < 2 * LEAST_AREA or min(width, height) < 3 or width > MOST_WIDTH * columns:
            continue
        left = int(rng.integers(columns - width))
        bottom = round(seascape.horizon[left + width // 2] + scale * cut_out.depth)
        if not height <= bottom < rows:
            continue
        box = slice(bottom - height, bottom), slice(left, left + width)
        dry = 0 if cut_out.class_id is None else 2 * height // 3  # rows that may stand against the sky
        is_afloat = seascape.water[bottom - height + dry : bottom + height, box[1]].all()
        if is_afloat and free[_with_reflection(box)].all():
            return cut_out, box
    return None


def _with_reflection(box: tuple[slice, slice]) -> tuple[slice, ...]:
    rows, columns = box
    return grown((slice(rows.start, 2 * rows.stop - rows.start), columns), 4)


def _paste(photo: Photo, cut_out: CutOut, box: tuple[slice, slice], water: Region, rng: np.random.Generator) -> Part:
    rows, columns = box
    picture = cut_out.picture.resize((columns.stop - columns.start, rows.stop - rows.start), Image.Resampling.LANCZOS)
    rgba = np.asarray(picture, np.float32)[:, :: rng.choice([1, -1])]
    opacity = rgba[..., 3] / 255
    own = opacity >= opacity.max() / 2
    if cut_out.class_id is None:
        around = grown(box, max(picture.size) // 2)
        colours = _like(rgba[..., :3], own, photo[around][water[around]].astype(np.float32))
    else:
        colours = rgba[..., :3] * tempered((light_of(photo) + BLACK_LEVEL) / (cut_out.light + BLACK_LEVEL))
        _reflect(photo, colours, own, box, rng)
    soft = np.minimum(opacity, 2 * ndimage.uniform_filter(opacity, 3, mode="constant") - 0.3).clip(0, 1)
    _blend(photo[box], colours, soft)
    return part_around(own, box)


def _like(patch: Floats, own: Region, nearby: Floats) -> Floats:
    """Water with the colour and about the contrast of the `nearby` pixels, so that only its seam tells it apart."""
    waves = patch - patch[own].mean(axis=0)
    most = PATCH_CONTRAST * nearby.std(axis=0).mean() + 1
    return np.asarray(nearby.mean(axis=0) + waves * most / max(waves[own].std(), most))


def _reflect(photo: Photo, colours: Floats, own: Region, box: tuple[slice, slice], rng: np.random.Generator) -> None:
    """Mirrors each column about its own waterline, and darkens the water along that line."""
    height, width = own.shape
    target = photo[box[0].start : box[0].stop + height, box[1]]
    ripples = ndimage.gaussian_filter1d(rng.standard_normal((2, len(target))), max(height / 40, 0.5))
    shift, strength = ripples / ripples.std()
    x = (np.arange(width) + RIPPLE * width * shift[:, None]).round().astype(int).clip(0, width - 1)
    waterline = height - own[::-1].argmax(axis=0)
    below = np.arange(len(target))[:, None] - waterline
    y = (waterline[x] - 1 - below).clip(0, height - 1)
    is_below = (below >= 0) & own.any(axis=0)
    fading = (1 - below / height).clip(0, 1) * (1 + 0.35 * strength[:, None]).clip(0, 1.6)
    _blend(target, 0.8 * colours[y, x], ndimage.uniform_filter(REFLECTION * fading * (is_below & own[y, x]), 2))
    _blend(target, np.zeros(3), 0.35 * is_below * np.exp(-below.clip(0) / max(height / 20, 1)))


def _blend(target: Photo, colours: Floats, opacity: Floats) -> None:
    target[:] = (target + opacity[..., None] * (colours - target)).round().clip(0, 255)
