"""Lets Python's work run while the device is busy."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def one_ahead(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, with the next result made on another thread while the caller uses this one."""
    with ThreadPoolExecutor(1) as thread:
        pending: Future[Result] | None = None
        for item in items:
            ready, pending = pending, thread.submit(work, item)
            if ready:
                yield ready.result()
        if pending:
            yield pending.result()
