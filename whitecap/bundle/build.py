"""`build`: makes a bundle ready for this device or another, and says what that cost."""

from dataclasses import dataclass

from whitecap.arrays import Size
from whitecap.bundle.engines import graphs_of, open_networks, peak_bytes, profiles
from whitecap.bundle.manifest import Bundle
from whitecap.engines.graph import Graph
from whitecap.engines.selection import cache_for_target
from whitecap.engines.tensorrt_cache import BuildCost, EngineCache
from whitecap.errors import WhitecapError
from whitecap.progress import Progress


@dataclass(frozen=True)
class Build:
    engine: str
    device: str
    verified: bool  # False for engines that were built for a GPU elsewhere
    costs: dict[str, BuildCost]  # for each graph; TensorRT's only
    peak_bytes: int  # of device memory for weights and scratch; 0 where not known


@dataclass(frozen=True)
class Builder:
    bundle: Bundle
    sizes: list[Size]
    batch_size: int
    workspace_bytes: int | None
    int8: bool  # as well

    def for_target(self, target: str, progress: Progress) -> Build:
        cache = cache_for_target(self.bundle.folder, target)
        return Build("tensorrt", f"{cache.target} ({cache.version})", False, *self._build(cache, progress))

    def here(self, engine_name: str, progress: Progress) -> Build:
        networks, denoiser = open_networks(self.bundle, engine_name), self.bundle.manifest.denoiser
        engine = networks.engine
        if self.int8 and not engine.has_int8:
            raise WhitecapError(f"The {engine.name} engine has no INT8. Drop --int8, or use tensorrt.")
        costs = self._build(engine.cache, progress) if engine.cache else ({}, 0)
        networks.verify(list(networks.graphs), progress)
        if self.int8:
            networks.use_int8_for(denoiser)
            networks.verify(denoiser, progress)
        return Build(engine.name, engine.device, True, *costs)

    def _build(self, cache: EngineCache, progress: Progress) -> tuple[dict[str, BuildCost], int]:
        """Each engine's cost, and the peak of device memory. A plan loads one precision or the other."""

        def costs(graphs: list[Graph]) -> dict[str, BuildCost]:
            cache.build_missing(graphs, wanted, self.workspace_bytes, progress)
            return {graph.label: cache.provenance(graph).cost for graph in graphs}

        wanted = profiles(self.bundle, self.sizes, self.batch_size)
        plain = costs(graphs_of(self.bundle, int8=False))
        in_int8 = costs(graphs_of(self.bundle, int8=True)) if self.int8 else plain
        return plain | in_int8, max(peak_bytes(self.bundle, plain), peak_bytes(self.bundle, in_int8))
