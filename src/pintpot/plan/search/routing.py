"""Predicts how a trained router spreads tokens over its experts; see docs/internals/routing.md.

An expert's logit is taken to be its standing in the text at hand plus the token's own noise, both
Gaussian, and a token uses the experts whose logits pass a threshold. So one number describes
routers that use any share of their experts. Every argument named a share is of all the experts.
"""

import math
from functools import cache
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray

SKEW = 0.6
"""The correlation of standing and logit. Granite fits 0.63, and others' reports on Qwen3.6 0.58."""

_RANKS = 1024


def hit_rate(cached_share: float, used_share: float) -> float:
    """Of a cache that holds the favourites."""
    uses = np.r_[0, _chances(used_share, SKEW).cumsum()]
    return float(np.interp(cached_share * _RANKS, np.arange(uses.size), uses / uses[-1]))


def touched_share(tokens: int, used_share: float, skew: float = SKEW) -> float:
    """What at least one of a step's tokens uses. A `skew` of 0 is an even router."""
    chances = _chances(used_share, skew)
    return float(np.mean(1 - (1 - chances) ** tokens) * used_share / chances.mean())


@cache
def _chances(used_share: float, skew: float) -> NDArray[np.float64]:
    """That a token uses an expert, from the favourite down."""
    if used_share == 1:
        return np.ones(_RANKS)
    unit = NormalDist()
    noise = NormalDist(-unit.inv_cdf(used_share), math.sqrt(1 - skew**2))
    standings = (unit.inv_cdf(1 - (rank + 0.5) / _RANKS) for rank in range(_RANKS))
    return np.array([noise.cdf(skew * standing) for standing in standings])
