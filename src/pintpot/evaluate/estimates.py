"""Figures with their error bars."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Estimate:
    value: float
    error: float  # one standard error


def mean_of(samples: NDArray[np.float64]) -> Estimate:
    spread = float(samples.std(ddof=1)) if len(samples) > 1 else math.nan
    return Estimate(float(samples.mean()), spread / math.sqrt(len(samples)))


def proportion(hits: int, tries: int) -> Estimate:
    """The error is half of Wilson's interval, which is not 0 when all or none are hits."""
    return Estimate(hits / tries, math.sqrt(hits * (tries - hits) / tries + 0.25) / (tries + 1))
