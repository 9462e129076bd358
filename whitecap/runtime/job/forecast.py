"""`--dry-run`: how long a run would take, from a few samples that are timed and thrown away."""

import time
from dataclasses import dataclass

from whitecap.bundle.engines import pending_builds
from whitecap.datasets.sample import Sample
from whitecap.progress import Progress
from whitecap.runtime.checks.calibration import CALIBRATING, READING
from whitecap.runtime.diffusion.plans import Plan
from whitecap.runtime.job.maker import SampleMaker
from whitecap.runtime.job.queue import WorkQueue
from whitecap.runtime.job.settings import seconds_in
from whitecap.runtime.pipeline import Pace

TIMING = 8  # seconds; a batch that takes longer is timed once


@dataclass(frozen=True)
class Forecast:
    plan: str
    batch_size: int
    samples: int  # that are still to make
    pending_builds: list[str]  # nothing can be timed before these are built
    start_up: float = 0.0  # seconds, as are the others
    each: float | None = None
    within_budget: int = 0  # samples

    @property
    def total(self) -> float:
        return self.start_up + self.within_budget * (self.each or 0)


def forecast(maker: SampleMaker, queue: WorkQueue, plan: Plan, batch_size: int, progress: Progress) -> Forecast:
    settings = maker.settings
    pending = pending_builds(maker.bundle, maker.networks, maker.sizes, batch_size, plan.int8)
    if pending or not queue.left:
        return Forecast(plan.name, batch_size, queue.left, pending)
    fitting: list[float] = []  # the head is cached now, so the run itself will not fit it

    def watch(stage: str, done: float, total: float) -> None:
        fitting.extend([time.monotonic()] * (stage in (READING, CALIBRATING)))
        progress(stage, done, total)

    maker.start(plan, batch_size, watch)
    start_up = time.monotonic() - settings.began - (fitting[-1] - fitting[0] if fitting else 0)
    timed: list[Sample] = []
    for surveys, variant in queue.batches(batch_size):
        progress("Timing samples", min(spent := sum(sample.seconds for sample in timed), TIMING), TIMING)
        if spent >= TIMING:
            break
        timed += maker.make([maker.order(one, variant, settings.seed) for one in surveys], plan, batch_size, Pace())
    warm = timed[batch_size:] or timed
    each = max(sum(sample.seconds for sample in warm) / len(warm), 1e-3)
    fitting_in = min(max(seconds_in(settings.budget) - start_up, 0) / each, queue.left)
    return Forecast(plan.name, batch_size, queue.left, [], start_up, each, int(fitting_in))
