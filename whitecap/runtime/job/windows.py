"""Reads the sources' masks a window at a time, so that a large dataset starts as soon as a small one."""

import time
from collections.abc import Iterator, Sequence
from contextlib import closing

from whitecap.datasets.masks import UnknownLabelError
from whitecap.datasets.sources import Source
from whitecap.datasets.stats import SourceStats, most_useful_first
from whitecap.progress import Progress, silent, when_slow
from whitecap.runtime.job.deadline import SLOWDOWN, Deadline
from whitecap.runtime.job.maker import SampleMaker

WINDOW = 256  # sources that are read and ordered together
READING_SHARE = 0.1  # of the time that is left, after which a window ends early


class Windows:
    def __init__(self, sources: Sequence[Source], maker: SampleMaker, deadline: Deadline) -> None:
        self._sources = sources
        self._maker = maker
        self._deadline = deadline
        self._read: dict[int, list[SourceStats]] = {}  # by the index of their first source
        self._first_mask_seconds = 0.0  # of the last window
        self.is_out_of_time = False

    def __iter__(self) -> Iterator[list[SourceStats]]:
        """Within each, the most useful source comes first."""
        start = 0
        while start < len(self._sources):
            if start not in self._read and self._deadline.left() < SLOWDOWN * self._first_mask_seconds:
                self.is_out_of_time = True
                return
            window = self._at(start)
            start += len(window)
            yield window

    def check_first(self, progress: Progress) -> None:
        """What is wrong with the settings or the class table stops the run. One bad file does not."""
        window = self._at(0, when_slow(progress))
        for one in window:
            if isinstance(one.fault, UnknownLabelError):
                raise one.fault
            self._maker.pipeline.validate(one.class_ids)
        if len(window) >= min(WINDOW, len(self._sources)) > 0 and window[0].fault and all(one.fault for one in window):
            raise window[0].fault

    def _at(self, start: int, progress: Progress = silent) -> list[SourceStats]:
        if start not in self._read:
            sources = self._sources[start : start + WINDOW]
            began = time.monotonic()
            end = began + READING_SHARE * self._deadline.left()
            window: list[SourceStats] = []
            with closing(self._maker.read_stats(sources)) as all_stats:
                for stats in all_stats:
                    progress("Reading masks", len(window), len(sources))
                    if start > 0 and not window:  # the very first mask also waits for the encoding to be decided
                        self._first_mask_seconds = time.monotonic() - began
                    window.append(stats)
                    if time.monotonic() > end:
                        break
            self._read[start] = most_useful_first(window, self._maker.recipe.small_width)
        return self._read[start]
