"""Keeps a run within its budget and each sample within its latency, by what it measures as it goes."""

import math
import time
from collections.abc import Callable

from whitecap.errors import WhitecapError
from whitecap.progress import Progress, duration

CLOSING = 0.4  # seconds that are kept for the last write, the report and the exit
CLOSING_SHARE, MOST_CLOSING = 0.005, 20  # and a share of the budget: a long run's report takes longer
SLOWDOWN = 2.2  # the next stretch between two ticks may be this much longer than any before it
EARLY_STEPS = 0.5  # the first steps cost up to twice the average, as they are probed and guided
MOST_LATE = 3  # samples in a row


class OutOfTimeError(Exception):
    """The budget ends before the batch would."""


class Pacer:
    def __init__(
        self, budget: float, latency: float, began: float, batch_size: int, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.batch_size = batch_size
        self._budget, self._latency, self._began, self._clock = budget, latency, began, clock
        self._deadline = began + budget - CLOSING - min(CLOSING_SHARE * budget, MOST_CLOSING)
        self._each: float | None = None  # seconds for one sample, in the last batch
        self._gaps = [0.0, 0.0]  # the longest between two ticks, in the last batch and in this one
        self._batch_began = self._ticked = self._attempt_began = began
        self._late = 0

    def require(self, seconds: float, start_up: float = 0) -> None:
        """Refuses at once what one sample of `seconds` shows to be impossible."""
        if seconds > self._latency:
            raise WhitecapError(
                f"One sample takes about {duration(seconds)}, so --latency {duration(self._latency)} cannot be met. "
                "Allow that much, use a smaller --size, or let `whitecap tune` find a faster plan."
            )
        if (end := self._clock() + start_up + seconds) > self._deadline:
            raise self._too_short("the first sample", end)

    def watching(self, progress: Progress) -> Progress:
        """For start-up: it stops as soon as one of its stages is seen to outlast the budget."""
        stages: dict[str, float] = {}

        def watch(stage: str, done: float, total: float) -> None:
            now = self._clock()
            began = stages[stage] = stages.get(stage, now) if done else now
            if (end := now + (now - began) * (total - done) / max(done, 1) * EARLY_STEPS) > self._deadline:
                raise self._too_short(f"start-up ({stage.lower()})", end)
            progress(stage, done, total)

        return watch

    def begin(self, samples: int) -> int:
        """How many of `samples` to make now, in one batch. 0 ends the run."""
        now, samples = self._clock(), min(samples, self.batch_size)
        self._batch_began = self._ticked = self._attempt_began = now
        self._gaps = [self._gaps[1], 0.0]
        if self._each is None or math.isinf(self._budget):
            return samples
        return max(min(samples, int((self._deadline - now) / self._each)), 0)

    def tick(self, share: float) -> None:
        now = self._clock()
        self._gaps[1], self._ticked = max(self._gaps[1], now - self._ticked), now
        out_of_time = share < 1 and now + SLOWDOWN * max(self._gaps) > self._deadline
        if self._each is None and share > 0:
            foreseen = (now - self._batch_began) / share
            if out_of_time or self._batch_began + EARLY_STEPS * foreseen > self._deadline:
                raise self._too_short("the first sample", self._batch_began + foreseen + SLOWDOWN * max(self._gaps))
            if share >= 0.2 and self.batch_size == 1 and EARLY_STEPS * foreseen > self._latency:
                self.require(foreseen)
        if out_of_time:
            raise OutOfTimeError

    def may_retry(self) -> bool:
        """Whether another attempt, as long as the last, ends in time."""
        now = self._clock()
        end, self._attempt_began = now + 1.1 * (now - self._attempt_began), now
        return end <= min(self._batch_began + self._latency, self._deadline)

    def end(self, samples: int) -> None:
        seconds = self._clock() - self._batch_began
        self._each, self._late = max(seconds / samples, 1e-9), self._late + 1 if seconds > self._latency else 0
        if self._late and samples > 1:
            self.batch_size, self._late = max(min(int(self._latency / self._each), samples - 1), 1), 0

    def require_latency(self) -> None:
        if self._late >= MOST_LATE and self._each:
            self.require(self._each)

    def _too_short(self, what: str, end: float) -> WhitecapError:
        return WhitecapError(
            f"--budget {duration(self._budget)} is too short for {what}, which would end after about "
            f"{duration(end - self._began + CLOSING)}. Allow more. Engines and the check's head are kept once made."
        )
