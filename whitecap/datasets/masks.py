"""A mask file's pixels as class ids, however they are encoded."""

from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from whitecap.arrays import Mask
from whitecap.datasets.classes import ClassTable, Colour
from whitecap.errors import WhitecapError

BLEND_TOLERANCE = 12  # levels by which a mixture may miss, as resampling rings
FEW_PIXELS = 3  # a colour this rare is a stray mixture, not a class


class UnknownLabelError(WhitecapError):
    """The class table does not fit the masks, which is no fault of one file."""


def label_values(image: Image.Image, table: ClassTable) -> tuple[NDArray[Any], bool]:
    """One number for each pixel, and whether those are colours (0xRRGGBB) rather than ids."""
    if image.mode not in ("P", "PA", "RGB", "RGBA", "CMYK"):
        return np.asarray(image.getchannel(0) if image.mode == "LA" else image), False
    rgb = image.convert("RGB")
    used = [colour for _, colour in rgb.getcolors(256) or []]
    packed = np.asarray(rgb.convert("RGBX")).view(">u4")[..., 0] >> 8
    if used and set(used) <= {one.colour for one in table}:
        return packed, True
    if used and all(len(set(colour)) == 1 for colour in used):  # type: ignore[arg-type]
        return packed & 255, False
    if image.mode == "P" and not set(used) & {one.colour for one in table} - {(0, 0, 0)}:
        return np.asarray(image), False
    return packed, True


def to_ids(values: NDArray[Any], are_colours: bool, table: ClassTable, name: str) -> Mask:
    if are_colours:
        return _colours_to_ids(values, table, name)
    in_range = values.min() >= 0 and values.max() <= 255 and values.dtype.kind in "biu"
    found = np.flatnonzero(np.bincount(values.astype(np.uint8).ravel())) if in_range else np.unique(values)
    if unknown := sorted(set(found.tolist()) - {one.id for one in table}):
        raise _unknown(name, f"the value {unknown[0]}")
    return values.astype(np.uint8)


def class_colours(packed: NDArray[Any], known: list[Colour]) -> list[Colour]:
    """The colours in `packed`, beyond `known`, that are classes and not blended edges."""
    strange = ~np.isin(packed, [_pack(colour) for colour in known])
    across = strange[:, 1:-1] & (packed[:, 1:-1] == packed[:, :-2]) & (packed[:, 1:-1] == packed[:, 2:])
    inner = packed[:, 1:-1]
    solid = across[1:-1] & across[:-2] & across[2:] & (inner[1:-1] == inner[:-2]) & (inner[1:-1] == inner[2:])
    found = [_unpack(value) for value in np.unique(inner[1:-1][solid])]  # each fills some 3x3 block
    values, counts = np.unique(packed[strange], return_counts=True)
    for index in np.argsort(-counts)[: min((counts > FEW_PIXELS).sum(), 256)]:
        if not _is_mixture(_unpack(values[index]), [*known, *found]):
            found.append(_unpack(values[index]))
    return found


def _colours_to_ids(packed: NDArray[Any], table: ClassTable, name: str) -> Mask:
    coloured = sorted(((_pack(one.colour), one) for one in table if one.colour), key=lambda pair: pair[0])
    if not coloured:
        raise _unknown(name, f"colours, such as #{int(packed.max()):06x}")
    keys = np.array([key for key, _ in coloured], np.uint32)
    slots = np.searchsorted(keys, packed).clip(max=len(keys) - 1)
    exact = keys[slots] == packed
    for (key, one), (next_key, other) in pairwise(coloured):
        if key == next_key and (packed == key).any():
            raise UnknownLabelError(
                f"{name} holds the colour #{key:06x}, which is both '{one.name}' and '{other.name}'. "
                "Use masks of ids, or give each class its own colour."
            )
    if not exact.all() and (strangers := class_colours(packed, [_unpack(key) for key in keys])):
        raise _unknown(name, f"the colour #{bytes(strangers[0]).hex()}")
    ids = np.array([one.id for _, one in coloured], np.uint8)
    return np.where(exact, ids[slots], np.uint8(table.ignore_id))


def _is_mixture(colour: Colour, of: list[Colour]) -> bool:
    from scipy.optimize import nnls  # slow to import, and only blended masks need it

    if not of:
        return False
    weight = 255  # of the row that makes the shares add up to one
    _, miss = nnls(np.array([(*one, weight) for one in of], float).T, np.array((*colour, weight), float))
    return bool(miss <= BLEND_TOLERANCE)


def _pack(colour: Colour) -> int:
    return int.from_bytes(bytes(colour), "big")


def _unpack(value: Any) -> Colour:
    return int(value) >> 16, int(value) >> 8 & 255, int(value) & 255


def _unknown(name: str, what: str) -> UnknownLabelError:
    return UnknownLabelError(
        f"{name} holds {what}, which the class table does not list. "
        "`whitecap inspect DATASET -o FILE` writes a table with every value found; pass it as --classes."
    )
