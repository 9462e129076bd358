"""One made sample, and its line in samples.jsonl."""

import hashlib
import re
from dataclasses import dataclass, field, replace
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from whitecap.arrays import Mask, Photo
from whitecap.datasets.records import Record

Status = Literal["kept", "rejected", "failed"]


class Rejected(NamedTuple):
    image: Photo
    mask: Mask
    reason: str


@dataclass(frozen=True)
class Sample:
    name: str
    source: str
    variant: int
    seed: int
    status: Status = "kept"
    reason: str | None = None
    prompt: str | None = None
    plan: str = "exact"
    seconds: float = 0.0
    scores: dict[str, float] = field(default_factory=dict)
    details: Record = field(default_factory=dict)  # the method's own record fields
    image: Photo | None = None  # only a kept sample has an image and a mask
    mask: Mask | None = None
    condition: Photo | None = None
    rejected: tuple[Rejected, ...] = ()  # pictures that the check refused on the way

    def failed(self, reason: str) -> "Sample":
        return replace(self, status="failed", reason=reason, image=None, mask=None)

    def record(self) -> Record:
        fields = ("name", "source", "variant", "status", "reason", "seed", "prompt", "plan", "seconds", "scores")
        return {name: getattr(self, name) for name in fields} | self.details


def sample_name(source: str, variant: int) -> str:
    """The hash keeps apart sources whose stems agree, or differ only in case or punctuation."""
    stem = re.sub(r"[^A-Za-z0-9_]+", "-", PurePosixPath(source).stem)[:80].strip("-") or "sample"
    digest = hashlib.sha256(source.encode(errors="surrogateescape")).hexdigest()
    return f"{stem}-{digest[:12]}-{variant:03d}"
