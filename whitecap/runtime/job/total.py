"""`--total`: which sources get another sample, and when there are enough."""

import math
from collections.abc import Callable, Iterator, Sequence

from whitecap.datasets.sources import Source
from whitecap.datasets.stats import SourceStats
from whitecap.runtime.job.history import Batch, History, Slot
from whitecap.runtime.job.windows import Windows

# So a source that was rejected is the first to be tried again, and one that always is gets only twice the tries.
WORTH = {"kept": 1, "rejected": 0.5, "skipped": 0.5}
MOST_IN_VAIN = 30  # samples in a row that are not kept. If every source was among them, the run gives up
Batcher = Callable[[list[tuple[SourceStats, int]]], Iterator[Batch]]  # from sources, each with its variant


class Rounds:
    """Each round gives one more sample to the sources that have had the least."""

    def __init__(self, sources: Sequence[Source], windows: Windows, history: History) -> None:
        self._sources = sources
        self._windows = windows
        self._history = history
        self.has_given_up = False

    def batches(self, batched: Batcher) -> Iterator[Batch]:
        in_vain: list[str] = []  # the source of each sample since the last that was kept
        while not self._windows.is_out_of_time:
            worth = {one.name: self._worth(one.name) for one in self._sources if self._may_give_more(one.name)}
            if not worth or (len(in_vain) >= MOST_IN_VAIN and worth.keys() <= set(in_vain)):
                self.has_given_up = True
                return
            bound = math.floor(min(worth.values())) + 1
            begun: list[Slot] = []
            for window in self._windows:
                due = [one for one in window if worth.get(one.source.name, bound) < bound]
                due.sort(key=lambda one: worth[one.source.name])
                for batch in batched([(one, self._history.unused_variant(one.source.name)) for one in due]):
                    begun += batch
                    yield batch
            yield from _waiting_for(begun, self._history)
            for slot in begun:
                in_vain.append(slot.source.name)
                if _is_kept(slot, self._history):
                    in_vain.clear()

    def _worth(self, source: str) -> float:
        outcomes = self._history.outcomes.get(source, {}).values()
        return sum(WORTH.get(outcome.status, 0) for outcome in outcomes)

    def _may_give_more(self, source: str) -> bool:
        statuses = {outcome.status for outcome in self._history.outcomes.get(source, {}).values()}
        return "failed" not in statuses and ("skipped" not in statuses or "kept" in statuses)


def until_kept(wanted: int, batches: Iterator[Batch], history: History) -> Iterator[Batch]:
    """It begins as many samples as are lacking and waits for them all, so it makes none too many."""
    begun: list[Slot] = []
    rest: Batch = []
    while wanted > 0:
        batch = rest if rest else next(batches, None)
        if batch is None:
            return
        room = wanted - len(begun)
        rest = batch[room:]
        begun += batch[:room]
        yield batch[:room]
        if len(begun) == wanted:
            yield from _waiting_for(begun, history)
            wanted -= sum(_is_kept(slot, history) for slot in begun)
            begun = []


def _waiting_for(slots: Sequence[Slot], history: History) -> Iterator[Batch]:
    for slot in slots:
        while history.of(slot) is None:
            yield []


def _is_kept(slot: Slot, history: History) -> bool:
    outcome = history.of(slot)
    return outcome is not None and outcome.status == "kept"
