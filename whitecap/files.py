"""Hashing, and writing that a power cut cannot leave half done."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, BinaryIO
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


def read_arrays(path: Path) -> dict[str, NDArray[Any]] | None:
    """An .npz file's. None if it is missing or damaged."""
    try:
        with np.load(path) as stored:
            return dict(stored)
    except (OSError, EOFError, ValueError, BadZipFile):
        return None


def json_lines(path: Path) -> Iterator[Any]:
    """Of a file that may be missing, without the lines that a kill tore."""
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            try:
                yield json.loads(line)
            except ValueError:
                continue


def append_json_lines(path: Path, values: Sequence[object]) -> None:
    if values:
        with path.open("a") as file:  # the break comes first, to close a line that a kill tore
            file.writelines("\n" + json.dumps(value) for value in values)


def partial_path(path: Path) -> Path:
    """Where `path` is written until it is whole. No other program gives a file this name."""
    return path.with_name(f".{path.name}.whitecap-partial")


def is_inside(name: str) -> bool:
    """Whether a stored path stays within the folder that it is joined to."""
    return not PurePath(name).anchor and ".." not in PurePath(name).parts


def write_whole(path: Path, data: bytes | memoryview) -> None:
    with whole_file(path) as file:
        file.write(data)


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Afterwards `path` holds all that was written, on the disk. Before that it is as it was."""
    partial = partial_path(path)
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync_folder(path.parent)


def make_folder(folder: Path) -> None:
    """With its parents, and so that their names survive a power cut too."""
    if not folder.is_dir():
        make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync_folder(folder.parent)


def sync_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder, and journals names itself
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
