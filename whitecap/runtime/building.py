"""Makes an engine ready for a bundle: builds what is missing, for the shapes that a run will use."""

from collections.abc import Mapping, Sequence

from whitecap.arrays import Size
from whitecap.bundle import Bundle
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
