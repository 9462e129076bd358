"""Samples that were taken out of the training set: vetoed by the user, or withdrawn because their source changed.

The record says where a sample's files belong, and is changed first. So moves that were cut short can be finished.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path, PurePosixPath

from whitecap.datasets.records import ASIDE_FOLDERS, VETOED, WITHDRAWN, Record
from whitecap.files import is_inside, make_folder, sync_folder

KINDS = ("image", "mask", "condition")  # in the order of leaving, so that no image in the set lacks its mask


def reasons_of(record: Record) -> set[str]:
    return set(record["aside"]["reasons"]) if "aside" in record else set()


def as_made(record: Record) -> Record:
    if "aside" not in record:
        return record
    return {key: record["aside"]["was"].get(key, value) for key, value in record.items() if key != "aside"}


def with_reasons(record: Record, reasons: set[str]) -> Record:
    """Without any, the sample is as it was made. With one, it names no picture, so that no loader takes it."""
    record = as_made(record)
    if not reasons:
        return record
    changes = {"status": VETOED if VETOED in reasons else WITHDRAWN} | {kind: None for kind in KINDS if kind in record}
    return record | changes | {"aside": {"reasons": sorted(reasons), "was": {key: record[key] for key in changes}}}


def with_reason(record: Record, reason: str, applies: bool) -> Record:
    return with_reasons(record, reasons_of(record) | {reason} if applies else reasons_of(record) - {reason})


def files_of(record: Record) -> dict[str, str]:
    """Where each of its pictures belongs now."""
    paths = _paths_in_set(record)
    if "aside" not in record:
        return paths
    return {kind: _aside(record["status"], record["name"], kind, path) for kind, path in paths.items()}


def move_files(folder: Path, records: Iterable[Record]) -> None:
    """Puts each picture where it belongs. One that the user has taken away stays away, and none is overwritten."""
    aside = {f"{name}/{path.name}" for name in ASIDE_FOLDERS for path in (folder / name).glob("*")}
    moves: list[tuple[str, str]] = []
    in_set: set[str] = set()
    for record in records:
        if "aside" in record:
            moves += _moves_of(record, aside)
        else:
            in_set.update(_paths_in_set(record).values())
            moves += reversed(list(_moves_of(record, aside))) if aside else ()
    changed = set()
    for origin, target in moves:
        if origin in in_set or not (is_inside(origin) and is_inside(target) and os.path.lexists(folder / origin)):
            continue
        if target in in_set and os.path.lexists(folder / target):
            continue
        make_folder((folder / target).parent)
        shutil.move(folder / origin, _free_path(folder / target))
        changed |= {(folder / origin).parent, (folder / target).parent}
    for one in changed:
        sync_folder(one)


def _moves_of(record: Record, aside: set[str]) -> Iterator[tuple[str, str]]:
    """From each place where a picture may lie. One that was set aside may have been copied back into the set."""
    wanted = files_of(record)
    for kind, path in _paths_in_set(record).items():
        places = aside.intersection(_aside(name, record["name"], kind, path) for name in ASIDE_FOLDERS)
        for origin in (*sorted(places), path):
            if origin != wanted[kind]:
                yield origin, wanted[kind]


def _paths_in_set(record: Record) -> dict[str, str]:
    made = as_made(record)
    return {kind: made[kind] for kind in KINDS if made.get(kind)}


def _aside(reason: str, name: str, kind: str, path: str) -> str:
    """Not in a folder of its kind, where a loader that searches for `images` would find it."""
    return f"{reason}/{name}.{kind}{PurePosixPath(path).suffix}"


def _free_path(path: Path) -> Path:
    numbered = (path if number == 1 else path.with_stem(f"{path.stem}.{number}") for number in count(1))
    return next(one for one in numbered if not os.path.lexists(one))
