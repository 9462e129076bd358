"""A dataset's classes, and the role that tells each method what to do with them."""

import csv
import hashlib
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import chain, count
from pathlib import Path

import numpy as np
from PIL import Image

from whitecap.arrays import Mask, Region
from whitecap.errors import WhitecapError, did_you_mean

KNOWN = Path(__file__).with_name("known")
ROLES = ("scene", "object", "ground", "vegetation", "keep", "ignore")
DRAWN_ROLES = ("scene", "object", "ground", "vegetation")
USUAL_IGNORE_ID = 255
NO_INDEX = 255  # in a map of indices into some names, where a pixel has none of them
Colour = tuple[int, int, int]
IGNORE_COLOURS = ((0, 0, 0), (224, 224, 192))  # the second is VOC's
# Each surface has its own id, so that the outputs of several recipes can be trained on together.
USUAL_SURFACES = ("snow", "sand", "volcanic ash", "mud", "leaves", "ice", "gravel", "moss")


@dataclass(frozen=True)
class LabelClass:
    id: int
    name: str
    colour: Colour | None = None
    role: str = ""  # empty until the user, or the list of common names, says; a class that no pixel has needs none
    noun: str = ""  # for the prompt; empty means the noun of the chosen ADE20K class
    ade20k: tuple[str, ...] = ()

    @property
    def phrase(self) -> str:
        return readable(self.name)

    @property
    def key(self) -> str:
        """What matches it with a class of another dataset: `Obstacles` is `obstacle`."""
        return re.sub(r"(?<!s)s$", "", self.phrase)

    @property
    def is_background(self) -> bool:
        return self.key in ("background", "bg")

    @property
    def is_scenery(self) -> bool:
        """What objects stand on, or in front of."""
        return self.role in ("scene", "ground", "vegetation") or self.is_background

    def completed(self) -> "LabelClass":
        """Blank fields filled in from the list of common names."""
        names = _common_names()
        common = names.get(self.phrase) or names.get(self.key)
        if common is None:
            return self
        noun = self.noun or ("" if self.ade20k else common.noun)
        return replace(self, role=self.role or common.role, noun=noun, ade20k=self.ade20k or common.ade20k)


