"""95% intervals."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit


class Estimate(NamedTuple):
    mean: float
    margin: float  # half the width of the 95% interval

    @classmethod
    def of(cls, values: Sequence[float] | np.ndarray) -> "Estimate":
        """Student's interval for the mean of independent values. NaNs are left out."""
        known = np.asarray(values, float)[~np.isnan(values)]
        if len(known) < 2:
            return cls(float(known[0]) if len(known) else np.nan, np.inf)
        return cls(float(known.mean()), float(stdtrit(len(known) - 1, 0.975) * known.std(ddof=1) / len(known) ** 0.5))

    def __format__(self, spec: str) -> str:
        return "n/a" if np.isnan(self.mean) else f"{self.mean:{spec}} ± {self.margin:{spec.lstrip('+')}}"
