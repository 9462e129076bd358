"""The TensorRT engines in a bundle: which are current, and building those that are not."""

import subprocess
import sys
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import BaseModel, ValidationError

from whitecap.engines.graph import Graph, Profile, Shape
from whitecap.engines.tensorrt_library import RTX
from whitecap.errors import WhitecapError
from whitecap.files import sha256_of, write_whole
from whitecap.progress import Progress, log, track

ShapeRange = tuple[dict[str, Shape], dict[str, Shape]]  # each input's least and greatest shape


class BuildJob(BaseModel):
    library: str
    target: str
    onnx_file: Path
    engine_file: Path
    profiles: list[ShapeRange]
    workspace_bytes: int | None
    int8: bool = False


class BuildCost(BaseModel):
    weight_bytes: int
    scratch_bytes: int
    peak_host_bytes: int
    seconds: float


class Provenance(BaseModel):
    version: str
    device: str
    graph_digest: str
    engine_digest: str
    profiles: list[ShapeRange]
    cost: BuildCost


class EngineCache:
    def __init__(self, bundle_folder: Path, trt: Any, target: str, gpu: str) -> None:
        self.trt, self.target = trt, target
        self.version = f"{trt.__name__} {trt.__version__}"
        self.folder = bundle_folder / "engines" / f"{trt.__name__}-{trt.__version__}-{target}"
        self._bundle_folder = bundle_folder
        # TensorRT times its kernels on one model of GPU. TensorRT-RTX serves a whole generation.
        self._device = target if trt.__name__ == RTX else gpu

    def engine_file(self, graph: Graph) -> Path:
        return self.folder / f"{graph.label}.engine"

    def provenance(self, graph: Graph) -> Provenance:
        return Provenance.model_validate_json(self._provenance_file(graph).read_bytes())

    def profiles(self, graph: Graph) -> list[ShapeRange]:
        return self.provenance(graph).profiles

    def pending(self, graphs: Sequence[Graph], profiles: Sequence[Profile]) -> dict[str, list[ShapeRange]]:
        """For each graph whose engine is missing, stale or too narrow, the profiles to build."""
        pending = {}
        for graph in graphs:
            built = self._current_profiles(graph)
            wanted = [
                (graph.input_shapes(least), graph.input_shapes(most))
                for least, most in [(graph.proof_extents, graph.proof_extents), *profiles]
            ]
            merged = list(built)
            for profile in wanted:
                if not any(_covers(other, profile) for other in merged):
                    merged = [*(other for other in merged if not _covers(profile, other)), profile]
            if merged != built:
                pending[graph.label] = merged
        return pending

    def build_missing(
        self, graphs: Sequence[Graph], profiles: Sequence[Profile], workspace_bytes: int | None, progress: Progress
    ) -> None:
        if not self.pending(graphs, profiles):
            return
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".lock"):  # jobs that share a bundle build it once
            pending = self.pending(graphs, profiles)
            for graph in track([g for g in graphs if g.label in pending], "Building engines", progress):
                if is_damaged(self.engine_file(graph)):
                    log.warning("%s is damaged, so it is built again.", self.engine_file(graph))
                self._build(graph, pending[graph.label], workspace_bytes)

    def _provenance_file(self, graph: Graph) -> Path:
        return self.engine_file(graph).with_suffix(".json")

    def _current_profiles(self, graph: Graph) -> list[ShapeRange]:
        try:
            stored, status = self.provenance(graph), self.engine_file(graph).stat()
            engine_digest = _digest(self.engine_file(graph), status.st_ino, status.st_ctime_ns)
        except (FileNotFoundError, ValidationError):
            return []
        found = (stored.version, stored.device, stored.graph_digest, stored.engine_digest)
        return stored.profiles if found == (self.version, self._device, graph.digest, engine_digest) else []

    def _build(self, graph: Graph, profiles: list[ShapeRange], workspace_bytes: int | None) -> None:
        job = BuildJob(
            library=self.trt.__name__,
            target=self.target,
            onnx_file=self._bundle_folder / graph.onnx_file,
            engine_file=self.engine_file(graph),
            profiles=profiles,
            workspace_bytes=workspace_bytes,
            int8=graph.precision == "int8",
        )
        # A process of its own gives all of the builder's memory back before the next build starts.
        start = f"import sys; sys.path = {sys.path!r}; from whitecap.engines.tensorrt_builder import main; main()"
        child = subprocess.run(
            [sys.executable, "-c", start], input=job.model_dump_json(), capture_output=True, text=True, check=False
        )
        if child.returncode:
            reason = child.stderr.strip().rpartition("\n")[2]
            killed = "The builder was killed, probably for memory. Add swap, or pass --max-memory."
            raise WhitecapError(f"Building '{graph.label}' failed. {killed if child.returncode == -9 else reason}")
        provenance = Provenance(
            version=self.version,
            device=self._device,
            graph_digest=graph.digest,
            engine_digest=sha256_of(job.engine_file),
            profiles=profiles,
            cost=BuildCost.model_validate_json(child.stdout.splitlines()[-1]),
        )
        write_whole(self._provenance_file(graph), provenance.model_dump_json().encode())


def is_damaged(engine_file: Path) -> bool:
    """Whether an engine that was built no longer matches its provenance, or that cannot be read."""
    try:
        stored = Provenance.model_validate_json(engine_file.with_suffix(".json").read_bytes())
        status = engine_file.stat()
    except FileNotFoundError:
        return False
    except ValidationError:
        return True
    return stored.engine_digest != _digest(engine_file, status.st_ino, status.st_ctime_ns)


@lru_cache
def _digest(path: Path, *version: int) -> str:
    """Gigabytes, so hashed once for each version of the file."""
    return sha256_of(path)


def _covers(outer: ShapeRange, inner: ShapeRange) -> bool:
    return all(
        a <= b and c <= d
        for name in outer[0]
        for a, b, c, d in zip(outer[0][name], inner[0][name], inner[1][name], outer[1][name], strict=True)
    )
