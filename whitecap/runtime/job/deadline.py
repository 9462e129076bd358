"""Keeps a run within its budget and each sample within its latency, by what it measures as it goes."""

import time
from collections import deque
from collections.abc import Callable

from whitecap.errors import WhitecapError
from whitecap.progress import Progress, duration

CLOSING = 0.4  # seconds that are kept for the last write, the report and the exit
CLOSING_SHARE, MOST_CLOSING = 0.005, 20  # and a share of the budget: a long run's report takes longer
SLOWDOWN = 2.2  # the next stretch between two ticks may be this much longer than it was last time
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
        self._each: deque[float] = deque(maxlen=3)  # seconds for one sample, in the last batches
        # Seconds for one sample from tick to tick, in the last batch and in this one.
        self._gaps_before: list[float] = []
        self._gaps: list[float] = []
        self._batch_began = self._ticked = self._attempt_began = began
        self._samples, self._late, self._retrying = 1, 0, False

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
        if self._each and (left := self._deadline - now) < samples * self._each[-1]:
            samples = max(int(left / self._each[-1]), int(left >= min(self._each)))
        self._gaps, self._samples, self._retrying = [], samples, False
        return samples

    def tick(self, share: float) -> None:
        """Gives the batch up if the next tick, at half speed, would come too late."""
        now = self._clock()
        self._gaps.append((now - self._ticked) / self._samples)
        self._ticked, expected = now, self._gaps_before[len(self._gaps) : len(self._gaps) + 1] or self._gaps
        margin = SLOWDOWN * max(expected) * self._samples
        out_of_time = (share < 1 or self._retrying) and now + margin > self._deadline
        if not self._each and 0 < share < 1:
            foreseen = (now - self._batch_began) / share
            if out_of_time or self._batch_began + EARLY_STEPS * foreseen > self._deadline:
                raise self._too_short("the first sample", self._batch_began + foreseen + margin)
            if share >= 0.2 and self._samples == 1 and EARLY_STEPS * foreseen > self._latency:
                self.require(foreseen)
        if out_of_time:
            raise OutOfTimeError

    def has_time_for(self, seconds: float) -> bool:
        """For work between batches, which has no ticks."""
        return self._clock() + SLOWDOWN * seconds <= self._deadline

    def may_retry(self) -> bool:
        """Whether another attempt, as long as the last, ends in time."""
        now = self._clock()
        end, self._attempt_began = now + 1.1 * (now - self._attempt_began), now
        self._retrying = end <= min(self._batch_began + self._latency, self._deadline)
        return self._retrying

    def end(self) -> None:
        seconds = self._clock() - self._batch_began
        self._each.append(max(seconds / self._samples, 1e-9))
        self._gaps_before, self._late = self._gaps, self._late + 1 if seconds > self._latency else 0
        if self._late and self._samples > 1:
            self.batch_size, self._late = max(int(self._latency / self._each[-1]), 1), 0

    def require_latency(self) -> None:
        if self._late >= MOST_LATE:
            self.require(self._each[-1])

    def _too_short(self, what: str, end: float) -> WhitecapError:
        return WhitecapError(
            f"--budget {duration(self._budget)} is too short for {what}, which would end after about "
            f"{duration(end - self._began + CLOSING)}. Allow more. Engines and the check's head are kept once made."
        )
