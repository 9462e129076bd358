"""Makes an engine ready for a bundle: builds what is missing, for the shapes that a run will use."""

from collections.abc import Mapping, Sequence

from whitecap.arrays import Size
from whitecap.bundle.graphs import CLOSE, CLOSE_LOOKS_AT_ONCE, PHRASES_AT_ONCE, POOLING, TOKENS, WHOLE
from whitecap.bundle.manifest import Bundle
from whitecap.engines.graph import Graph, Profile
from whitecap.engines.networks import Networks
from whitecap.engines.selection import open_engine
from whitecap.engines.tensorrt_cache import BuildCost
from whitecap.progress import Progress

BRANCHES = {"generate": 4, "repaint": 2}  # the most for one sample: guidance has two, and so has AAS's probe
# Freed before the UNet is loaded, as their work is done once for a whole run.
RELEASED_EARLY = {"generate": ("filter_text",), "repaint": ("filter_text", "text_encoder")}


def profiles(bundle: Bundle, sizes: Sequence[Size], batch_size: int) -> list[Profile]:
    """One for each size, and one for close looks. A profile that spanned sizes would cost speed and scratch memory."""
    branches = BRANCHES[bundle.manifest.recipe.method] * batch_size
    least = {"samples": 1, "branches": 1, "phrases": 1, "phrase_tokens": 2, "views": 1}
    most = {"samples": batch_size, "branches": branches, "phrases": PHRASES_AT_ONCE, "phrase_tokens": 77, "views": 1}
    whole, close = {"tokens": TOKENS[WHOLE]}, {"tokens": TOKENS[CLOSE]}
    by_size = [(least | whole | _sides(size, POOLING), most | whole | _sides(size, 1)) for size in sizes]
    least, most = by_size[0]
    return [*by_size, (least | close, most | close | {"views": CLOSE_LOOKS_AT_ONCE})]


def _sides(size: Size, pooling: int) -> dict[str, int]:
    return size._asdict() | {"key_height": size.height // pooling, "key_width": size.width // pooling}


def graphs_of(bundle: Bundle, int8: bool) -> list[Graph]:
    """As a plan with or without INT8 runs them."""
    manifest = bundle.manifest
    return [graph.in_int8() if int8 and graph.name in manifest.denoiser else graph for graph in manifest.graphs]


def peak_bytes(bundle: Bundle, costs: Mapping[str, BuildCost]) -> int:
    released = RELEASED_EARLY[bundle.manifest.recipe.method]
    weights = sum(cost.weight_bytes for name, cost in costs.items() if name not in released)
    return weights + max(cost.scratch_bytes for cost in costs.values())


def open_networks(bundle: Bundle, engine: str) -> Networks:
    return Networks(open_engine(engine, bundle.folder), bundle.folder, bundle.manifest.graphs)


def pending_builds(
    bundle: Bundle, networks: Networks, sizes: Sequence[Size], batch_size: int, int8: bool = False
) -> list[str]:
    if networks.engine.cache is None:
        return []
    return list(networks.engine.cache.pending(graphs_of(bundle, int8), profiles(bundle, sizes, batch_size)))


def int8_build_seconds(bundle: Bundle, networks: Networks, sizes: Sequence[Size]) -> float:
    """A guess at what is still to build. INT8 takes about three times as long as the same graphs took."""
    pending, engine = pending_builds(bundle, networks, sizes, 1, int8=True), networks.engine
    if engine.cache is None:
        return 0
    graphs = [graph for graph in bundle.manifest.graphs if graph.in_int8().label in pending]
    return 3 * sum(engine.cache.provenance(graph).cost.seconds for graph in graphs)


def build_missing(
    bundle: Bundle, networks: Networks, sizes: Sequence[Size], batch_size: int, progress: Progress, int8: bool = False
) -> None:
    if networks.engine.cache:
        wanted = profiles(bundle, sizes, batch_size)
        networks.engine.cache.build_missing(graphs_of(bundle, int8), wanted, None, progress)
