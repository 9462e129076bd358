"""Totals over sample records."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

import numpy as np

from whitecap.datasets.records import Record, status_of


@dataclass
class Summary:
    statuses: Counter[str] = field(default_factory=Counter)  # kept, rejected, skipped, failed, vetoed, withdrawn
    objects: Counter[str] = field(default_factory=Counter)  # drawn, pasted, ignored, placed
    sizes: Counter[str] = field(default_factory=Counter)  # of the kept samples
    weathers: Counter[str] = field(default_factory=Counter)  # likewise
    weathers_drawn: Counter[str] = field(default_factory=Counter)  # of all samples that were drawn
    obstacles: list[list[int]] = field(default_factory=list)  # of each size: in kept samples' sources, and in them
    obstacle_samples: int = 0  # that those are counted in. Older formats do not record them
    causes: Counter[str] = field(default_factory=Counter)  # of rejections; in repainting, of each candidate's
    _styles_drawn: Counter[str] = field(default_factory=Counter)
    _styles_rejected: Counter[str] = field(default_factory=Counter)
    cut_short: int = 0  # rejected samples whose further attempts were skipped for time
    first_failure: str | None = None
    _sums: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(lambda: [0.0, 0.0]))

    def add(self, record: Record) -> None:
        self.statuses[status_of(record)] += 1
        self.weathers_drawn.update(filter(None, [record.get("weather")]))
        self.cut_short += "attempts_left" in record
        last = [] if record["status"] == "failed" else [record]
        for attempt in [*record.get("earlier", []), *last]:
            self._styles_drawn.update(attempt.get("styles", []))
            self._styles_rejected.update(attempt.get("styles", []) if attempt["reason"] else [])
        if record["status"] == "failed":
            self.first_failure = self.first_failure or record["reason"]
        elif record["status"] == "rejected" and not record.get("skipped"):
            self.causes.update(one["reason"].partition(":")[0] for one in record.get("candidates", [record]))
        elif record["status"] == "kept":
            self.sizes.update(filter(None, [record.get("size")]))
            self.weathers.update(filter(None, [record.get("weather")]))
            self.objects.update(record.get("objects", {}))
            if "obstacle_sizes" in record:
                self.obstacles = np.add(self.obstacles or 0, record["obstacle_sizes"]).tolist()
                self.obstacle_samples += 1
            for name, (before, after) in record["shares"].items():
                self._sums[name][0] += before
                self._sums[name][1] += after

    def shares(self) -> dict[str, tuple[float, float]]:
        """Each class's share of pixels in the kept samples' sources, and in those samples."""
        kept = self.statuses["kept"]
        return {name: (before / kept, after / kept) for name, (before, after) in self._sums.items()}

    def style_rejections(self) -> list[tuple[str, int, int]]:
        """Each style phrase, how often it was rejected, and how often drawn. The worst come first."""
        rows = [(style, self._styles_rejected[style], drawn) for style, drawn in self._styles_drawn.items()]
        return sorted(rows, key=lambda row: (-row[1] / (row[2] + 2), row[0]))  # + 2: one of one says little
