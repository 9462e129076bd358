"""How long work tells its caller where it is. Only the command line draws it."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Progress = Callable[[str, float, float], None]  # stage, amount done, total
Item = TypeVar("Item")

# For what a user should know of, but that stops nothing. The command line prints it.
log = logging.getLogger("whitecap")
log.addHandler(logging.NullHandler())


def silent(stage: str, done: float, total: float) -> None:
    """The default for Python callers."""


def when_slow(progress: Progress) -> Progress:
    """For work that is mostly over at once. It is reported only after a second."""
    start = time.monotonic()

    def report(stage: str, done: float, total: float) -> None:
        if time.monotonic() - start > 1:
            progress(stage, done, total)

    return report


def track(items: Sequence[Item], stage: str, progress: Progress) -> Iterator[Item]:
    for done, item in enumerate(items):
        progress(stage, done, len(items))
        yield item
    if items:
        progress(stage, len(items), len(items))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.{2 if seconds < 1 else 1}f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
