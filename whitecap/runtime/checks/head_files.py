"""A fitted head as a file, and the bundle's cache of them."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from whitecap.bundle.manifest import HEADS_FOLDER, Bundle
from whitecap.files import read_arrays
from whitecap.progress import Progress
from whitecap.runtime.checks.head import Head
from whitecap.runtime.checks.judges import HEADS, FittedHead


def cache_path(bundle: Bundle, name: str) -> Path:
    return bundle.folder / HEADS_FOLDER / f"{name}.npz"


def read_head(path: Path, classes: Sequence[str]) -> FittedHead | None:
    """None if the file is missing or damaged."""
    if not (stored := read_arrays(path)):
        return None
    heads = {kind: Head([array for key, array in stored.items() if key.startswith(kind)]) for kind in HEADS}
    thresholds = {kind: float(value) for kind, value in stored.items() if not kind.startswith(HEADS)}
    return FittedHead(tuple(classes), heads, thresholds)


def head_bytes(fitted: FittedHead) -> bytes:
    arrays: dict[str, Any] = {f"{kind}{i}": one for kind in HEADS for i, one in enumerate(fitted.heads[kind].weights)}
    arrays |= fitted.thresholds
    np.savez(file := io.BytesIO(), **arrays)
    return file.getvalue()


@contextmanager
def fitting_alone(path: Path, progress: Progress) -> Iterator[None]:
    """Of several runs that need one head, the first fits it and the others wait."""
    lock = FileLock(path.with_name(f".{path.stem}.lock"), timeout=0.2)
    while not lock.is_locked:
        try:
            lock.acquire()
        except Timeout:
            progress("Waiting for another run to fit the check", 0, 1)
        except (OSError, NotImplementedError):  # a read-only bundle, or a file system without locks
            break
    try:
        yield
    finally:
        lock.release()
