"""A run: sources in, samples out, one batch at a time."""

import hashlib
import platform
import time
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import numpy as np

from whitecap import __version__
from whitecap.bundle import Bundle
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.mirror import SourceLayout
from whitecap.datasets.output import OutputFolder, identity_of, stored_classes
from whitecap.datasets.sample import Sample
from whitecap.engines.base import OutOfDeviceMemoryError
from whitecap.progress import Progress
from whitecap.report.recorder import Store, recording
from whitecap.report.summary import Summary
from whitecap.runtime.backlog import Backlog
from whitecap.runtime.check.checker import require_a_judge
from whitecap.runtime.clock import MAKING, StageClock
from whitecap.runtime.forecast import Forecast, forecast
from whitecap.runtime.method import Pace
from whitecap.runtime.overlap import one_ahead
from whitecap.runtime.pacing import OutOfTimeError, Pacer
from whitecap.runtime.plans import plan_named
from whitecap.runtime.settings import Settings, seconds_in
from whitecap.runtime.survey import Survey
from whitecap.runtime.tuned import Tuning
from whitecap.runtime.workshop import Order, Workshop


class Run(Iterator[Sample]):
    """Checks its input at once. Engines are loaded, and samples made, only as it is iterated."""

    def __init__(
        self, bundle: Bundle, dataset: Dataset, out: Path | None, settings: Settings, progress: Progress
    ) -> None:
        self.settings, self._progress, self._clock = settings, progress, StageClock()
        self.dataset = dataset
        self._workshop = workshop = Workshop(bundle, dataset, settings, stored_classes(out) if out else None)
        self.classes, self.judges = workshop.method.classes, workshop.method.judges
        self.added_classes = self.classes.beyond(dataset.classes)
        self.starter = bundle.manifest.starter
        self.summary = Summary()  # of the samples made so far, without those of an earlier run

        decisive = {"seed": settings.seed, "recipe": workshop.recipe.model_dump(), "sizes": [*map(str, workshop.sizes)]}
        decisive |= {"filter": settings.filter, "layout": settings.layout}
        identity = identity_of(bundle.digest, self.classes, decisive)
        layout = SourceLayout(dataset, self.classes) if settings.layout == "source" else None
        self._output = OutputFolder(out, identity, settings.keep_conditions, layout) if out else None
        self.backlog = Backlog(settings.share_of(dataset.sources), workshop)
        self.backlog.strike(self._output.finished() if self._output else ())
        self.backlog.check_first_window()
        if settings.filter:
            require_a_judge(self.judges, "To accept unchecked samples, pass --no-filter.")
        self.networks = workshop.networks
        self._choose_plan(Tuning.stored_for(workshop))
        self._samples = self._make_all()

    def __next__(self) -> Sample:
        return next(self._samples)

    def close(self) -> None:
        """Ends the run early: finishes writing, makes the report and frees the folder."""
        self._samples.close()

    def forecast(self) -> Forecast:
        """Times a few samples in memory. It writes no output and builds no engine."""
        return forecast(self._workshop, self.backlog, self.plan, self._pacer.batch_size, self._progress)

    def _choose_plan(self, tuning: Tuning) -> None:
        settings = self.settings
        self.plan = plan_named(settings.plan or tuning.plan)
        self._workshop.require(self.plan)
        measured, latency = tuning if self.plan == tuning.plan else Tuning(), seconds_in(settings.latency)
        batch_size = settings.batch_size or measured.best_batch_size(latency)
        self._pacer = Pacer(seconds_in(settings.budget), latency, settings.began, batch_size, time.monotonic)
        if self.backlog.left and 1 in measured.batch_seconds:
            self._pacer.require(measured.batch_seconds[1])

    def _recording(self) -> AbstractContextManager[Store]:
        if self._output is None:
            return nullcontext(lambda sample, *_: self.summary.add(sample.record()))
        engine = self.networks.engine
        versions = {"whitecap": __version__, "engine": engine.version, "numpy": np.__version__}
        facts = {"engine": engine.name, "device": engine.device, "checked": self.settings.filter, "judges": self.judges}
        facts |= {"starter": self.starter, "versions": versions | {"python": platform.python_version()}}
        names = "\n".join(source.name for source in self.dataset.sources[: self.settings.limit])
        share = {"samples": self.backlog.total, "dataset": hashlib.sha256(names.encode(errors="replace")).hexdigest()}
        shards = {"{}/{}".format(*self.settings.shard_of): share}
        return recording(
            self._output, facts, shards, self.classes, self.summary, lambda: self._clock.by_stage(self.networks.seconds)
        )

    def _make_all(self) -> Generator[Sample, None, None]:
        with self._recording() as store, suppress(OutOfTimeError):
            self.backlog.strike(self._output.finished() if self._output else ())  # now that the folder is ours
            if self.backlog.left:
                self._start()
            batches = self.backlog.batches(self._pacer.batch_size, self._pacer.has_time_for)
            for orders in one_ahead(self._read, batches):
                for order, sample in self._made(orders):
                    if not self.backlog.is_finished(sample.source, sample.variant):
                        with self._clock.timing("waiting for the disk"):
                            store(sample, order.survey.source, order.photo)
                        self._show(0)
                        yield sample
                self._pacer.require_latency()

    def _start(self) -> None:
        with self._clock.timing("start-up"):
            try:
                self._workshop.start(self.plan, self._pacer.batch_size, self._pacer.watching(self._progress))
            finally:
                self.networks.seconds.clear()

    def _read(self, batch: tuple[list[Survey], int]) -> list[Order]:
        surveys, variant = batch
        return [self._workshop.order(survey, variant, self.settings.seed) for survey in surveys]

    def _made(self, orders: list[Order]) -> Iterator[tuple[Order, Sample]]:
        """In smaller batches, where time or device memory calls for that."""
        pacer = self._pacer
        while orders:
            if (size := pacer.begin(len(orders))) == 0:
                raise OutOfTimeError
            try:
                with self._clock.timing(MAKING):
                    samples = self._workshop.make(orders[:size], self.plan, pacer.batch_size, self._pace(size))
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
        done, total = self.summary.statuses.total() + under_way, self.backlog.left
        self._progress("Making samples", min(done, total), total)
