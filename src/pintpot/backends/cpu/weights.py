"""Tensors as the native code takes them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, fields

import numpy as np
from numpy.typing import NDArray

from pintpot import _native
from pintpot.core.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Observed(Tensor):
    """Each product with it on the CPU adds to its importance matrix. A matrix is a stack of one."""

    squares: NDArray[np.float64] = field(kw_only=True)  # [stack, columns], of its inputs, summed
    uses: NDArray[np.int64] = field(kw_only=True)  # [stack]: how many inputs


def observed(tensor: Tensor) -> Observed:
    count = math.prod(tensor.shape[:-2])
    squares, uses = np.zeros((count, tensor.shape[-1])), np.zeros(count, np.int64)
    plain = {each.name: getattr(tensor, each.name) for each in fields(Tensor)}
    return Observed(**plain, squares=squares, uses=uses)


def completed(weight: _native.Weight, tensor: Tensor) -> _native.Weight:
    """`weight` has the tensor's bytes. The result has all that goes with them too."""
    if scales := tensor.scales:
        weight = _native.scaled(weight, scales.values, scales.rows, scales.columns)
    if isinstance(tensor, Observed):
        weight = _native.observed(weight, tensor.squares, tensor.uses)
    return weight
