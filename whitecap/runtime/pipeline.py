"""What a run asks of either method."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from whitecap.arrays import Mask, Photo, Size
from whitecap.datasets.classes import ClassTable
from whitecap.datasets.sample import Sample, sample_name
from whitecap.engines.networks import Networks
from whitecap.progress import Progress
from whitecap.runtime.diffusion.noise import sample_seed
from whitecap.runtime.diffusion.plans import Schedule

Work = TypeVar("Work")


@dataclass(frozen=True)
class Pace:
    """How a method stays in touch with the run's clock. `advance` may raise, to end the batch."""

    advance: Callable[[float], None] = lambda share: None  # the share of the batch that is done
    may_retry: Callable[[], bool] = lambda: True

    def part(self, done: float, size: float, total: float = 1) -> "Pace":
        """For work that makes up `size` of `total` units, after `done` others."""
        return Pace(lambda share: self.advance((done + share * size) / total), self.may_retry)


@dataclass(frozen=True)
class Request:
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


class Pipeline(Protocol[Work]):
    classes: ClassTable  # the output's
    judges: dict[str, str]  # for each class whose pixels are new: "head", "filter" or "none"

    def size_for(self, source: Size) -> Size:
        """The size at which the networks work on such a source."""

    def validate(self, class_ids: frozenset[int]) -> None:
        """Raises if the settings cannot serve a mask with these classes. It needs no engine."""

    def start(self, networks: Networks, progress: Progress) -> list[str]:
        """Does the work that all samples share. Returns the graphs that `make` needs, decoders aside."""

    def prepare(self, task: Request) -> Work | Sample:
        """All that needs no network, so another thread can do it. A sample, if there is nothing to make."""

    def make(self, batch: Sequence[Work], schedule: Schedule, pace: Pace) -> list[Sample]:
        """The batch is of one size."""
