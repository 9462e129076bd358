"""The image that ControlNet follows, and the nouns that agree with it."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from whitecap.arrays import Mask, Photo, Region
from whitecap.bundle.palette import Palette, colour_for
from whitecap.datasets.classes import ClassTable, LabelClass
from whitecap.recipes.schema import Condition
from whitecap.runtime.generate.composite import EIGHT_NEIGHBOURS, grown

MOSTLY_WATER = 0.9  # of a region's border
WIDEST_VESSEL = 0.5  # of the image's width, for one that stands against the sky


@dataclass(frozen=True)
class DrawnClass:
    label_class: LabelClass
    ade20k_class: str | None  # the ADE20K class that it is drawn as


def paint_condition(
    scene: Mask, table: ClassTable, settings: Condition, palette: Palette | None, rng: np.random.Generator
) -> tuple[Photo, list[DrawnClass]]:
    """A class gets one stand-in for its regions afloat and one for the rest, which bounds the prompt."""
    image, things = np.zeros((*scene.shape, 3), np.uint8), []
    water = np.isin(scene, [one.id for one in table if set(one.ade20k) & set(settings.waters)])
    for one in (table[class_id] for class_id in table.shares(scene)):
        region, groups = scene == one.id, ade20k_groups(one, settings)
        regions = [region]
        if len(groups) == 2:
            afloat = afloat_parts(region, water)
            regions = [afloat, region & ~afloat]
        for options, part in zip(groups, regions, strict=True):
            if part.any():
                things.append(DrawnClass(one, options[rng.integers(len(options))]))
                image[part] = colour_for(one, things[-1].ade20k_class, palette)
    return image, things


def ade20k_groups(one: LabelClass, settings: Condition) -> list[list[str | None]]:
    """Its stand-ins that float, then those that do not. An empty group is left out."""
    afloat: list[str | None] = [name for name in one.ade20k if name in settings.afloat]
    ashore: list[str | None] = [name for name in one.ade20k if name not in settings.afloat]
    return [group for group in (afloat, ashore) if group] or [[None]]


def afloat_parts(region: Region, water: Region) -> Region:
    afloat, width = np.zeros_like(region), region.shape[1]
    parts, _ = ndimage.label(region, EIGHT_NEIGHBOURS)
    for number, box in enumerate(ndimage.find_objects(parts), 1):
        around, columns = grown(box, 1), box[1]
        own = parts[around] == number
        border = water[around][ndimage.binary_dilation(own) & ~own]
        stands_free = columns.start > 0 and columns.stop < min(width, columns.start + WIDEST_VESSEL * width)
        if border.any() and (stands_free or border.mean() >= MOSTLY_WATER):
            afloat[around] |= own
    return afloat
