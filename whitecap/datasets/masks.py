"""A mask file's pixels as class ids, under the dataset's encoding."""

from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from whitecap.arrays import Mask
from whitecap.datasets.classes import ClassTable, Colour, LabelClass
from whitecap.datasets.mask_files import GREY, MaskFile, distinct, pack, unpack
from whitecap.errors import WhitecapError

Kind = Literal["ids", "indices", "colours"]
DESCRIPTIONS: dict[Kind, str] = {
    "ids": "grey levels that are class ids",
    "indices": "palette indices that are class ids",
    "colours": "class colours",
}
BLEND_TOLERANCE = 12  # levels by which a mixture may miss, as resampling rings
FEW_PIXELS = 3  # a colour this rare is a stray mixture, not a class
MOST_STRAY_VALUES = 8  # that fill no block; more are a JPEG's noise
MOST_STRAY_COLOURS = 64
MOST_NEW_CLASSES = 150


class UnknownLabelError(WhitecapError):
    """The class table does not fit the masks, which is no fault of one file."""

    def __init__(self, message: str, unlisted: tuple[LabelClass, ...] = ()) -> None:
        super().__init__(message)
        self.unlisted = unlisted  # an id of -1 stands for any free one


@dataclass(frozen=True)
class Encoding:
    """What the pixels of a dataset's masks stand for."""

    kind: Kind
    palette: dict[int, int] = field(default_factory=dict)  # the colour of each index that was seen

    def __str__(self) -> str:
        return DESCRIPTIONS[self.kind]

    def can_hold(self, file: MaskFile) -> bool:
        """Whether the file is of this form, whatever the classes are."""
        if self.kind == "indices":
            return not file.is_coloured and not self._is_renumbered(file)
        if file.repeats_a_colour:
            return False
        return file.is_grey if self.kind == "ids" else file.values.dtype in (np.uint8, np.uint32)

    def decode(self, file: MaskFile, table: ClassTable, ignore_id: int) -> Mask:
        """Transparent pixels and blended edges become `ignore_id`."""
        if not self.can_hold(file):
            raise UnknownLabelError(
                f"{file.name} is encoded unlike the dataset's other masks, which hold {self}, or has another "
                "palette. Save all masks in one way, or give each class its colour in the class table."
            )
        if self.kind == "colours":
            return _by_colour(file, table, ignore_id)
        if self.kind == "indices" and file.palette is not None:  # a palette's transparency is only for show
            _require_listed(file, file.used, table)
            return file.values
        if file.palette is None:
            _require_listed(file, file.used, table)
            ids = file.values.astype(np.uint8, copy=False)
        else:
            levels = (file.palette & 255).astype(np.uint8)
            _require_listed(file, levels[file.used], table)
            ids = levels[file.values]
        return ids if file.transparent is None else np.where(file.transparent, np.uint8(ignore_id), ids)

    def _is_renumbered(self, file: MaskFile) -> bool:
        """An optimiser sorts each file's palette and drops its unused colours, so its indices are no ids."""
        changed = [(i, colour) for i, colour in file.used_palette.items() if self.palette.get(i) != colour]
        has_moved = any(colour in self.palette.values() for _, colour in changed) and not file.repeats_a_colour
        return has_moved or (file.has_no_spare_colour and any(index in self.palette for index, _ in changed))


def unknown_label(name: str, what: str, unlisted: list[LabelClass]) -> UnknownLabelError:
    return UnknownLabelError(
        f"{name} holds {what}, which the class table does not list. "
        "`whitecap inspect DATASET -o FILE` writes a table with every value found; pass it as --classes.",
        tuple(unlisted),
    )


def _require_listed(file: MaskFile, values: NDArray[Any], table: ClassTable) -> None:
    unknown = sorted(set(values.tolist()) - {one.id for one in table})
    if not unknown:
        return
    stray = len(values) - len(_solid_values(file.values))
    if len(unknown) > MOST_NEW_CLASSES or (len(unknown) > MOST_STRAY_VALUES and stray > MOST_STRAY_VALUES):
        raise _noisy(file)
    if odd := [value for value in unknown if value not in range(256)]:
        raise UnknownLabelError(f"{file.name} holds the value {odd[0]}, and class ids run from 0 to 255.")
    raise unknown_label(file.name, f"the value {unknown[0]}", [LabelClass(int(value), "") for value in unknown])


