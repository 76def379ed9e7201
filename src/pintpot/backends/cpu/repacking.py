"""Copies of weights in forms that the CPU reads faster. Every weight keeps its value."""

import mmap
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pintpot import _native
from pintpot.backends.cpu.weights import codebook
from pintpot.core.tensor import Tensor
from pintpot.errors import SettingsError
from pintpot.formats.files import release_pages
from pintpot.formats.quants import IQ3_S_NIBBLES, QUANT_TYPES

_STORED_BYTES, _NIBBLES_BYTES = QUANT_TYPES["IQ3_S"].block_bytes, IQ3_S_NIBBLES.block_bytes


def repack_iq3_s(tensors: Iterable[Tensor], threads: int) -> dict[str, Tensor]:
    """IQ3_S with its codebook looked up: a fifth larger, and nearly three times as fast."""
    with ThreadPoolExecutor(threads) as pool:
        return {each.name: _repacked(each, pool) for each in tensors if each.type == "IQ3_S"}


def repack_routers(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """Routers are trained as BF16 and stored as F32, so half of their bytes are usually zeros."""
    narrowed = {}
    for tensor in tensors:
        if tensor.type == "F32" and tensor.name.endswith(".ffn_gate_inp.weight"):
            halves = tensor.data.view("<u2")
            if not halves[..., ::2].any():
                data = np.ascontiguousarray(halves[..., 1::2]).view(np.uint8)
                narrowed[tensor.name] = replace(tensor, type="BF16", data=data)
                release_pages(tensor.data)
    return narrowed


def _repacked(tensor: Tensor, pool: ThreadPoolExecutor) -> Tensor:
    stack = tensor.data if tensor.data.ndim == 3 else tensor.data[None]
    row_bytes = stack.shape[-1] // _STORED_BYTES * _NIBBLES_BYTES
    copy = _allocate(stack.shape[0] * stack.shape[1] * row_bytes).reshape(*stack.shape[:2], -1)
    grid = codebook("IQ3_S")
    list(pool.map(lambda old, new: _native.repack_iq3_s(old, grid, new), stack, copy))
    release_pages(tensor.data)
    return replace(tensor, type="IQ3_S_NIBBLES", data=copy.reshape(*tensor.shape[:-1], -1))


def _allocate(size: int) -> NDArray[np.uint8]:
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except OSError:
        raise SettingsError(
            "The system refused the memory for repacked weights. Add --no-repack, or raise this "
            "process's memory limit (ulimit -v)."
        ) from None
    with suppress(AttributeError, OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(memory, np.uint8)
