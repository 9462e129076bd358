"""Encodes samples on the threads that made them, stores them in order, and writes the report at the end."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from whitecap.datasets.classes import ClassTable
from whitecap.datasets.output import Files
from whitecap.datasets.records import Record
from whitecap.datasets.sample import Sample
from whitecap.datasets.summary import Summary
from whitecap.report.page import write_report
from whitecap.report.previews import Previews, colour_signature
from whitecap.runtime.job.maker import Input
from whitecap.runtime.job.run_folder import RunFolder

HOST = "host, overlapping the networks"
STAGE_OF_GRAPH = {"text": "text", "vae": "VAE", "filter": "check", "checker": "check"}  # by its name's first word


@dataclass(frozen=True)
class Encoded:
    sample: Sample
    files: Files = field(default_factory=dict)
    previews: list[Record] = field(default_factory=list)


class SampleWriter:
    """Without an output folder it only counts."""

    def __init__(self, folder: RunFolder | None, classes: ClassTable) -> None:
        self.folder = folder
        self.summary = Summary()  # of the samples made so far, without those of an earlier run
        self.seconds: Counter[str] = Counter()  # by stage
        self._previews = Previews(folder.output.path, classes) if folder else None

    @contextmanager
    def writing(self, facts: Record, graph_seconds: Mapping[str, float]) -> Iterator[None]:
        if self.folder is None:
            yield
            return
        with self.folder.writing(facts):
            try:
                yield
            finally:  # a run that is cut short has a report too
                self.folder.output.add_seconds(self._seconds_by_stage(graph_seconds))
                write_report(self.folder.output.path)

    def encode(self, sample: Sample, given: Input) -> Encoded:
        if self.folder is None or self._previews is None:
            return Encoded(sample)
        details = self.folder.details_of(sample, given)
        if sample.image is not None:
            details["colours"] = colour_signature(sample.image)
        sample = replace(sample, details=sample.details | details)
        files = self.folder.output.files_of(sample, given.source)
        return Encoded(sample, files, self._previews.render(sample, given.photo))

    def store(self, encoded: Encoded) -> Sample:
        """Returns the sample as it was recorded. From then on its arrays are the caller's."""
        sample = encoded.sample
        if self.folder and self._previews:
            start = time.perf_counter()
            self._previews.add(encoded.previews)
            self.folder.changes.index.store()  # before any record that relies on it
            sample = self.folder.output.add(sample, encoded.files)
            self.seconds.update({"disk": time.perf_counter() - start, HOST: sample.seconds})
        self.summary.add(sample.record())
        return sample

    def _seconds_by_stage(self, graph_seconds: Mapping[str, float]) -> dict[str, float]:
        """A sample's seconds include its graphs', which are taken out of the host's."""
        seconds: dict[str, float] = dict(self.seconds)
        for graph, spent in graph_seconds.items():
            stage = STAGE_OF_GRAPH.get(graph.partition("_")[0], "denoiser")
            seconds[stage] = seconds.get(stage, 0) + spent
            seconds[HOST] = max(seconds.get(HOST, 0) - spent, 0)
        return seconds
