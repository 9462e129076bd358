"""What a run asks of either method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from whitecap.arrays import Mask, Photo, Size
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.sample import Sample, sample_name
from whitecap.datasets.sources import Source
from whitecap.engines.networks import Networks
from whitecap.progress import Progress
from whitecap.runtime.noise import sample_seed

Advance = Callable[[float], None]  # the share of the present batch that is done


def part_of(advance: Advance, done: int, size: int, total: int) -> Advance:
    """For work that makes up `size` of `total` units, after `done` others."""
    return lambda share: advance((done + share * size) / total)


@dataclass(frozen=True)
class Task:
    """One sample to make."""

    source: str
    mask: Mask
    photo: Photo | None
    variant: int
    run_seed: int
    attempt: int = 0

    @property
    def seed(self) -> int:
        return sample_seed(self.run_seed, self.source, self.variant, self.attempt)

    def sample(self, **fields: Any) -> Sample:
        return Sample(sample_name(self.source, self.variant), self.source, self.variant, self.seed, **fields)

    def skipped(self, reason: str) -> Sample:
        return self.sample(status="rejected", reason=f"skipped: {reason}", details={"skipped": True})


class Method(Protocol):
    classes: ClassTable  # the output's
    judges: dict[str, str]  # for each class whose pixels are new: "head", "filter" or "none"

    def size_for(self, source: Size) -> Size:
        """The size at which the networks work on such a source."""

    def admit(self, source: Source, class_ids: frozenset[int]) -> None:
        """Raises if the settings cannot serve this source. It needs no engine."""

    def start(self, networks: Networks, progress: Progress) -> list[str]:
        """Does the work that all samples share. Returns the graphs that `make` will need."""

    def make(self, tasks: Sequence[Task], advance: Advance) -> list[Sample]:
        """The tasks are of one size."""
