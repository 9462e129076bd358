"""A run: sources in, samples out, one batch at a time."""

import platform
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from whitecap import __version__
from whitecap.arrays import Photo, Size
from whitecap.bundle import Bundle
from whitecap.datasets.class_files import classes_csv
from whitecap.datasets.dataset import Dataset
from whitecap.datasets.masks import UnknownLabelError
from whitecap.datasets.output import OutputFolder
from whitecap.datasets.sample import Record, Sample, sample_name
from whitecap.datasets.sources import read_mask, read_photo
from whitecap.errors import WhitecapError
from whitecap.progress import Progress
from whitecap.recipes.schema import GenerateRecipe
from whitecap.report.page import write_report
from whitecap.report.previews import Previews, colour_signature
from whitecap.report.summary import Summary
from whitecap.runtime.building import build_missing, open_networks
from whitecap.runtime.check.checker import NO_JUDGE
from whitecap.runtime.clock import MAKING, StageClock
from whitecap.runtime.generate import Generator
from whitecap.runtime.method import Advance, Method, Task, part_of
from whitecap.runtime.noise import sample_seed
from whitecap.runtime.repaint import Repainter
from whitecap.runtime.settings import Settings
from whitecap.runtime.survey import WINDOW, Survey, most_useful_first, survey


class Run(Iterator[Sample]):
    """Checks its input at once. Engines are loaded, and samples made, only as it is iterated."""

    def __init__(
        self, bundle: Bundle, dataset: Dataset, out: Path | None, settings: Settings, progress: Progress
    ) -> None:
        self._bundle, self._settings, self._progress = bundle, settings, progress
        self._sources = dataset.sources[: settings.limit]
        if len({source.name for source in self._sources}) < max(len(self._sources), 1):
            raise WhitecapError("A run needs at least one source, and a different name for each.")
        recipe = settings.recipe_for(bundle)
        self._sizes = settings.sizes_for(bundle, recipe)
        self._source_classes = dataset.ready_classes()
        self._method: Method = (
            Generator(bundle, recipe, dataset, self._sizes, settings)
            if isinstance(recipe, GenerateRecipe)
            else Repainter(bundle, recipe, dataset, self._sizes, settings)
        )
        self.classes, self.judges = self._method.classes, self._method.judges
        self.added_classes = [one for one in self.classes if one.id not in {own.id for own in dataset.classes}]
        self.checked = settings.filter
        self.summary = Summary()  # of the samples made so far, without those of an earlier run
        self.starter = bundle.manifest.starter
        self.clock = StageClock()
        self.total = len(self._sources) * settings.count

        decisive = {"seed": settings.seed, "recipe": recipe.model_dump(), "sizes": [*map(str, self._sizes)]}
        decisive |= {"classes": classes_csv(self.classes), "filter": self.checked}
        identity = {"bundle": bundle.digest, "settings": decisive}
        self._output = OutputFolder(out, identity, settings.keep_conditions) if out else None
        self._finished = self._read_finished()
        self._windows: dict[int, list[Survey]] = {}
        self._check_first_window()
        if self.checked and set(self.judges.values()) <= {"none"}:
            raise WhitecapError(f"{NO_JUDGE} To accept unchecked samples, pass --no-filter.")
        self.networks = open_networks(bundle, settings.engine)
        self._samples = self._make_all()

    def __next__(self) -> Sample:
        return next(self._samples)

    def _read_finished(self) -> dict[str, str]:
        return {record["name"]: record["source_digest"] for record in self._output.finished()} if self._output else {}

    def _window(self, start: int) -> list[Survey]:
        if start not in self._windows:
            surveys = survey(self._sources[start : start + WINDOW], self._source_classes)
            self._windows[start] = most_useful_first(surveys)
            for one in self._windows[start]:
                if not one.fault and self._finished.get(sample_name(one.source.name, 0), one.digest) != one.digest:
                    raise WhitecapError(
                        f"{one.source.name} or its photo has changed since this folder's samples were made "
                        "from it. Restore it, or choose another output folder."
                    )
        return self._windows[start]

    def _check_first_window(self) -> None:
        """What is wrong with the settings or the class table stops the run. One bad file does not."""
        window = self._window(0)
        for one in window:
            if isinstance(one.fault, UnknownLabelError):
                raise one.fault
            self._method.admit(one.source, one.class_ids)
        if window[0].fault and all(one.fault for one in window):
            raise window[0].fault

    def _batches(self) -> Iterator[tuple[list[Survey], int]]:
        """Every source gets one variant before any gets two. Batches do not depend on what is finished."""
        for variant in range(self._settings.count):
            for start in range(0, len(self._sources), WINDOW):
                open_batches: dict[Size, list[Survey]] = {}
                for one in self._window(start):
                    size = self._method.size_for(one.size)
                    open_batches.setdefault(size, []).append(one)
                    if len(open_batches[size]) == self._settings.batch_size:
                        yield open_batches.pop(size), variant
                yield from ((batch, variant) for batch in open_batches.values())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self._output is None:
            yield
            return
        engine = self.networks.engine
        versions = {"whitecap": __version__, "engine": engine.version, "numpy": np.__version__}
        facts = {"engine": engine.name, "device": engine.device, "checked": self.checked, "judges": self.judges}
        facts |= {"starter": self.starter, "versions": versions | {"python": platform.python_version()}}
        with self._output.writing(facts, self.classes):
            self._previews = Previews(self._output.path, self.classes)
            try:
                yield
            finally:  # a run that is cut short has a report too
                self._output.add_seconds(self.clock.by_stage(self.networks.seconds))
                write_report(self._output.path)

    def _make_all(self) -> Iterator[Sample]:
        with self._writing():
            self._finished = self._read_finished()  # again, now that no other run can add to it
            names = (sample_name(one.name, v) for one in self._sources for v in range(self._settings.count))
            wanted = self.total - (sum(name in self._finished for name in names) if self._finished else 0)
            if wanted:
                self._start()

            def overall(share: float) -> None:
                self._progress("Making samples", share * wanted, wanted)

            for batch, variant in self._batches():
                new = sum(sample_name(one.source.name, variant) not in self._finished for one in batch)
                if not new:
                    continue
                advance = part_of(overall, self.summary.statuses.total(), new, wanted)
                advance(0)
                for sample, photo in self._make(batch, variant, advance):
                    if sample.name not in self._finished:
                        self.summary.add(self._store(sample, photo))
                        yield sample
                advance(1)

    def _start(self) -> None:
        with self.clock.timing("start-up"):
            build_missing(self._bundle, self.networks, self._sizes, self._settings.batch_size, self._progress)
            try:
                self.networks.load(self._method.start(self.networks, self._progress), self._progress)
            finally:
                self.networks.seconds.clear()

    def _store(self, sample: Sample, source_photo: Photo | None) -> Record:
        if self._output is None:
            return sample.record()
        with self.clock.timing("writing"):
            self._previews.add(sample, source_photo)
            return self._output.add(sample)

    def _make(self, batch: Sequence[Survey], variant: int, advance: Advance) -> list[tuple[Sample, Photo | None]]:
        """Each sample, with its source's photo."""
        start, tasks, made = time.perf_counter(), [], list[tuple[Sample, Photo | None]]()
        with self.clock.timing("reading"):
            for one in batch:
                source, seed = one.source, self._settings.seed
                try:
                    self._method.admit(source, one.class_ids)
                    mask = read_mask(source, self._source_classes)
                    tasks.append(Task(source.name, mask, read_photo(source), variant, seed))
                except WhitecapError as error:
                    name, seed = sample_name(source.name, variant), sample_seed(seed, source.name, variant)
                    made.append((Sample(name, source.name, variant, seed, "failed", str(error)), None))
        with self.clock.timing(MAKING):
            samples = self._method.make(tasks, advance)
        digests = {one.source.name: one.digest for one in batch}
        seconds = round((time.perf_counter() - start) / len(batch), 3)
        for task, sample in zip(tasks, samples, strict=True):
            details = sample.details | self._measures(task, sample) | {"source_digest": digests[task.source]}
            made.append((replace(sample, seconds=seconds, details=details), task.photo))
        return made

    def _measures(self, task: Task, sample: Sample) -> Record:
        if sample.mask is None or sample.image is None:
            return {}
        shares: dict[str, list[float]] = {}
        for side, mask in enumerate((task.mask, sample.mask)):
            for class_id, share in self.classes.shares(mask).items():
                shares.setdefault(self.classes[class_id].name, [0, 0])[side] += share
        rounded = {name: [round(share, 6) for share in pair] for name, pair in shares.items()}
        return {"shares": rounded, "colours": colour_signature(sample.image)}
