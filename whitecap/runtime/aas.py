"""Adaptive Annealing Sampling (Algorithm 2), in the paper's symbols, over a denoiser callable."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from whitecap.arrays import Floats
from whitecap.recipes.schema import Annealing
from whitecap.runtime.noise import Draw, normal
from whitecap.runtime.schedulers import Solver, Step, guide

# Latents (B, 4, h, w), embeddings (K, B, 77, width), the step and lambda to predictions (K, B, 4, h, w).
Denoise = Callable[[Floats, Floats, Step, float], Floats]


@dataclass(frozen=True)
class State:
    z: Floats  # after the step
    s: Floats | None  # (B,), as used in the step
    cod: Floats | None  # (B,); None where it was not probed


def gamma(t: float, c: Annealing) -> float:
    return min(max((c.tau2 - t) / (c.tau2 - c.tau1), 0.0), 1.0)


def control_scale(g: float, c: Annealing) -> float:
    return c.lambda_min + (c.lambda_max - c.lambda_min) * g


def discrepancy(first: Floats, second: Floats, c: Annealing) -> Floats:
    squares = np.square(first - second).reshape(len(first), -1)
    cod: Floats = np.sqrt(squares.sum(1) if c.norm == "l2" else squares.mean(1))
    return cod


def next_noise_scale(s: Floats, cod: Floats, c: Annealing) -> Floats:
    return np.clip(s + c.gain * (c.cod_target - cod), c.s_min, c.s_max)


def perturbed(
    y_p: Floats, y_u: Floats, s: Floats, seeds: Sequence[int], step: Step, c: Annealing, probe: bool
) -> list[Floats]:
    """The negative and positive embeddings, then the two probes if asked for."""

    def noise(draw: Draw) -> Floats:
        return np.stack([normal(seed, step.index, draw, y_p.shape[1:]) for seed in seeds])

    g = gamma(step.t, c)
    a = s[:, None, None] * math.sqrt(1 - g)
    y_p, y_u = math.sqrt(g) * y_p, math.sqrt(g) * y_u
    a_n = a * noise(Draw.N) if g < 1 else 0
    branches = [y_u + a_n + c.sigma_r * noise(Draw.E_U), y_p - a_n + c.sigma_r * noise(Draw.E_P)]
    return branches + [y_p + a * noise(draw) for draw in (Draw.N_1, Draw.N_2) if probe]


def sample(
    denoise: Denoise,
    z: Floats,
    y_p: Floats,
    y_u: Floats,
    seeds: Sequence[int],
    steps: Sequence[Step],
    solver: Solver,
    w: float,
    c: Annealing,
) -> Iterator[State]:
    s = np.full(len(z), c.s_start, np.float32)
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        # `s` is multiplied by sqrt(1 - gamma), so a probe matters only if the next gamma is below 1.
        probe = c.enabled and following is not None and gamma(following.t, c) < 1
        if c.enabled:
            y, lam = perturbed(y_p, y_u, s, seeds, step, c, probe), control_scale(gamma(step.t, c), c)
        else:
            y, lam = [y_u, y_p], 1.0
        negative, positive, *probes = denoise(z, np.stack(y), step, lam)
        z = solver.advance(z, guide(negative, positive, w), step)
        cod = discrepancy(probes[0], probes[1], c) if probe else None
        yield State(z, s if c.enabled else None, cod)
        if cod is not None:
            s = next_noise_scale(s, cod, c)
