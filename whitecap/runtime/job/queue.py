"""The samples that a run still has to make, in order."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from whitecap.arrays import Size
from whitecap.datasets.masks import UnknownLabelError
from whitecap.datasets.records import Record
from whitecap.datasets.sources import Source
from whitecap.datasets.stats import WINDOW, SourceStats, most_useful_first, survey
from whitecap.errors import WhitecapError
from whitecap.runtime.job.maker import SampleMaker


class WorkQueue:
    def __init__(self, sources: Sequence[Source], maker: SampleMaker) -> None:
        if len({source.name for source in sources}) < len(sources):
            raise WhitecapError("Each source needs a name of its own.")
        self._sources, self._maker, self._count = sources, maker, maker.settings.count
        self._windows: dict[int, list[SourceStats]] = {}
        self._survey_seconds = 0.0  # for the last window
        self._finished: set[tuple[str, int]] = set()
        self._digests: dict[str, str] = {}  # of the sources of finished samples
        self.total = self.left = len(sources) * self._count

    def mark_done(self, finished: Iterable[Record]) -> None:
        for record in finished:
            self._finished.add((record["source"], record["variant"]))
            self._digests[record["source"]] = record["source_digest"]
        names = {source.name for source in self._sources} if self._finished else set()
        self.left = self.total - sum(name in names and variant < self._count for name, variant in self._finished)

    def is_finished(self, source: str, variant: int) -> bool:
        return (source, variant) in self._finished

    def check_first_window(self) -> None:
        """What is wrong with the settings or the class table stops the run. One bad file does not."""
        window = self._window(0)
        for one in window:
            if isinstance(one.fault, UnknownLabelError):
                raise one.fault
            self._maker.method.validate(one.class_ids)
        if window and window[0].fault and all(one.fault for one in window):
            raise window[0].fault

    def batches(
        self, size: int, has_time_for: Callable[[float], bool] = lambda seconds: True
    ) -> Iterator[tuple[list[SourceStats], int]]:
        """With their variant. Every source gets one variant before any gets two.

        A batch that is partly finished comes whole, since its other rows could change a sample's rounding.
        """
        for variant in range(self._count):
            for start in range(0, len(self._sources), WINDOW):
                if start not in self._windows and not has_time_for(self._survey_seconds):
                    return
                for batch in self._grouped(self._window(start), size):
                    if not all(self.is_finished(one.source.name, variant) for one in batch):
                        yield batch, variant

    def _grouped(self, window: list[SourceStats], size: int) -> Iterator[list[SourceStats]]:
        filling: dict[Size, list[SourceStats]] = {}
        for one in window:
            working_size = self._maker.method.size_for(one.size)
            filling.setdefault(working_size, []).append(one)
            if len(filling[working_size]) == size:
                yield filling.pop(working_size)
        yield from filling.values()

    def _window(self, start: int) -> list[SourceStats]:
        if start not in self._windows:
            began = time.monotonic()
            surveys = survey(self._maker.dataset, self._sources[start : start + WINDOW])
            self._survey_seconds = time.monotonic() - began
            for one in surveys:
                if not one.fault and self._digests.get(one.source.name, one.digest) != one.digest:
                    raise WhitecapError(
                        f"{one.source.name} or its photo has changed since this folder's samples were made "
                        "from it. Restore it, or choose another output folder."
                    )
            self._windows[start] = most_useful_first(surveys)
        return self._windows[start]