@dataclass(frozen=True)
class ClassTable:
    classes: tuple[LabelClass, ...]

    def __post_init__(self) -> None:
        names: dict[int, str] = {}
        for one in self.classes:
            if not 0 <= one.id <= 255:
                raise WhitecapError(f"The class '{one.name}' has the id {one.id}. Ids run from 0 to 255.")
            if one.id in names:
                raise WhitecapError(f"The classes '{names[one.id]}' and '{one.name}' both have the id {one.id}.")
            if one.role and one.role not in ROLES:
                raise WhitecapError(
                    f"The class '{one.name}' has the role '{one.role}'. Roles are {', '.join(ROLES)}."
                    + did_you_mean(one.role, ROLES)
                )
            names[one.id] = one.name

    def __iter__(self) -> Iterator[LabelClass]:
        return iter(self.classes)

    def __getitem__(self, class_id: int) -> LabelClass:
        return next(one for one in self if one.id == class_id)

    def with_role(self, *roles: str) -> list[LabelClass]:
        return [one for one in self if one.role in roles]

    def waters(self, ade20k_waters: Collection[str]) -> list[LabelClass]:
        return [one for one in self if not set(one.ade20k).isdisjoint(ade20k_waters)]

    def where(self, mask: Mask, *roles: str) -> Region:
        return self.where_any(mask, self.with_role(*roles))

    @staticmethod
    def where_any(mask: Mask, classes: Sequence[LabelClass]) -> Region:
        region = np.zeros(mask.shape, bool)
        for one in classes:  # comparing bytes is so much faster than a look-up that it wins for dozens of classes
            region |= mask == one.id
        return region

    def shares(self, mask: Mask) -> dict[int, float]:
        """The share of pixels of each class that is present."""
        counts = Image.fromarray(mask).histogram()
        return {one.id: counts[one.id] / mask.size for one in self if counts[one.id]}

    def named(self, name: str) -> LabelClass | None:
        return next((one for one in self if one.phrase == readable(name)), None)

    def require(self, name: str) -> LabelClass:
        one = self.named(name)
        if one is None:
            raise WhitecapError(f"There is no class '{name}'." + did_you_mean(name, [other.name for other in self]))
        return one

    @property
    def ignore_id(self) -> int:
        ids = [one.id for one in self.with_role("ignore")]
        return USUAL_IGNORE_ID if USUAL_IGNORE_ID in ids or not ids else ids[0]

    def beyond(self, other: "ClassTable") -> list[LabelClass]:
        """Its classes whose ids `other` does not list."""
        listed = {one.id for one in other}
        return [one for one in self if one.id not in listed]

    def ready(self) -> "ClassTable":
        """With the roles of common names, and with an id for ignored pixels that no other class has."""
        table = ClassTable(tuple(one.completed() for one in self))
        if table.with_role("ignore"):
            return table
        is_free = all(one.id != USUAL_IGNORE_ID for one in table)
        return table.plus("ignore", "ignore", USUAL_IGNORE_ID if is_free else table._free_ids("ignore")[0])

    def with_surface(self, name: str, class_id: int | None = None) -> "ClassTable":
        """With the class that repainting makes, unless it is there. Its id follows from its name by default."""
        if own := self.named(name):
            if class_id not in (None, own.id):
                raise WhitecapError(f"The recipe gives '{name}' the id {class_id}, and the dataset gives it {own.id}.")
            return self
        if class_id is None:
            free, phrase = self._free_ids(name), readable(name)
            spare = max(len(free) - len(USUAL_SURFACES), 1)
            hashed = len(USUAL_SURFACES) + int.from_bytes(_digest(phrase), "big") % spare
            class_id = free[(USUAL_SURFACES.index(phrase) if phrase in USUAL_SURFACES else hashed) % len(free)]
        return self.plus(name, "ground", class_id)

    def plus(self, name: str, role: str, class_id: int) -> "ClassTable":
        """With one more class. Where classes have colours, it gets a free one."""
        one = LabelClass(class_id, name, None, role).completed()
        taken = {other.colour for other in self if other.colour}
        return ClassTable((*self.classes, replace(one, colour=free_colour(one, taken) if taken else None)))

    def _free_ids(self, name: str) -> list[int]:
        """Those after the last class first."""
        used = {one.id for one in self}
        after = max(used - {USUAL_IGNORE_ID}, default=-1) + 1
        free = [class_id for class_id in (*range(after, USUAL_IGNORE_ID), *range(after)) if class_id not in used]
        if not free:
            raise WhitecapError(f"All 256 class ids are taken, and '{name}' needs one.")
        return free


def indexed(mask: Mask, name_of_id: Mapping[int, str], names: Sequence[str]) -> Mask:
    """Class ids as positions in `names`."""
    index_of = [NO_INDEX] * 256
    for class_id, name in name_of_id.items():
        if name in names:
            index_of[class_id] = names.index(name)
    return np.array(Image.fromarray(mask).point(index_of))


def free_colour(one: LabelClass, taken: Collection[Colour | None]) -> Colour:
    """It follows from the class's name, so that different surfaces get different colours."""
    usual: tuple[Colour, ...] = IGNORE_COLOURS if one.role == "ignore" else ()
    if one.phrase == "snow":
        usual = ((255, 255, 255),)
    hashed = (_digest(f"{one.phrase} {attempt}") for attempt in count())
    return next(colour for colour in chain(usual, ((r, g, b) for r, g, b in hashed)) if colour not in taken)


def _digest(text: str) -> bytes:
    return hashlib.sha256(text.encode()).digest()[:3]


@lru_cache(maxsize=4096)
def readable(name: str) -> str:
    """`Low_Grass` as `low grass`."""
    return " ".join(re.split(r"[\s_/-]+", name.casefold())).strip()


@cache
def _common_names() -> dict[str, LabelClass]:
    rows = csv.DictReader((KNOWN / "names.csv").read_text("utf-8").splitlines())
    return {
        name: LabelClass(0, name, None, row["role"], row["noun"], tuple(filter(None, row["ade20k"].split("|"))))
        for row in rows
        for name in row["names"].split("|")
    }
