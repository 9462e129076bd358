"""Makes an engine ready for a bundle: builds what is missing, for the shapes that a run will use."""

from collections.abc import Sequence

from whitecap.arrays import Size
from whitecap.bundle import Bundle
from whitecap.engines.graph import Profile
from whitecap.engines.networks import Networks
from whitecap.engines.selection import open_engine
from whitecap.engines.tensorrt_engine import TensorRTEngine
from whitecap.progress import Progress
from whitecap.runtime.filters import PHRASES_AT_ONCE

BRANCHES = {"generate": 4, "repaint": 2}  # the most for one sample: guidance has two, and so has AAS's probe


def profiles(bundle: Bundle, sizes: Sequence[Size], batch_size: int) -> list[Profile]:
    """One for each size. A profile that spanned sizes would cost speed and scratch memory."""
    branches = BRANCHES[bundle.manifest.recipe.method] * batch_size
    most = {"samples": batch_size, "branches": branches, "phrases": PHRASES_AT_ONCE}
    return [(dict.fromkeys(most, 1) | size._asdict(), most | size._asdict()) for size in sizes]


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
