"""A run: sources in, samples out, one batch at a time."""

import hashlib
import platform
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import numpy as np

from whitecap import __version__
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.output import OutputFolder, identity_of, stored_classes
from whitecap.datasets.sample import Sample
from whitecap.datasets.source_layout import SourceLayoutWriter
from whitecap.datasets.stats import SourceStats
from whitecap.datasets.summary import Summary
from whitecap.engines.base import OutOfDeviceMemoryError
from whitecap.progress import Progress
from whitecap.runtime.checks.checker import require_a_judge
from whitecap.runtime.diffusion.plans import plan_named
from whitecap.runtime.job.clock import MAKING, StageClock
from whitecap.runtime.job.deadline import OutOfTimeError, Pacer
from whitecap.runtime.job.forecast import Forecast, forecast
from whitecap.runtime.job.maker import Order, SampleMaker
from whitecap.runtime.job.queue import WorkQueue
from whitecap.runtime.job.settings import Settings, seconds_in
from whitecap.runtime.job.tuning import Tuning
from whitecap.runtime.job.writer import Store, recording
from whitecap.runtime.overlap import one_ahead
from whitecap.runtime.pipeline import Pace


class Run(Iterator[Sample]):
    """Checks its input at once. Engines are loaded, and samples made, only as it is iterated."""

    def __init__(
        self, bundle: Bundle, dataset: Dataset, out: Path | None, settings: Settings, progress: Progress
    ) -> None:
        self.settings, self._progress, self._clock = settings, progress, StageClock()
        self.dataset = dataset
        self._maker = maker = SampleMaker(bundle, dataset, settings, stored_classes(out) if out else None)
        self.classes, self.judges = maker.method.classes, maker.method.judges
        self.added_classes = self.classes.beyond(dataset.classes)
        self.starter = bundle.manifest.starter
        self.summary = Summary()  # of the samples made so far, without those of an earlier run

        decisive = {"seed": settings.seed, "recipe": maker.recipe.model_dump(), "sizes": [*map(str, maker.sizes)]}
        decisive |= {"filter": settings.filter, "layout": settings.layout}
        identity = identity_of(bundle.digest, self.classes, decisive)
        layout = SourceLayoutWriter(dataset, self.classes) if settings.layout == "source" else None
        self._output = OutputFolder(out, identity, settings.keep_conditions, layout) if out else None
        self.queue = WorkQueue(settings.share_of(dataset.sources), maker)
        self.queue.mark_done(self._output.finished() if self._output else ())
        self.queue.check_first_window()
        if settings.filter:
            require_a_judge(self.judges, "To accept unchecked samples, pass --no-filter.")
        self.networks = maker.networks
        self._choose_plan(Tuning.stored_for(maker))
        self._samples = self._make_all()

    def __next__(self) -> Sample:
        return next(self._samples)

    def close(self) -> None:
        """Ends the run early: finishes writing, makes the report and frees the folder."""
        self._samples.close()

    def forecast(self) -> Forecast:
        """Times a few samples in memory. It writes no output and builds no engine."""
        return forecast(self._maker, self.queue, self.plan, self._pacer.batch_size, self._progress)

    def _choose_plan(self, tuning: Tuning) -> None:
        settings = self.settings
        self.plan = plan_named(settings.plan or tuning.plan)
        self._maker.require(self.plan)
        measured, latency = tuning if self.plan == tuning.plan else Tuning(), seconds_in(settings.latency)
        batch_size = settings.batch_size or measured.best_batch_size(latency)
        self._pacer = Pacer(seconds_in(settings.budget), latency, settings.began, batch_size, time.monotonic)
        if self.queue.left and 1 in measured.batch_seconds:
            self._pacer.require(measured.batch_seconds[1])

    def _recording(self) -> AbstractContextManager[Store]:
        if self._output is None:
            return nullcontext(lambda sample, *_: self.summary.add(sample.record()))
        engine = self.networks.engine
        versions = {"whitecap": __version__, "engine": engine.version, "numpy": np.__version__}
        facts = {"engine": engine.name, "device": engine.device, "checked": self.settings.filter, "judges": self.judges}
        facts |= {"starter": self.starter, "versions": versions | {"python": platform.python_version()}}
        names = "\n".join(source.name for source in self.dataset.sources[: self.settings.limit])
        share = {"samples": self.queue.total, "dataset": hashlib.sha256(names.encode(errors="replace")).hexdigest()}
        shards = {"{}/{}".format(*self.settings.shard_of): share}
        return recording(
            self._output, facts, shards, self.classes, self.summary, lambda: self._clock.by_stage(self.networks.seconds)
        )

    def _make_all(self) -> Generator[Sample, None, None]:
        with self._recording() as store, suppress(OutOfTimeError):
            self.queue.mark_done(self._output.finished() if self._output else ())  # now that the folder is ours
            if self.queue.left:
                self._start()
            batches = self.queue.batches(self._pacer.batch_size, self._pacer.has_time_for)
            for orders in one_ahead(self._read, batches):
                for order, sample in self._made(orders):
                    if not self.queue.is_finished(sample.source, sample.variant):
                        with self._clock.timing("waiting for the disk"):
                            store(sample, order.survey.source, order.photo)
                        self._show(0)
                        yield sample
                self._pacer.require_latency()

    def _start(self) -> None:
        with self._clock.timing("start-up"):
            try:
                self._maker.start(self.plan, self._pacer.batch_size, self._pacer.watching(self._progress))
            finally:
                self.networks.seconds.clear()

    def _read(self, batch: tuple[list[SourceStats], int]) -> list[Order]:
        surveys, variant = batch
        return [self._maker.order(survey, variant, self.settings.seed) for survey in surveys]

    def _made(self, orders: list[Order]) -> Iterator[tuple[Order, Sample]]:
        """In smaller batches, where time or device memory calls for that."""
        pacer = self._pacer
        while orders:
            if (size := pacer.begin(len(orders))) == 0:
                raise OutOfTimeError
            try:
                with self._clock.timing(MAKING):
                    samples = self._maker.make(orders[:size], self.plan, pacer.batch_size, self._pace(size))
            except OutOfDeviceMemoryError:
                if pacer.batch_size == 1:
                    raise
                pacer.batch_size //= 2
                continue
            if not all(isinstance(order.work, Sample) for order in orders[:size]):
                pacer.end()
            yield from zip(orders, samples, strict=False)
            orders = orders[size:]

    def _pace(self, size: int) -> Pace:
        def advance(share: float) -> None:
            self._pacer.tick(share)
            self._show(share * size)

        return Pace(advance, self._pacer.may_retry)

    def _show(self, under_way: float) -> None:
        done, total = self.summary.statuses.total() + under_way, self.queue.left
        self._progress("Making samples", min(done, total), total)
