"""Decides, once for a dataset, whether its masks hold ids, palette indices or colours."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from whitecap.arrays import Mask
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.mask_files import GREY, WHITE, MaskFile, pack
from whitecap.datasets.masks import DESCRIPTIONS, Encoding, Kind, UnknownLabelError
from whitecap.errors import WhitecapError

DARK = 64  # a palette of greys below this level was not chosen to be looked at, so those levels are ids


@dataclass
class Evidence:
    """What a sample of a dataset's masks shows."""

    held: dict[Kind, int] = field(default_factory=lambda: dict.fromkeys(DESCRIPTIONS, 0))  # files of that form
    fitting: dict[Kind, int] = field(default_factory=lambda: dict.fromkeys(DESCRIPTIONS, 0))  # with listed values
    differing: dict[frozenset[Kind], str] = field(default_factory=dict)  # a file that two readings differ on
    stated: set[str] = field(default_factory=set)
    palette: dict[int, int] = field(default_factory=dict)

    def add(self, file: MaskFile, table: ClassTable) -> None:
        readings: dict[Kind, Mask] = {}
        for kind in DESCRIPTIONS:
            encoding = Encoding(kind, self.palette)
            if encoding.can_hold(file) and not (kind == "indices" and _has_other_classes_colours(file, table)):
                self.held[kind] += 1
                if (ids := _reading(encoding, file, table)) is not None:
                    self.fitting[kind] += 1
                    readings[kind] = ids
        for first in readings:
            for second in readings:
                if first < second and not np.array_equal(readings[first], readings[second]):
                    self.differing.setdefault(frozenset([first, second]), file.name)
        self.stated.add(file.description)
        self.palette = file.used_palette | self.palette

    @property
    def palette_is_dark_grey(self) -> bool:
        colours = set(self.palette.values()) - {0, WHITE}
        return bool(colours) and all(colour % GREY == 0 and colour < DARK * GREY for colour in colours)


def decide_encoding(files: Iterable[MaskFile], table: ClassTable) -> Encoding:
    """The reading that the class table explains best. A tie between two that differ is refused."""
    evidence = Evidence()
    for file in files:
        evidence.add(file, table)
    support = {kind: (evidence.held[kind], evidence.fitting[kind]) for kind in DESCRIPTIONS}
    if max(evidence.fitting.values()) > 0:
        support = {kind: support[kind][::-1] for kind in support}
    best, *others = (kind for kind in _by_preference(evidence, table) if support[kind] == max(support.values()))
    for kind in (best, *others):
        if evidence.stated == {DESCRIPTIONS[kind]}:
            return Encoding(kind, evidence.palette)
    for other in others:
        if (name := evidence.differing.get(frozenset([best, other]))) and not _is_settled(best, other, evidence, table):
            raise UnknownLabelError(
                f"The masks could hold {DESCRIPTIONS[best]} or {DESCRIPTIONS[other]}, and {name} has other labels "
                "under each reading. Save them as grey masks of ids, with no colours in the class table, "
                "or as colour masks whose colours are no shades of grey."
            )
    return Encoding(best, evidence.palette)


def _by_preference(evidence: Evidence, table: ClassTable) -> list[Kind]:
    listed = {pack(one.colour) for one in table if one.colour}
    if listed.intersection(evidence.palette.values()) - {0}:  # any palette may begin with black
        return ["colours", "indices", "ids"]
    if evidence.palette and not evidence.palette_is_dark_grey:
        return ["indices", "ids", "colours"]
    return ["ids", "indices", "colours"]


def _is_settled(best: Kind, other: Kind, evidence: Evidence, table: ClassTable) -> bool:
    """Whether a palette shows `best` to be meant, though the table fits `other` too."""
    if not evidence.palette:
        return False
    if best == "colours":
        return True
    if best == "ids":
        return other == "indices"
    # By its levels, a black and white palette would give one class, and ignore for all the rest.
    white_is_ignore = 255 in {one.id for one in table.with_role("ignore")}
    return other == "ids" and white_is_ignore and set(evidence.palette.values()) <= {0, WHITE}


def _has_other_classes_colours(file: MaskFile, table: ClassTable) -> bool:
    id_of = {pack(one.colour): one.id for one in table if one.colour and any(one.colour)}
    return any(id_of.get(colour, index) != index for index, colour in file.used_palette.items())


def _reading(encoding: Encoding, file: MaskFile, table: ClassTable) -> Mask | None:
    """None unless the table lists all that the file holds."""
    if encoding.kind == "colours":
        listed = {pack(one.colour) for one in table if one.colour}
        is_plain_grey = file.is_grey and file.palette is None
        if not listed or (is_plain_grey and not listed.issuperset(GREY * level for level in file.used.tolist())):
            return None
    try:
        return encoding.decode(file, table, table.ignore_id)
    except WhitecapError:
        return None
