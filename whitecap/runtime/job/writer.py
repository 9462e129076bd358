"""Writes a run's samples on a thread of its own, and its report at the end."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace

from whitecap.arrays import Photo
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.output import OutputFolder
from whitecap.datasets.records import Record
from whitecap.datasets.sample import Sample
from whitecap.datasets.sources import Source
from whitecap.datasets.summary import Summary
from whitecap.report.page import write_report
from whitecap.report.previews import Previews, colour_signature

Store = Callable[[Sample, Source, Photo | None], None]  # with the source's photo, already read


@contextmanager
def recording(
    output: OutputFolder,
    facts: Record,
    shards: Record,
    classes: ClassTable,
    summary: Summary,
    seconds: Callable[[], Mapping[str, float]],
) -> Iterator[Store]:
    """At most one sample waits to be written. A failure to write it is raised at the next, or at the end."""
    with output.writing(facts, shards), ThreadPoolExecutor(1) as thread:
        previews, pending = Previews(output.path, classes), list[Future[None]]()

        def write(sample: Sample, source: Source, photo: Photo | None) -> None:
            previews.add(sample, photo)
            colours = {} if sample.image is None else {"colours": colour_signature(sample.image)}
            summary.add(output.add(replace(sample, details=sample.details | colours), source).record())

        def wait() -> None:
            while pending:
                pending.pop().result()

        def store(sample: Sample, source: Source, photo: Photo | None) -> None:
            wait()
            pending.append(thread.submit(write, sample, source, photo))

        try:
            yield store
        finally:  # a run that is cut short has a report too
            wait()
            output.compact_records(keep_failed=True)
            output.add_seconds(seconds())
            write_report(output.path)