def _by_colour(file: MaskFile, table: ClassTable, ignore_id: int) -> Mask:
    if file.palette is not None:
        colours = file.palette[file.values]
    else:
        colours = file.values if file.is_coloured else file.values * np.uint32(GREY)
    known = {pack(one.colour): one for one in table if one.colour}
    if file.transparent is not None:
        colours = np.where(file.transparent, np.uint32(1 << 24), colours)  # no colour

    # Masks are long runs of one colour, so each run is looked up once.
    flat = colours.ravel()
    starts = np.flatnonzero(np.append(True, flat[1:] != flat[:-1]))
    used, slots = np.unique(flat[starts], return_inverse=True)
    _refuse_shared_colours(file, set(used.tolist()), table)
    strange = [colour for colour in used.tolist() if colour not in known and colour < 1 << 24]
    if strange:
        _require_blends(file, colours, strange, [*map(unpack, known)])
    ids = np.array([known[colour].id if colour in known else ignore_id for colour in used.tolist()], np.uint8)
    return np.repeat(ids[slots], np.diff(starts, append=flat.size)).reshape(colours.shape)


def _refuse_shared_colours(file: MaskFile, used: set[int], table: ClassTable) -> None:
    owners: dict[Colour, LabelClass] = {}
    for one in table:
        if one.colour and pack(one.colour) in used and owners.setdefault(one.colour, one) is not one:
            raise UnknownLabelError(
                f"{file.name} holds the colour #{pack(one.colour):06x}, which is both '{owners[one.colour].name}' "
                f"and '{one.name}'. Use masks of ids, or give each class its own colour."
            )


def _require_blends(file: MaskFile, colours: NDArray[Any], strange: list[int], known: list[Colour]) -> None:
    """Raises unless every `strange` colour is a blended edge between `known` ones."""
    found = [unpack(value) for value in np.intersect1d(_solid_values(colours), strange)]
    values, counts = np.unique(colours[np.isin(colours, strange)], return_counts=True)
    for index in np.argsort(-counts)[: min((counts > FEW_PIXELS).sum(), 256)]:
        if not _is_mixture(unpack(values[index]), [*known, *found]):
            found.append(unpack(values[index]))
    if not found and counts.sum() < colours.size / 2:
        return
    was_jpeg = bool(found) and len(strange) > MOST_STRAY_COLOURS and _has_flat_noise(colours)
    if was_jpeg or not found or len(found) > MOST_NEW_CLASSES:
        raise _noisy(file)
    unlisted = [LabelClass(-1, "", colour) for colour in found]
    raise unknown_label(file.name, f"the colour #{pack(found[0]):06x}", unlisted)


def _solid_values(values: NDArray[Any]) -> NDArray[Any]:
    """Those that fill some 3x3 block."""
    inner = values[:, 1:-1]
    across = (inner == values[:, :-2]) & (inner == values[:, 2:])
    solid = across[1:-1] & across[:-2] & across[2:] & (inner[1:-1] == inner[:-2]) & (inner[1:-1] == inner[2:])
    return distinct(inner[1:-1][solid])


def _has_flat_noise(colours: NDArray[Any]) -> bool:
    """A JPEG leaves slight changes away from any edge. A blended edge does not."""
    from scipy import ndimage

    channels = np.stack([colours >> shift & 255 for shift in (16, 8, 0)]).astype(np.uint8)
    spans = ndimage.morphological_gradient(channels, (1, 7, 7)).max(axis=0)
    is_slight = (spans > 0) & (spans <= BLEND_TOLERANCE)
    return bool(ndimage.binary_erosion(is_slight, np.ones((5, 5), bool)).any())


def _is_mixture(colour: Colour, of: list[Colour]) -> bool:
    from scipy.optimize import nnls  # slow to import, and only blended masks need it

    if not of:
        return False
    weight = 255  # of the row that makes the shares add up to one
    _, miss = nnls(np.array([(*one, weight) for one in of], float).T, np.array((*colour, weight), float))
    return bool(miss <= BLEND_TOLERANCE)


def _noisy(file: MaskFile) -> WhitecapError:
    return WhitecapError(
        f"{file.name} holds too many different values to be a mask. If it was once a JPEG, or was resized smoothly, "
        "export it again as PNG, or threshold it if it has two classes. If it is a photo, name the labels with --masks."
    )
