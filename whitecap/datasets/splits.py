"""Which split each source is in, and which of them a command uses. Augmenting test frames would leak them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from whitecap.datasets.folder_names import SPLIT_OF, TRAIN, TRAINVAL, parse_name, place_of, split_of
from whitecap.datasets.layouts import without_ending
from whitecap.datasets.listing import PICTURE_TYPES, with_parents
from whitecap.datasets.sources import Source
from whitecap.datasets.split_lists import Entry, read_entries
from whitecap.errors import WhitecapError

ALL = "all"
SPLIT_WORD = re.compile(rf"(?<![a-z])({'|'.join(SPLIT_OF)})(?![a-z])")


def with_listed_splits(sources: list[Source], lists: Sequence[Path], root: Path) -> list[Source]:
    """A list can hold a frame out of a train folder, but never bring one in from a held-out folder."""
    entries = [entry for path in lists for entry in read_entries(path)]
    if not entries:
        return sources if any(source.split for source in sources) else _with_splits_in_file_names(sources)
    index = FrameIndex(sources, root)
    listed: defaultdict[int, set[str]] = defaultdict(set)
    understood = set()
    for entry in entries:
        for row in index.rows_of(entry):
            listed[row].add(entry.split)
            understood.add(entry.file)
    has_train_list = any(TRAIN in splits for splits in listed.values())

    def split(row: int, source: Source) -> str | None:
        if held_out := (listed[row] | {source.split or TRAIN}) - {TRAIN, TRAINVAL}:
            return min(held_out)
        if has_train_list:
            return TRAIN if TRAIN in listed[row] else None
        return source.split

    sources = [replace(source, split=split(row, source)) for row, source in enumerate(sources)]
    if not any(source.split == TRAIN for source in sources):
        _refuse_unmatched([entry for entry in entries if entry.file not in understood])
    return sources


def choose_split(sources: list[Source], wanted: str | None, root: Path) -> tuple[list[Source], list[str]]:
    """The sources of the `wanted` split, and sentences that say what was used and what was left out."""
    if wanted is not None and wanted.lower() == ALL:
        return sources, []
    present = {source.split for source in sources}
    pointed_at = split_of(folder.name for folder in with_parents(root)[:-1])
    default = pointed_at if pointed_at and present == {pointed_at} else TRAIN
    split = default if wanted is None else parse_name(wanted).split
    if split is None:
        raise WhitecapError(f"There is no split '{wanted}'. Choose train, val, test or all.")
    if present == {None} and (wanted is None or split == (pointed_at or TRAIN)):
        return sources, [
            f"Used the {pointed_at} split, which was named." if pointed_at else "The dataset has no splits."
        ]
    if split not in present and not (split == TRAIN and None in present):
        raise _no_such_split(sources, split, root)
    chosen = split if split in present else None
    others = Counter(source.split or "no split" for source in sources if source.split != chosen)
    notes = [f"Used the {chosen} split." if chosen else "Used the masks that are in no held-out split."]
    if others:
        counts = ", ".join(f"{count} in {name}" for name, count in sorted(others.items()))
        notes.append(f"Left out {others.total()} masks that are not in the {split} split: {counts}.")
    return [source for source in sources if source.split == chosen], notes


class FrameIndex:
    """Finds the sources that a list's entry names: a frame by its stem or path, or a whole recording."""

    def __init__(self, sources: Sequence[Source], root: Path) -> None:
        self._sources, self._root = sources, root
        self._places: list[tuple[str, ...]] = []
        self._by_stem: defaultdict[str, set[int]] = defaultdict(set)
        self._by_folder: defaultdict[str, set[int]] = defaultdict(set)
        self._folders: set[str] = set()
        for row, source in enumerate(sources):
            *folders, name = source.name.split("/")
            self._folders.update("/".join(folders[:depth]) + "/" for depth in range(1, len(folders) + 1))
            self._places.append(_place(folder for folder in folders if not folder.endswith(".json")))
            stems = {_stem(name), without_ending(_stem(name), "mask")}
            if isinstance(source.photo, Path):
                stems |= {_stem(source.photo.name), without_ending(_stem(source.photo.name), "photo")}
            for stem in stems:
                self._by_stem[stem].add(row)
            for folder in self._places[-1]:
                self._by_folder[folder].add(row)

    def rows_of(self, entry: Entry) -> list[int]:
        for text in entry.names:
            if rows := self._within_reach(self._named(text, entry.split), entry.file):
                return rows
        return []

    def _named(self, text: str, split: str) -> list[int]:
        parts = [part for part in re.split(r"[\\/]", text) if part not in ("", ".", "..")]
        if not parts:
            return []
        place = _place(parts[:-1])
        same_stem = self._by_stem.get(_stem(parts[-1]), set())
        rows = [row for row in same_stem if _one_ends_the_other(self._places[row], place)]
        if not rows and split != TRAIN and len(same_stem) == 1:  # the list was written for other folder names
            rows = list(same_stem)
        if not same_stem and (recording := _place(parts)):
            rows = list(self._by_folder.get(recording[-1], ()))
        # Each split's folder may number its frames from 0.
        meant = split_of(parts[:-1]) or split
        return [row for row in rows if self._sources[row].split == meant] or rows

    def _within_reach(self, rows: list[int], file: Path) -> list[int]:
        """A list in a recording's folder speaks of that recording alone."""
        prefix = file.parent.relative_to(self._root).as_posix() + "/" if file.is_relative_to(self._root) else ""
        if prefix not in self._folders:
            return rows
        return [row for row in rows if self._sources[row].name.startswith(prefix)]


def _stem(name: str) -> str:
    lower = name.casefold()
    return lower.rpartition(".")[0] if lower.endswith((*PICTURE_TYPES, ".txt", ".json", ".xml")) else lower


def _place(folders: Iterable[str]) -> tuple[str, ...]:
    return tuple(folder.casefold() for folder in place_of(folders))


def _one_ends_the_other(first: tuple[str, ...], second: tuple[str, ...]) -> bool:
    return all(a == b for a, b in zip(reversed(first), reversed(second), strict=False))


def _with_splits_in_file_names(sources: list[Source]) -> list[Source]:
    """As in ADE_val_0001.png. One file that is called test.png makes no split."""
    words = [SPLIT_WORD.search(source.name.rpartition("/")[2].lower()) for source in sources]
    splits = [SPLIT_OF[word[1]] if word else None for word in words]
    if TRAIN not in splits or set(splits) <= {TRAIN, None}:
        return sources
    return [replace(source, split=split) for source, split in zip(sources, splits, strict=True)]


def _refuse_unmatched(entries: list[Entry]) -> None:
    for entry in entries:
        name = parse_name(entry.file.stem)
        if name.is_plain and name.split in (TRAIN, "val"):  # a test split often comes without masks
            raise WhitecapError(
                f"{entry.file} looks like a split's list, but names none of the masks: it begins with "
                f"'{entry.names[0]}'. List one frame's name or path on each line, or pass --split all."
            )


def _no_such_split(sources: list[Source], split: str, root: Path) -> WhitecapError:
    other = next((source for source in sources if source.split), None)
    if other is None:
        return WhitecapError(f"{root} has no {split} split. Leave out --split to use all of its masks.")
    folder = other.name.partition("/")[0]
    is_whole = parse_name(folder).split and not parse_name(folder).kind
    way = f"point at it: {root / folder}" if is_whole else f"pass --split {other.split}"
    return WhitecapError(
        f"{root} has splits, but no labels in {split}. Only train is augmented by default. To use another, {way}"
    )
