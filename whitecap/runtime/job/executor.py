"""Keeps several batches in flight, so that one's work on the host overlaps another's on the device."""

import math
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from whitecap.datasets.sample import Sample
from whitecap.engines.base import OutOfDeviceMemoryError
from whitecap.runtime.diffusion.plans import Plan
from whitecap.runtime.job.deadline import OPTIMISM, READING, SLOWDOWN, Deadline, Estimate, Latency, StoppedError
from whitecap.runtime.job.history import Batch
from whitecap.runtime.job.maker import Input, SampleMaker
from whitecap.runtime.job.queue import batches_ahead
from whitecap.threads import one_blas_thread

IN_FLIGHT = 3  # batches, each on a thread of its own
REPORT_EVERY = 0.25  # seconds
Result = TypeVar("Result")


@dataclass
class Job(Generic[Result]):
    batch: Batch
    share: float = 0.0  # that is done
    seconds_each: float = 0.0  # for a sample, from reading to encoding; 0 if there was nothing to make
    making_seconds: float = 0.0  # of those, what the latency counts
    future: Future[list[Result] | None] = field(default_factory=Future)


class Executor(Generic[Result]):
    """`encode` gets each sample on the thread that made it. Results come in the order of the batches."""

    def __init__(
        self,
        maker: SampleMaker,
        plan: Plan,
        batch_size: int,
        deadline: Deadline,
        latency: Latency,
        encode: Callable[[Sample, Input], Result],
    ) -> None:
        self._maker = maker
        self._plan = plan
        self._batch_size = batch_size  # it shrinks for the latency, and for device memory
        self._ahead = batches_ahead(batch_size)
        self._deadline = deadline
        self._latency = latency
        self._encode = encode
        self._recent_seconds: deque[float] = deque(maxlen=3)  # for one sample, in the last batches
        self._first = Estimate()  # of the first batch, which runs alone
        self._jobs: deque[Job[Result]] = deque()
        self._next: Batch = []  # what is left of a batch that was cut
        self._has_results = False
        self._is_over = False

    def run(self, batches: Iterator[Batch], report: Callable[[float], None]) -> Generator[Result, None, None]:
        """`report` gets the samples under way, in parts. It is called on the caller's thread."""
        with self._maker.networks.before_each_call(self._begin_step), one_blas_thread():
            pool = ThreadPoolExecutor(IN_FLIGHT)
            try:
                self._begin_jobs(pool, batches)
                while self._jobs:
                    was_first = not self._recent_seconds
                    results = self._oldest_results(report)
                    if not was_first:  # a caller who wants one sample pays for one
                        self._begin_jobs(pool, batches)
                    yield from results
                    self._begin_jobs(pool, batches)
            finally:
                self._deadline.cancel()
                pool.shutdown(cancel_futures=True)

    def _begin_jobs(self, pool: ThreadPoolExecutor, batches: Iterator[Batch]) -> None:
        is_alone = not self._recent_seconds or self._latency.limit < math.inf
        while len(self._jobs) < (1 if is_alone else self._ahead) and not self._is_over and self._affordable(1):
            batch = self._next or next(batches, [])
            if not batch:
                return
            count = self._affordable(min(len(batch), self._batch_size))
            self._next = batch[count:]
            if count == 0:
                return
            job: Job[Result] = Job(batch[:count])
            job.future = pool.submit(self._work, job)
            self._jobs.append(job)

    def _affordable(self, wanted: int) -> int:
        """How many of `wanted` samples to begin now. Only the last batch of a budget is cut."""
        if not self._recent_seconds:
            return wanted
        left, each = self._deadline.left(), self._recent_seconds[-1]
        under_way = sum(len(job.batch) * (1 - job.share) for job in self._jobs)
        if self._jobs:  # near the end batches run alone, or a slowdown would leave all of them unfinished
            return wanted if SLOWDOWN * (under_way + wanted) * each <= left else 0
        return max(int(min(left / each, wanted)), int(left >= min(self._recent_seconds)))

    def _oldest_results(self, report: Callable[[float], None]) -> list[Result]:
        job = self._jobs[0]
        while True:
            report(sum(len(one.batch) * one.share for one in self._jobs))
            if wait([job.future], REPORT_EVERY).done:
                break
        self._jobs.popleft()
        results = job.future.result()
        if results is None:
            if not self._has_results:
                raise self._deadline.too_short("the first sample", self._first.seconds_left())
            self._is_over = True
            return []
        self._has_results = True
        if job.seconds_each:
            self._recent_seconds.append(job.seconds_each)
            largest = self._latency.largest_batch(job.making_seconds, len(results))
            self._batch_size = int(min(self._batch_size, largest))
        return results

    def _work(self, job: Job[Result]) -> list[Result] | None:
        """The whole way of a batch, on one of the pool's threads. None if it was stopped."""
        clock = self._maker.networks.thread_clock
        start = clock()
        try:
            self._begin_step(READING)
            seed = self._maker.settings.seed
            inputs = [self._maker.read(slot.source, slot.variant, seed, slot.weather) for slot in job.batch]
            samples = self._make(inputs, job)
            self._begin_step("encoding")
            results = [self._encode(sample, given) for sample, given in zip(samples, inputs, strict=True)]
        except StoppedError:
            return None  # a stored exception would hold on to the batch's memory and threads
        finally:
            self._deadline.end_step(clock)
        if job.share > 0:
            job.seconds_each = max((clock() - start) / len(samples), 1e-9)
            job.making_seconds = max(max(sample.seconds for sample in samples), 1e-9)
        return results

    def _make(self, inputs: list[Input], job: Job[Result]) -> list[Sample]:
        """In smaller batches, if device memory calls for that."""
        began = time.monotonic()

        def advance(share: float) -> None:
            job.share = share
            if not self._recent_seconds:
                self._watch_first(share, time.monotonic() - began, len(inputs))

        samples: list[Sample] = []
        while rest := inputs[len(samples) :]:
            size = self._batch_size
            try:
                samples += self._maker.make(rest[:size], self._plan, size, advance, self._latency.retry_test())
            except OutOfDeviceMemoryError:
                if size == 1:
                    raise
                self._batch_size = min(self._batch_size, size // 2)
        return samples

    def _watch_first(self, share: float, seconds: float, samples: int) -> None:
        """Says early that a budget or a latency cannot be met."""
        self._first.add(share)
        if len(self._first) < 3:
            return
        left = self._first.seconds_left()
        if max(OPTIMISM, share) * left > self._deadline.left():
            raise self._deadline.too_short("the first sample", left)
        if samples == 1 and share < 1 and OPTIMISM * (seconds + left) > self._latency.limit:
            self._latency.require(seconds + left)

    def _begin_step(self, name: str) -> None:
        self._deadline.begin_step(name, self._maker.networks.thread_clock)
