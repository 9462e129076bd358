"""The image that ControlNet follows, and the classes that it shows."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from whitecap.arrays import Mask, Photo, Region
from whitecap.bundle.palette import Palette, colour_for
from whitecap.datasets.classes import ClassTable, LabelClass
from whitecap.imaging.regions import connected_parts, grown
from whitecap.recipes.schema import Condition

MOSTLY_WATER = 0.9  # of a region's border
WIDEST_VESSEL = 0.5  # of the image's width, for one that stands against the sky


@dataclass(frozen=True)
class DrawnClass:
    label_class: LabelClass
    ade20k_class: str | None  # what it is drawn as


def paint_condition(
    scene: Mask, table: ClassTable, settings: Condition, palette: Palette | None, rng: np.random.Generator
) -> tuple[Photo, list[DrawnClass]]:
    """A class is drawn as one ADE20K class where it floats and as one elsewhere, which bounds the prompt."""
    water = table.where_any(scene, table.waters(settings.waters))
    drawn: list[DrawnClass] = []
    colour_numbers = np.zeros(scene.shape, np.uint16)
    for one in (table[class_id] for class_id in table.shares(scene)):
        region = scene == one.id
        groups = ade20k_groups(one, settings)
        regions = [region]
        if len(groups) == 2:
            afloat = afloat_parts(region, water)
            regions = [afloat, region & ~afloat]
        for options, part in zip(groups, regions, strict=True):
            if part.any():
                colour_numbers[part] = len(drawn)
                drawn.append(DrawnClass(one, options[rng.integers(len(options))]))
    colours = np.array([colour_for(one.label_class, one.ade20k_class, palette) for one in drawn], np.uint8)
    return colours.take(colour_numbers, axis=0), drawn


def ade20k_groups(one: LabelClass, settings: Condition) -> list[list[str | None]]:
    """Its ADE20K classes that float, then those that do not. An empty group is left out."""
    afloat: list[str | None] = [name for name in one.ade20k if name in settings.afloat]
    ashore: list[str | None] = [name for name in one.ade20k if name not in settings.afloat]
    return [group for group in (afloat, ashore) if group] or [[None]]


def afloat_parts(region: Region, water: Region) -> Region:
    """Those that lie mostly in water, or that touch it and stand free of the picture's sides."""
    afloat = np.zeros_like(region)
    width = region.shape[1]
    for part in connected_parts(region):
        own = np.zeros_like(region)
        own[part.box] = part.own
        around = grown(part.box, 1)
        border = water[around][ndimage.binary_dilation(own[around]) & ~own[around]]
        columns = part.box[1]
        stands_free = columns.start > 0 and columns.stop < min(width, columns.start + WIDEST_VESSEL * width)
        if border.any() and (stands_free or border.mean() >= MOSTLY_WATER):
            afloat[part.box] |= part.own
    return afloat
