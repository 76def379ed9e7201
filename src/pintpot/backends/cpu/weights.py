"""Tensors as the native code takes them."""

import math
from dataclasses import dataclass, field, fields
from functools import cache

import numpy as np
from numpy.typing import NDArray

from pintpot import _native
from pintpot.core.ops import FeedForward
from pintpot.core.tensor import Tensor


@dataclass(frozen=True, eq=False)
class ImportanceTensor(Tensor):
    """A tensor whose matmuls on the CPU add to its importance matrix (llama.cpp's imatrix)."""

    squares: NDArray[np.float64] = field(kw_only=True)  # [stack, columns], of its inputs, summed
    uses: NDArray[np.int64] = field(kw_only=True)  # [stack]: how many inputs

    @classmethod
    def of(cls, tensor: Tensor) -> "ImportanceTensor":
        count = math.prod(tensor.shape[:-2])
        squares, uses = np.zeros((count, tensor.shape[-1])), np.zeros(count, np.int64)
        plain = {each.name: getattr(tensor, each.name) for each in fields(Tensor)}
        return cls(**plain, squares=squares, uses=uses)


def native_weight(keeper: _native.Program | _native.HostExperts, tensor: Tensor) -> _native.Weight:
    stack = tensor.data if tensor.data.ndim == 3 else tensor.data[None]
    weight = keeper.weight(tensor.type, stack, codebook(tensor.type))
    if scales := tensor.scales:
        weight = _native.with_scales(weight, scales.values, scales.rows, scales.columns)
    if tensor.bias is not None:
        weight = _native.with_bias(weight, tensor.bias)
    if isinstance(tensor, ImportanceTensor):
        weight = _native.with_importance(weight, tensor.squares, tensor.uses)
    return weight


def native_feed_forward(
    keeper: _native.Program | _native.HostExperts, block: FeedForward
) -> _native.FeedForward:
    gate, up, down = (native_weight(keeper, tensor) for tensor in block.matrices)
    return _native.FeedForward(gate, up, down, block.glu)


@cache
def codebook(type_name: str) -> NDArray[np.int8]:
    """The entries that an IQ1 to IQ3 type's indices pick from. Other types have none."""
    if not type_name.startswith(("IQ1", "IQ2", "IQ3")) or type_name == "IQ3_S_NIBBLES":
        return np.empty(0, np.int8)
    from gguf import quants

    decoder = getattr(quants, type_name)
    decoder.init_grid()
    entries = np.array(decoder.grid, np.int8).ravel()
    if type_name == "IQ3_S":  # two entries to a byte: see native/kernels/quants/i_quants.h
        low, high = ((entries + 15) // 2).reshape(2, -1)
        return np.asarray(low | high << 4)
    return entries
