"""What a run asks of either method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from whitecap.arrays import Mask, Photo, Size
from whitecap.datasets.sample import Sample, sample_name
from whitecap.datasets.sources import Source
from whitecap.progress import Progress
from whitecap.runtime.diffusion.noise import sample_seed
from whitecap.runtime.diffusion.plans import Schedule

Prepared = TypeVar("Prepared")
Advance = Callable[[float], None]  # takes the share of some work that is done, and may raise to end that work


def part_of(advance: Advance, done: float, size: float, total: float = 1) -> Advance:
    """For work that makes up `size` of `total` units, after `done` others."""
    return lambda share: advance((done + share * size) / total)


def unwatched(share: float) -> None:
    """For work whose progress nobody follows."""


@dataclass(frozen=True)
class Request:
    """One sample to make, with its source's pixels."""

    source: Source
    mask: Mask
    photo: Photo | None
    variant: int
    run_seed: int
    weather: str | None = None

    def seed(self, attempt: int = 0) -> int:
        return sample_seed(self.run_seed, self.source.name, self.variant, attempt)

    def sample(self, attempt: int = 0, **fields: Any) -> Sample:
        name = sample_name(self.source.name, self.variant)
        return Sample(name, self.source.name, self.variant, self.seed(attempt), **fields)

    def skipped(self, reason: str) -> Sample:
        return self.sample(status="rejected", reason=f"skipped: {reason}", details={"skipped": True})


class Pipeline(Protocol[Prepared]):
    """Several threads use one at the same time, each for its own samples."""

    attempts: int  # the most for one sample
    weathers: list[str]  # that a request may name

    def size_for(self, source: Size) -> Size:
        """The size at which the networks work on such a source."""

    def validate(self, class_ids: frozenset[int]) -> None:
        """Raises if the settings cannot serve a mask with these classes. It runs no network."""

    def start(self, progress: Progress) -> list[str]:
        """Does the work that all samples share. Returns the graphs that they need, decoders aside."""

    def prepare(self, request: Request) -> Prepared | Sample:
        """What all attempts at one sample share. It is already the sample where there is nothing to make."""

    def attempt(self, batch: Sequence[Prepared], number: int, schedule: Schedule, advance: Advance) -> list[Sample]:
        """Samples, composites and checks. The batch is of one size."""

    def after(self, rejected: Sample, sample: Sample) -> Sample:
        """`sample`, with the history of the attempts before it."""
