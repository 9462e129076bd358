"""A dataset's classes, and the role that tells each method what to do with them."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import numpy as np

from whitecap.arrays import Mask, Region
from whitecap.errors import WhitecapError, did_you_mean

KNOWN = Path(__file__).with_name("known")
ROLES = ("scene", "object", "ground", "vegetation", "keep", "ignore")
USUAL_IGNORE_ID = 255
Colour = tuple[int, int, int]


@dataclass(frozen=True)
class LabelClass:
    id: int
    name: str
    colour: Colour | None = None
    role: str = ""  # empty until the user, or the list of common names, says
    noun: str = ""  # for the prompt; empty means the noun of the chosen ADE20K class
    ade20k: tuple[str, ...] = ()

    @property
    def phrase(self) -> str:
        return readable(self.name)

    @property
    def key(self) -> str:
        """What matches it with a class of another dataset: `Obstacles` is `obstacle`."""
        return re.sub(r"(?<!s)s$", "", self.phrase)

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

    def where(self, mask: Mask, *roles: str) -> Region:
        has_role = np.zeros(256, bool)
        has_role[[one.id for one in self.with_role(*roles)]] = True
        return has_role[mask]

    def shares(self, mask: Mask) -> dict[int, float]:
        """The share of pixels of each class that is present."""
        counts = np.bincount(mask.ravel(), minlength=256)
        return {one.id: float(counts[one.id] / mask.size) for one in self if counts[one.id]}

    def named(self, name: str) -> LabelClass | None:
        return next((one for one in self if one.phrase == readable(name)), None)

    @property
    def ignore_id(self) -> int:
        ids = [one.id for one in self.with_role("ignore")]
        return USUAL_IGNORE_ID if USUAL_IGNORE_ID in ids or not ids else ids[0]

    def ready(self) -> "ClassTable":
        """With a role for every class and an id for ignored pixels, as a run needs."""
        table = ClassTable(tuple(one.completed() for one in self))
        if unknown := [f"'{one.name}'" if one.name else f"id {one.id}" for one in table if not one.role]:
            raise WhitecapError(
                f"These classes have no role: {', '.join(unknown)}. Give each a name and a role "
                f"({', '.join(ROLES)}) in the class table. `whitecap inspect DATASET -o FILE` writes one."
            )
        return table if table.with_role("ignore") else table.plus("ignore", "ignore")

    def plus(self, name: str, role: str) -> "ClassTable":
        """With one more class, under a free id and, where classes have colours, a free colour."""
        used = {one.id for one in self}
        after = max(used - {USUAL_IGNORE_ID}, default=-1) + 1
        wanted = [USUAL_IGNORE_ID] * (role == "ignore") + [*range(after, 255), *range(after)]
        class_id = next((free for free in wanted if free not in used), None)
        if class_id is None:
            raise WhitecapError(f"All 256 class ids are taken, and '{name}' needs one.")
        taken = {one.colour for one in self} - {None}
        greys = range(256) if role == "ignore" else range(255, -1, -1)
        colour = next(((v, v, v) for v in greys if (v, v, v) not in taken), None) if taken else None
        return ClassTable((*self.classes, LabelClass(class_id, name, colour, role).completed()))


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
