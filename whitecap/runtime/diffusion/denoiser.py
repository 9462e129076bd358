"""One denoiser call: the segments in order, with each one's results left on the device for the next."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import NDArray

from whitecap.arrays import CELL, Floats
from whitecap.engines.base import Tensor
from whitecap.engines.graph import Graph, Shape, TensorSpec
from whitecap.engines.networks import Networks, Runner
from whitecap.runtime.diffusion.plans import Plan
from whitecap.runtime.diffusion.schedulers import Step

# The UNet's outermost way from latent to prediction. What feeds it from deeper down changes slowly.
SHALLOW = ("unet_stem", "unet_last")
KEY_TOKENS = "key_tokens"  # an input that bundles of format 1 lack
POOLING = 2  # along each side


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


class Denoiser:
    """For one batch of latents, step after step. `fixed` holds what stays the same throughout.

    All segments run at every `plan.refresh`-th call, and in between only the shallow ones. If other
    denoisers take turns with this one, it must be `interleaved`: they overwrite the device's buffers.
    """

    def __init__(
        self, networks: Networks, segments: Iterable[str], plan: Plan, interleaved: bool = False, **fixed: Tensor
    ) -> None:
        self._networks, self._segments, self._fixed = networks, tuple(segments), fixed
        self._refresh, self._pooled, self._interleaved = plan.refresh, plan.pooled, interleaved
        self._keys = key_spec(networks.graphs.values())
        self._deep: dict[str, Tensor] = {}
        self._rows = self._age = 0  # of the deep features: branches, and calls served

    def __call__(self, latent: Floats, text: Floats, step: Step, control_scale: float = 1.0) -> Floats:
        """`text` is (branches, samples, 77, width), and the result (branches, samples, 4, h, w)."""
        branches, samples = text.shape[:2]
        given = self._fixed | {
            "latent": latent,
            "text": text.reshape(-1, *text.shape[2:]),
            "sample_of_branch": np.tile(np.arange(samples), branches),
            "timestep": np.array([step.timestep]),
            "control_scale": np.array([control_scale]),
        }
        if self._keys:
            grid = self._keys.shape({"key_height": CELL * latent.shape[2], "key_width": CELL * latent.shape[3]})
            given[KEY_TOKENS] = key_tokens(grid, self._pooled)
        if branches == self._rows and self._age < self._refresh:
            tensors = run_segments(self._networks, SHALLOW, self._deep | given)
        else:
            tensors = run_segments(self._networks, self._segments, given)
            self._deep, self._rows, self._age = self._reusable(tensors) if self._refresh > 1 else {}, branches, 0
        self._age += 1
        prediction: Floats = tensors["prediction"]
        return prediction.reshape(branches, samples, *prediction.shape[1:])

    def _reusable(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        stem, last = (self._networks.graphs[name] for name in SHALLOW)
        names = [name for name, spec in last.inputs.items() if spec.on_device and name not in stem.outputs]
        return {
            name: self._networks.engine.fetch(tensors[name]) if self._interleaved else tensors[name] for name in names
        }
