"""Where a run's time went."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

MAKING = "Python between the networks"
STAGE_OF_GRAPH = {"text": "text", "vae": "VAE", "filter": "check", "checker": "check"}  # by its name's first word


class StageClock:
    def __init__(self) -> None:
        self._seconds: defaultdict[str, float] = defaultdict(float)

    @contextmanager
    def timing(self, stage: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._seconds[stage] += time.perf_counter() - start

    def by_stage(self, graph_seconds: Mapping[str, float]) -> dict[str, float]:
        """`graph_seconds` were spent within the stage MAKING, and are taken out of it."""
        seconds = self._seconds.copy()
        for graph, spent in graph_seconds.items():
            seconds[STAGE_OF_GRAPH.get(graph.partition("_")[0], "denoiser")] += spent
            seconds[MAKING] -= spent
        return dict(seconds)
