"""Keeps a whole run within its budget, and each sample within its latency, by what is measured on the way."""

import math
import threading
import time
from collections.abc import Callable
from itertools import pairwise

from whitecap.errors import WhitecapError
from whitecap.progress import Progress, duration
from whitecap.threads import THREADS

CLOSING = 0.5  # seconds that are kept for the last write, the report and the exit
CLOSING_SHARE = 0.005  # and a share of the budget, as a long run's report takes longer
MOST_CLOSING = 20  # seconds
SLOWDOWN = 2.2  # a step may take this much longer than it did last time
MEMORY = 0.8  # of a step's longest time, that counts at the next
OPTIMISM = 0.5  # work is refused early only if it would be late at twice its speed so far
READING = "reading"  # a step
MOST_LATE = 3  # samples in a row


class StoppedError(Exception):
    """The budget is about to end, or the run was closed."""


class Deadline:
    def __init__(self, budget: float, began: float) -> None:
        self._budget = budget
        self._began = began
        self._end = began + budget - CLOSING - min(CLOSING_SHARE * budget, MOST_CLOSING)
        self._is_cancelled = False
        self._step_seconds: dict[str, float] = {}
        self._thread = threading.local()

    def left(self) -> float:
        return self._end - time.monotonic()

    def cancel(self) -> None:
        self._is_cancelled = True

    def begin_step(self, name: str, thread_clock: Callable[[], float]) -> None:
        """A step cannot be interrupted: a graph's call and the host's work up to the next, reading, or encoding."""
        self.end_step(thread_clock)
        # A step that has not been timed yet is taken to be like reading, which grows with the photo too.
        expected = self._step_seconds.get(name, self._step_seconds.get(READING, 0))
        if self._is_cancelled or self.left() < SLOWDOWN * expected:
            raise StoppedError
        self._thread.step = name, thread_clock()

    def end_step(self, thread_clock: Callable[[], float]) -> None:
        if step := getattr(self._thread, "step", None):
            name, start = step
            self._step_seconds[name] = max(thread_clock() - start, MEMORY * self._step_seconds.get(name, 0))
        self._thread.step = None

    def require(self, what: str, seconds: float) -> None:
        if self._is_cancelled or seconds > self.left():
            raise self.too_short(what, seconds)

    def watching(self, progress: Progress) -> Progress:
        """For start-up: it stops as soon as one of its stages is seen to outlast the budget."""
        estimates: dict[str, Estimate] = {}

        def watch(stage: str, done: float, total: float) -> None:
            if done == 0 or stage not in estimates:
                estimates[stage] = Estimate()
            estimate = estimates[stage]
            estimate.add(done / total)
            # Threads that begin together end together, so more may be nearly done than has been reported.
            steps = max(len(estimate) - 1, 1)
            likely_seconds = estimate.seconds_left() * steps / (THREADS * math.ceil(steps / THREADS))
            if max(OPTIMISM * likely_seconds, estimate.next_step()) > self.left():
                self.cancel()
                raise self.too_short(f"start-up ({stage.lower()})", max(likely_seconds, estimate.next_step()))
            progress(stage, done, total)

        return watch

    def too_short(self, what: str, seconds_left: float) -> WhitecapError:
        margin = SLOWDOWN * self._step_seconds.get(READING, 0)
        needed = self._budget - self.left() + seconds_left + margin
        return WhitecapError(
            f"--budget {duration(self._budget)} is too short for {what}, which needs at least {duration(needed)}. "
            "Allow more. Engines and the check's head are kept once made, and so is a part of a fit."
        )


class Estimate:
    """Of the time that some work still needs. What came before the first report is done only once, and is left out."""

    def __init__(self) -> None:
        self._reports: list[tuple[float, float]] = []  # the time, and the share that was done

    def add(self, share: float) -> None:
        if not self._reports or share > self._reports[-1][1]:
            self._reports.append((time.monotonic(), share))

    def __len__(self) -> int:
        return len(self._reports)

    def seconds_left(self) -> float:
        if len(self._reports) < 2:
            return 0
        (start, first), (now, share) = self._reports[0], self._reports[-1]
        return (now - start) / (share - first) * (1 - share)

    def next_step(self) -> float:
        """The seconds to the next report: the longest recent wait for one."""
        if len(self._reports) < 2 or self._reports[-1][1] >= 1:
            return 0
        times = [when for when, _ in self._reports[-THREADS - 1 :]]
        return max(later - earlier for earlier, later in pairwise(times))


class Latency:
    """The time that one sample's making may take. A batch must be made in that time too, so batches shrink."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._late = 0

    def require(self, seconds: float) -> None:
        if seconds > self.limit:
            raise WhitecapError(
                f"One sample takes about {duration(seconds)}, so --latency {duration(self.limit)} cannot be met. "
                "Allow that much, use a smaller --size, or let `whitecap tune` find a faster plan."
            )

    def retry_test(self) -> Callable[[], bool]:
        """For a batch that begins now: whether another attempt, as long as the last, would end in time."""
        began = last = time.monotonic()

        def may_retry() -> bool:
            nonlocal last
            now = time.monotonic()
            end = now + 1.1 * (now - last)
            last = now
            return end <= began + self.limit

        return may_retry

    def largest_batch(self, seconds_each: float, samples: int) -> float:
        """After a batch of so many samples. Single samples that are late again and again end the run."""
        is_late = seconds_each * samples > self.limit
        self._late = self._late + 1 if is_late and samples == 1 else 0
        if self._late >= MOST_LATE:
            self.require(seconds_each)
        return max(self.limit // seconds_each, 1) if is_late else math.inf
