"""Drives Triton's interpreter with plain addresses, and teaches it our inline PTX.

This leans on the interpreter's private parts, which is one reason why Triton's version is pinned.
Importing it turns the process's Triton into an interpreter for good.
"""

import dataclasses
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from itertools import product
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.cuda.launch import TritonKernel, map_nested, resolve
from pintpot.errors import SettingsError

if "triton" in sys.modules and not sys.modules["triton"].knobs.runtime.interpret:
    raise SettingsError(
        "Triton is already compiling for a GPU in this process. To use --device interpret "
        "beside it, set TRITON_INTERPRET=1 before Python starts."
    )
os.environ["TRITON_INTERPRET"] = "1"

import triton.language as tl
from triton.runtime import interpreter

from pintpot.backends.gpu.cuda.kernels import ptx

Array = NDArray[Any]
_builder = interpreter.interpreter_builder
_bounds: list[tuple[int, int]] = []


def _bytes(words: Array, kind: type = np.int8) -> Array:
    return np.ascontiguousarray(words)[..., None].view(kind)


def _load_word(addresses: Array) -> Array:
    pointers = interpreter.TensorHandle(addresses, tl.pointer_type(tl.int32))
    mask = interpreter.TensorHandle(np.ones(addresses.shape, bool), tl.int1)
    return np.asarray(_builder.create_masked_load(pointers, mask, None, None, None, False).data)


def _permute(low: Array, high: Array, picks: Array) -> list[Array]:
    nibbles = picks[..., None] >> 4 * np.arange(4) & 15
    assert nibbles.max() < 8, "prmt would copy signs"
    both = np.concatenate([_bytes(low), _bytes(high)], axis=-1)
    return [np.take_along_axis(both, nibbles, axis=-1).view(np.int32)[..., 0]]


def _widen(words: Array, scales: Array, offsets: Array) -> list[Array]:
    scale, offset = (np.tile(_bytes(pair, np.float16), 2) for pair in (scales, offsets))
    halves = (_bytes(words) * scale.astype(np.float32) + offset).astype(np.float16)
    return list(np.moveaxis(halves, -1, 0))


_INSTRUCTIONS: dict[str, Callable[..., list[Array]]] = {
    ptx.DP4A.value: lambda a, b, c: [
        (_bytes(a).astype(np.int32) * _bytes(b)).sum(-1, np.int32) + c
    ],
    ptx.PERMUTE.value: _permute,
    ptx.MOVE.value: lambda halves: [halves],
    ptx.LOAD_WORD.value: lambda at: [_load_word(at)],
    ptx.LOAD_PAIR.value: lambda at: [_load_word(at), _load_word(at + 4)],
    ptx.SINE.value: lambda angle: [np.sin(angle)],
    ptx.COSINE.value: lambda angle: [np.cos(angle)],
    ptx.WIDEN.value: _widen,
}


def _inline_asm(text: str, _: str, handles: Sequence[Any], types: Sequence[Any], *rest: Any) -> Any:
    if text.startswith("griddepcontrol"):  # here, every kernel ends before the next one starts
        results: list[Array] = [np.zeros(1, np.int32)]
    else:
        results = _INSTRUCTIONS[text](*(handle.data for handle in handles))
    kinds = [kind.element_ty if kind.is_block() else kind for kind in types]
    return SimpleNamespace(get_result=lambda i: interpreter.TensorHandle(results[i], kinds[i]))


def _bounded(access: Callable[..., Any], mask_at: int) -> Callable[..., Any]:
    """Left alone, a stray address would quietly reach the process's other memory."""

    def checked(*arguments: Any, **options: Any) -> Any:
        addresses = arguments[0].data[arguments[mask_at].data.astype(bool)]
        if addresses.size:
            low, high = int(addresses.min()), int(addresses.max())
            if not any(first <= low and high < end for first, end in _bounds):
                inside = np.any([(a <= addresses) & (addresses < b) for a, b in _bounds], axis=0)
                assert inside.all(), "a kernel reached outside the GPU's memory"
        return access(*arguments, **options)

    return checked


def _adapt() -> None:
    _builder.create_inline_asm = _inline_asm
    _builder.create_masked_load = _bounded(_builder.create_masked_load, 1)
    _builder.create_masked_store = _bounded(_builder.create_masked_store, 2)
    # Its loops count in plain ints.
    tl.constexpr.__rmod__ = lambda self, other: other % self.value
    # Left alone, it checks each sum for overflow and patches the language again at each call.
    _builder.options = dataclasses.replace(_builder.options, sanitize_overflow=False)
    interpreter._patch_lang(ptx.dp4a.fn)
    interpreter._patch_lang(tl.sum.fn)
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: self.rewrite()(*a, **k)
    tl.tensor.__index__ = lambda self: int(self.handle.data.item())  # its own fails on numpy 2.4


_adapt()


def run(
    kernel: TritonKernel,
    grid: tuple[int, ...],
    arguments: Mapping[str, int | float],
    arch: int,
    bounds: Sequence[tuple[int, int]],
) -> None:
    function, given, names = resolve(kernel, arch)
    types = {key: type_name for key, type_name, _ in kernel.signature}

    def value(key: str) -> tl.tensor:
        kind = tl.str_to_ty(types[key], None)
        stored = {"fp32": np.float32, "i32": np.int32}.get(types[key], np.uint64)
        return tl.tensor(interpreter.TensorHandle(np.array([arguments[key]], stored), kind), kind)

    given |= {key: map_nested(value, each) for key, each in names.items()}
    _bounds[:] = bounds
    extent = (*grid, 1, 1)[:3]
    _builder.set_grid_dim(*extent)
    for program in product(*map(range, extent)):
        _builder.set_grid_idx(*program)
        function.rewrite()(**given)
