"""Holding the TurboQuant kernels to the same tolerances as the others."""

import numpy as np

from pintpot.formats import turboquant


def decode_with_levels(monkeypatch) -> None:
    """numpy then uses the kernels' int8 centroids, whose own error has its own test."""
    for name, levels in turboquant.LEVELS.items():
        centroids = np.array(levels) * turboquant.LEVEL_UNITS[name]
        monkeypatch.setitem(turboquant.CENTROIDS, name, centroids)
