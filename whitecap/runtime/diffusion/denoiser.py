"""One denoiser call: the segments in order, with each one's results left on the device for the next."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from whitecap.arrays import CELL, Floats
from whitecap.bundle.graphs import KEY_TOKENS, POOLING, Conditioner
from whitecap.engines.base import Tensor
from whitecap.engines.graph import Graph, Shape, TensorSpec
from whitecap.engines.networks import Networks, Runner
from whitecap.runtime.diffusion.plans import Plan
from whitecap.runtime.diffusion.schedulers import Step

# The UNet's outermost way from latent to prediction. What feeds it from deeper down changes slowly.
SHALLOW = ("unet_stem", "unet_last")


def key_tokens(grid: Shape, pooled: bool) -> NDArray[np.int32]:
    """One token of each square, rather than their mean, which would blur what the queries find."""
    stride = POOLING if pooled else 1
    return np.arange(math.prod(grid), dtype=np.int32).reshape(grid)[::stride, ::stride]


def key_spec(graphs: Iterable[Graph]) -> TensorSpec | None:
    return next((graph.inputs[KEY_TOKENS] for graph in graphs if KEY_TOKENS in graph.inputs), None)


def run_segments(run: Runner, segments: Iterable[str], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = dict(given)
    for name in segments:
        tensors |= run(name, **tensors)
    return tensors


def run_conditioner(networks: Networks, conditioner: Conditioner, conditions: Floats) -> dict[str, Tensor]:
    """The results of its graphs that run once, kept on the device for every step."""
    with networks.exclusive():
        tensors = run_segments(networks, conditioner.once, {"condition": conditions})
        return {name: networks.engine.keep(tensor) for name, tensor in tensors.items() if name != "condition"}


class Denoiser:
    """For one batch of latents, step after step. `fixed` holds what stays the same throughout.

    All segments run once in each cache interval. In between, the shallow ones reuse the deep ones' features.
    """

    def __init__(self, networks: Networks, segments: Iterable[str], plan: Plan, **fixed: Tensor) -> None:
        self._networks = networks
        self._segments = tuple(segments)
        self._fixed = fixed
        self._cache_interval = plan.refresh
        self._pooled = plan.pooled
        self._keys = key_spec(networks.graphs.values())
        self._cache: dict[str, Tensor] = {}
        self._cached_branches = 0
        self._cache_age = 0  # calls

    def __call__(self, latent: Floats, text: Floats, step: Step, control_scale: float = 1.0) -> Floats:
        """`text` is (branches, samples, 77, width), and the result (branches, samples, 4, h, w)."""
        branches, samples = text.shape[:2]
        given = self._fixed | {
            "latent": latent,
            "text": text.reshape(-1, *text.shape[2:]),
            "sample_of_branch": np.tile(np.arange(samples, dtype=np.int32), branches),
            "timestep": np.array([step.timestep], np.float32),
            "control_scale": np.array([control_scale], np.float32),
        }
        if self._keys:
            grid = self._keys.shape({"key_height": CELL * latent.shape[2], "key_width": CELL * latent.shape[3]})
            given[KEY_TOKENS] = key_tokens(grid, self._pooled)
        with self._networks.exclusive():
            if branches == self._cached_branches and self._cache_age < self._cache_interval:
                tensors = run_segments(self._networks, SHALLOW, self._cache | given)
            else:
                tensors = run_segments(self._networks, self._segments, given)
                self._refill_cache(tensors, branches)
        self._cache_age += 1
        prediction: Floats = tensors["prediction"]
        return prediction.reshape(branches, samples, *prediction.shape[1:])

    def _refill_cache(self, tensors: Mapping[str, Tensor], branches: int) -> None:
        self._cache.clear()  # first, so that its buffers are used again
        self._cached_branches = branches
        self._cache_age = 0
        if self._cache_interval > 1:
            stem, last = (self._networks.graphs[name] for name in SHALLOW)
            deep = [name for name, spec in last.inputs.items() if spec.on_device and name not in stem.outputs]
            self._cache = {name: self._networks.engine.keep(tensors[name]) for name in deep}
