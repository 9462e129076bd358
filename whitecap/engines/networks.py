"""A bundle's graphs on one engine. None is used before it has reproduced its reference outputs."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from whitecap.engines.base import Engine, Network, Tensor
from whitecap.engines.graph import Graph
from whitecap.errors import WhitecapError
from whitecap.progress import Progress, silent, track

# RMS error over the RMS of the stored output. One fp16 rounding is 0.0003, and a graph makes hundreds.
# INT8's only tells a broken engine from a coarse one. Whether it is too coarse is for `tune` to say.
TOLERANCE = {"fp16": 0.02, "fp32": 0.001, "int8": 0.15}


class Runner(Protocol):
    def __call__(self, name: str, /, **tensors: Tensor) -> dict[str, Tensor]:
        """Run the graph `name` on those of `tensors` that it takes."""


class Networks:
    """Any thread may call it. One at a time is on the device."""

    def __init__(self, engine: Engine, folder: Path, graphs: Iterable[Graph]) -> None:
        self.engine = engine
        self.graphs = {graph.name: graph for graph in graphs}
        self.seconds: Counter[str] = Counter()  # waited on each graph; a GPU's fall on the last
        self._before_call: Callable[[str], None] = lambda name: None
        self._folder = folder
        self._loaded: dict[str, Network] = {}
        self._in_int8: frozenset[str] = frozenset()
        self._device = threading.RLock()
        self._thread = threading.local()

    def __call__(self, name: str, /, **tensors: Tensor) -> dict[str, Tensor]:
        if name not in self._loaded:
            self.load([name])
        graph = self.graphs[name]
        inputs = _typed(graph, tensors)
        with nullcontext() if self.engine.can_overlap(graph) else self.exclusive():
            self._before_call(name)
            start = time.perf_counter()
            outputs = self._loaded[name](inputs)
            self.seconds.update({name: time.perf_counter() - start})
        return outputs

    @contextmanager
    def before_each_call(self, hook: Callable[[str], None]) -> Iterator[None]:
        """`hook` gets the graph's name. It may raise, to stop the calling thread."""
        earlier, self._before_call = self._before_call, hook
        try:
            yield
        finally:
            self._before_call = earlier

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        """For a chain of graphs: another thread's call would overwrite the results that wait on the device."""
        asked = time.monotonic()
        with self._device:
            self._thread.queued = getattr(self._thread, "queued", 0.0) + time.monotonic() - asked
            yield

    def thread_clock(self) -> float:
        """In seconds. It stands still while this thread waits for others to leave the device."""
        return time.monotonic() - getattr(self._thread, "queued", 0.0)

    def load(self, names: Iterable[str], progress: Progress = silent) -> None:
        with self.exclusive():
            missing = [name for name in names if name not in self._loaded]
            for name in track(missing, "Loading and verifying", progress):
                graph = self.graphs[name].in_int8() if name in self._in_int8 else self.graphs[name]
                network = self.engine.load(graph)
                self._replay(graph, network)
                self._loaded[name] = network

    def verify(self, names: Sequence[str], progress: Progress) -> None:
        """One at a time, keeping none."""
        for name in track(names, "Verifying", progress):
            self.load([name])
            self.release(name)

    def use_int8_for(self, names: Iterable[str]) -> None:
        """And for no other graph. Those that change are freed, so no weight is ever loaded twice."""
        wanted = frozenset(names)
        self.release(*wanted ^ self._in_int8)
        self._in_int8 = wanted

    def release(self, *names: str) -> None:
        """Free these graphs' memory. A later call loads them again."""
        for name in names:
            self._loaded.pop(name, None)

    def _replay(self, graph: Graph, network: Network) -> None:
        with np.load(self._folder / graph.reference_file) as reference:
            outputs = network(_typed(graph, reference))
            for name in graph.outputs:
                fault = mismatch(self.engine.fetch(outputs[name]), reference[name], TOLERANCE[graph.precision])
                if fault:
                    way_out = "a plan without +int8" if graph.precision == "int8" else "export with --precision fp32"
                    raise WhitecapError(
                        f"The {self.engine.name} engine for '{graph.label}' on {self.engine.device} "
                        f"does not reproduce the bundle's stored outputs: '{name}' {fault}. "
                        f"It will not be used. Try another --engine, or {way_out}."
                    )


def mismatch(found: NDArray[Any], wanted: NDArray[Any], tolerance: float) -> str | None:
    """How `found` falls short of `wanted`, or None."""
    if found.shape != wanted.shape:
        return f"has the shape {found.shape}, not {wanted.shape}"
    if not np.isfinite(found).all():
        return "is not finite"
    reference = wanted.astype(np.float64)
    # The floor lets an output of all zeros, as an untrained ControlNet gives, be compared.
    error = np.sqrt(np.mean((found - reference) ** 2) / max(np.mean(reference**2), 1e-8))
    return None if error <= tolerance else f"is off by {error:.2%}, where {tolerance:.2%} is allowed"


def _typed(graph: Graph, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: np.ascontiguousarray(tensor, spec.dtype) if isinstance(tensor := tensors[name], np.ndarray) else tensor
        for name, spec in graph.inputs.items()
    }
