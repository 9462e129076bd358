"""Makes an engine ready for a bundle: builds what is missing, for the shapes that a run will use."""

from collections.abc import Mapping, Sequence

from whitecap.arrays import Size
from whitecap.bundle import Bundle
from whitecap.engines.diagnosis import Finding, free_bytes_for
from whitecap.engines.graph import Profile
from whitecap.engines.networks import Networks
from whitecap.engines.selection import open_engine
from whitecap.engines.tensorrt_cache import BuildCost
from whitecap.engines.tensorrt_engine import TensorRTEngine
from whitecap.progress import Progress
from whitecap.runtime.check.features import CLOSE, TOKENS, WHOLE
from whitecap.runtime.filters import PHRASES_AT_ONCE

BRANCHES = {"generate": 4, "repaint": 2}  # the most for one sample: guidance has two, and so has AAS's probe
# Freed before the UNet is loaded, as their work is done once for a whole run.
RELEASED_EARLY = {"generate": ("filter_text",), "repaint": ("filter_text", "text_encoder")}
WORKING_BYTES = {"tensorrt": 1400, "cuda": 8000, "cpu": 12000}  # for each pixel, roughly


def profiles(bundle: Bundle, sizes: Sequence[Size], batch_size: int) -> list[Profile]:
    """One for each size. A profile that spanned sizes would cost speed and scratch memory."""
    branches = BRANCHES[bundle.manifest.recipe.method] * batch_size
    most = {"samples": batch_size, "branches": branches, "phrases": PHRASES_AT_ONCE}
    least, most = dict.fromkeys(most, 1) | {"tokens": TOKENS[CLOSE]}, most | {"tokens": TOKENS[WHOLE]}
    return [(least | size._asdict(), most | size._asdict()) for size in sizes]


def peak_bytes(bundle: Bundle, costs: Mapping[str, BuildCost]) -> int:
    released = RELEASED_EARLY[bundle.manifest.recipe.method]
    weights = sum(cost.weight_bytes for name, cost in costs.items() if name not in released)
    return weights + max(cost.scratch_bytes for cost in costs.values())


def open_networks(bundle: Bundle, engine: str) -> Networks:
    return Networks(open_engine(engine, bundle.folder), bundle.folder, bundle.manifest.graphs)


def pending_builds(bundle: Bundle, networks: Networks, sizes: Sequence[Size], batch_size: int) -> list[str]:
    if not isinstance(networks.engine, TensorRTEngine):
        return []
    return list(networks.engine.cache.pending(bundle.manifest.graphs, profiles(bundle, sizes, batch_size)))


def build_missing(
    bundle: Bundle,
    networks: Networks,
    sizes: Sequence[Size],
    batch_size: int,
    progress: Progress,
    workspace_bytes: int | None = None,
) -> None:
    if isinstance(networks.engine, TensorRTEngine):  # ONNX Runtime reads the graphs as they are
        wanted = profiles(bundle, sizes, batch_size)
        networks.engine.cache.build_missing(bundle.manifest.graphs, wanted, workspace_bytes, progress)


def examine_bundle(bundle: Bundle, engine: str) -> list[Finding]:
    networks, sizes = open_networks(bundle, engine), bundle.default_sizes
    pending, graphs = pending_builds(bundle, networks, sizes, 1), bundle.manifest.graphs
    if isinstance(networks.engine, TensorRTEngine) and not pending:
        needed = peak_bytes(bundle, {graph.name: networks.engine.cache.provenance(graph).cost for graph in graphs})
    else:
        released = RELEASED_EARLY[bundle.manifest.recipe.method]
        widened = {graph.name: 2 if engine == "cpu" and graph.precision == "fp16" else 1 for graph in graphs}
        files = [(path, path.stem) for path in bundle.folder.glob("graphs/*") if path.stem not in released]
        weights = sum(path.stat().st_size * widened.get(name, 0) for path, name in files)
        needed = weights + max(size.width * size.height for size in sizes) * WORKING_BYTES[engine]
    free = free_bytes_for(engine)
    fits, room = free is None or needed <= free, "" if free is None else f", and {free / 1e9:.1f} GB is free"
    fix = "" if fits else "Stop other programs, or export at a smaller --size."
    build = f"Before leaving port: whitecap build {bundle.folder}" if pending else ""
    return [
        Finding("Bundle", f"whole; {len(pending)} engines still to build", build),
        Finding(
            "Fit", f"{'fits' if fits else 'does not fit'}: it needs about {needed / 1e9:.1f} GB{room}", fix, not fits
        ),
    ]
