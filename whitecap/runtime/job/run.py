"""A run: it checks its input at once, and makes samples as it is iterated."""

import hashlib
import platform
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from whitecap import __version__
from whitecap.bundle.manifest import Bundle
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.output import OutputFolder, identity_of, stored_settings
from whitecap.datasets.records import Record
from whitecap.datasets.sample import Sample
from whitecap.datasets.source_layout import SourceLayoutWriter
from whitecap.progress import Progress, when_slow
from whitecap.runtime.checks.checker import require_a_judge
from whitecap.runtime.diffusion.plans import Plan, plan_named
from whitecap.runtime.job.deadline import Deadline, Latency
from whitecap.runtime.job.executor import Executor
from whitecap.runtime.job.forecast import Forecast, forecast
from whitecap.runtime.job.maker import Input, SampleMaker
from whitecap.runtime.job.queue import WorkQueue
from whitecap.runtime.job.settings import Settings, seconds_in
from whitecap.runtime.job.tuning import Tuning
from whitecap.runtime.job.writer import Encoded, SampleWriter


class Run(Iterator[Sample]):
    """Closing it, or leaving its `with` block, writes the report and frees the folder."""

    def __init__(
        self, bundle: Bundle, dataset: Dataset, out: Path | None, settings: Settings, progress: Progress
    ) -> None:
        deadline = Deadline(seconds_in(settings.budget), settings.began)
        latency = Latency(seconds_in(settings.latency))
        dataset.ready_classes()
        dataset.decide_encoding(deadline.watching(when_slow(progress)))
        maker = SampleMaker(
            bundle, dataset, settings, stored_settings(out) if out else None, deadline.watching(progress)
        )
        output = _output_folder(out, maker) if out else None
        self.queue = WorkQueue(settings.share_of(dataset.sources), maker, deadline, out)
        self.queue.mark_done(output.finished() if output else ())
        self.queue.check_first_window(progress)
        if settings.filter:
            require_a_judge(maker.judges, "To accept unchecked samples, pass --no-filter.")

        tuning = Tuning.stored_for(maker)
        self.plan = plan_named(settings.plan or tuning.plan)
        maker.require(self.plan)
        measured = tuning if self.plan == tuning.plan else Tuning()
        self._batch_size = settings.batch_size or measured.best_batch_size(latency.limit)
        if self.queue.left and 1 in measured.batch_seconds:
            latency.require(measured.batch_seconds[1])
            deadline.require("the first sample", measured.batch_seconds[1])

        writer = SampleWriter(output, maker.classes, _facts(maker), _shards(maker, self.queue))
        self.settings = settings
        self.dataset = dataset
        self.classes = maker.classes
        self.added_classes = maker.classes.beyond(dataset.classes)
        self.judges = maker.judges
        self.networks = maker.networks
        self.starter = bundle.manifest.starter
        self.summary = writer.summary
        self._maker = maker
        self._progress = progress
        # The generator does not refer to the run, so dropping the run closes it at once.
        self._samples = _make_all(maker, self.queue, writer, self.plan, self._batch_size, deadline, latency, progress)

    def __next__(self) -> Sample:
        return next(self._samples)

    def __enter__(self) -> "Run":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Samples that are under way are given up."""
        self._samples.close()

    def forecast(self) -> Forecast:
        """Times a few samples in memory. It writes no output and builds no engine."""
        return forecast(self._maker, self.queue, self.plan, self._batch_size, self._progress)


def _make_all(
    maker: SampleMaker,
    queue: WorkQueue,
    writer: SampleWriter,
    plan: Plan,
    batch_size: int,
    deadline: Deadline,
    latency: Latency,
    progress: Progress,
) -> Generator[Sample, None, None]:
    def report(under_way: float) -> None:
        progress("Making samples", min(writer.summary.statuses.total() + under_way, queue.left), queue.left)

    def encode(sample: Sample, given: Input) -> Encoded:
        queue.note_outcome(sample.record())
        return writer.encode(sample, given)

    with writer.writing(maker.networks.seconds), ExitStack() as stack:
        queue.mark_done(writer.output.finished() if writer.output else ())  # now that the folder is ours
        if not queue.left:
            return
        if queue.frames:
            queue.frames.progress = progress
            stack.callback(queue.frames.index.store)
        start = time.perf_counter()
        try:
            with maker.networks.before_each_call(lambda name: deadline.require("start-up", 0)):  # in any thread
                maker.start(plan, batch_size, deadline.watching(progress))
        finally:
            maker.networks.seconds.clear()
            writer.seconds.update({"start-up": time.perf_counter() - start})
        deadline.require("the first sample", 0)
        executor = Executor(maker, plan, batch_size, deadline, latency, encode)
        with closing(executor.run(queue.batches(batch_size), report)) as results:
            for encoded in results:
                if not queue.is_done(encoded.sample.source, encoded.sample.variant):
                    if queue.frames:  # before any record that relies on it
                        queue.frames.index.store()
                    sample = writer.store(encoded)
                    report(0)
                    yield sample


def _output_folder(out: Path, maker: SampleMaker) -> OutputFolder:
    settings = maker.settings
    decisive = {
        "seed": settings.seed,
        "recipe": maker.recipe.model_dump(),
        "sizes": [str(size) for size in maker.sizes],
        "weather": settings.asked_weathers or None,
        "filter": settings.filter,
        "layout": settings.layout,
    }
    layout = SourceLayoutWriter(maker.dataset, maker.classes) if settings.layout == "source" else None
    return OutputFolder(
        out, identity_of(maker.bundle.digest, maker.classes, decisive), settings.keep_conditions, layout
    )


def _facts(maker: SampleMaker) -> Record:
    engine = maker.networks.engine
    return {
        "engine": engine.name,
        "device": engine.device,
        "checked": maker.settings.filter,
        "judges": maker.judges,
        "starter": maker.bundle.manifest.starter,
        "versions": {
            "whitecap": __version__,
            "engine": engine.version,
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
    }


def _shards(maker: SampleMaker, queue: WorkQueue) -> Record:
    """What `merge` needs to tell that a shard is missing or unfinished."""
    names = "\n".join(source.name for source in maker.dataset.sources[: maker.settings.limit])
    share = {"samples": queue.labelled_total, "dataset": hashlib.sha256(names.encode(errors="replace")).hexdigest()}
    return {"{}/{}".format(*maker.settings.shard_of): share}
