"""One denoiser call: the segments in order, with each one's results left on the device for the next."""

from collections.abc import Iterable, Mapping

import numpy as np

from whitecap.arrays import Floats
from whitecap.engines.base import Tensor
from whitecap.engines.networks import Runner
from whitecap.runtime.schedulers import Step


def run_segments(run: Runner, segments: Iterable[str], given: Mapping[str, Tensor]) -> dict[str, Tensor]:
    tensors = dict(given)
    for name in segments:
        tensors |= run(name, **tensors)
    return tensors


class Denoiser:
    """For one batch of samples. `fixed` holds what stays the same at every step."""

    def __init__(self, run: Runner, segments: Iterable[str], **fixed: Tensor) -> None:
        self._run, self._segments, self._fixed = run, tuple(segments), fixed

    def __call__(self, latent: Floats, text: Floats, step: Step, control_scale: float = 1.0) -> Floats:
        """`text` is (branches, samples, 77, width), and the result (branches, samples, 4, h, w)."""
        branches, samples = text.shape[:2]
        given = {
            "latent": latent,
            "text": text.reshape(-1, *text.shape[2:]),
            "sample_of_branch": np.tile(np.arange(samples), branches),
            "timestep": np.array([step.timestep]),
            "control_scale": np.array([control_scale]),
        }
        prediction: Floats = run_segments(self._run, self._segments, self._fixed | given)["prediction"]
        return prediction.reshape(branches, samples, *prediction.shape[1:])
