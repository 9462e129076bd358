"""The noise schedule that a checkpoint was trained on."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from whitecap.arrays import Floats


class NoiseSchedule(BaseModel):
    """The fields of a checkpoint's scheduler config that sampling needs, with diffusers' defaults."""

    num_train_timesteps: int = 1000
    beta_start: float = 0.0001
    beta_end: float = 0.02
    beta_schedule: Literal["linear", "scaled_linear"] = "linear"
    prediction_type: Literal["epsilon", "v_prediction"] = "epsilon"
    timestep_spacing: Literal["leading", "linspace", "trailing"] | None = None
    steps_offset: int = 0
    set_alpha_to_one: bool = True
    trained_betas: None = None
    rescale_betas_zero_snr: Literal[False] = False

    def alpha_bar(self) -> Floats:
        power = 2 if self.beta_schedule == "scaled_linear" else 1
        ends = self.beta_start ** (1 / power), self.beta_end ** (1 / power)
        return np.cumprod(1 - np.linspace(*ends, self.num_train_timesteps, dtype=np.float64) ** power)
