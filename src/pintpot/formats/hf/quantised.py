"""FP8 and NVFP4 matrices in safetensors, where each is stored as several tensors.

The type of a matrix X follows from its tensors, whatever config.json's ignore list says:

    X.weight (FP8)    times X.weight_scale_inv or X.weight_scale: by block, by row, or one in all
    X.weight_packed   NVFP4 codes, times X.weight_scale, over X.weight_global_scale
    X.weight (U8)     NVFP4 codes, times X.weight_scale, times X.weight_scale_2

NVFP4 codes are two to a byte, the even column in the low nibble, and have an FP8 scale for each 16.
They are copied into GGUF's blocks, which take the same room. FP8 is read in place.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pintpot.core.tensor import Scales, Tensor, materialized
from pintpot.errors import ModelError
from pintpot.formats.files import damaged, read_scales, release_pages
from pintpot.formats.quants import FLOAT_TYPES, to_floats
from pintpot.formats.stored_tensor import StoredTensor

# Stacks of experts have no ".weight", so their scales are X_scale_inv.
_PART = re.compile(r"(.+?)(?:\.weight)?_(packed|scale|scale_inv|scale_2|global_scale)")
# Scales for activations and the KV cache, which pintpot quantises in its own ways.
_UNUSED = re.compile(r"[._](input|output|activation|[qkv])(_global)?_scale$")


def join_parts(
    folder: Path, stored: Iterable[Tensor], block: tuple[int, int]
) -> Iterator[StoredTensor]:
    """Joins each matrix with its scales. `block` is the FP8 block size in config.json."""
    modules: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for tensor in stored:
        name, part = tensor.name.removesuffix(".weight"), "codes"
        if name.endswith(("scale", "packed", "_inv", "_2")):
            if _UNUSED.search(name):
                continue
            if found := _PART.fullmatch(name):
                name, part = found[1], found[2].replace("packed", "codes").removesuffix("_inv")
        if modules[name].setdefault(part, tensor) is not tensor:
            raise ModelError(f"{folder} holds {name} twice. Keep one set of weights in it.")
    for name, parts in modules.items():
        yield _join(folder, name, parts, block)


def _join(
    folder: Path, name: str, parts: dict[str, Tensor], block: tuple[int, int]
) -> StoredTensor:
    codes, scale = parts.get("codes"), parts.get("scale")
    if codes is None:
        raise damaged(folder, f"{name} has scales and no weights")
    if codes.type in FLOAT_TYPES and len(parts) == 1:
        return StoredTensor.of(name, codes)
    if scale is None:
        raise damaged(folder, f"{name} is quantised and has no scales")
    if len(codes.shape) in (2, 3):
        if codes.type == "FP8" and scale.type in FLOAT_TYPES and len(parts) == 2:
            return _fp8(folder, name, codes, scale, block)
        whole = parts.get("scale_2") or parts.get("global_scale")
        if (codes.type, scale.type, len(parts)) == ("U8", "FP8", 3) and whole:
            return _nvfp4(folder, name, codes, scale, whole, divides="global_scale" in parts)
    raise ModelError(
        f"{folder} holds {name} in a form that is neither FP8 nor NVFP4 ({codes.type} weights, "
        f"{scale.type} scales). Use a GGUF of this model, or BF16, FP8 or NVFP4 safetensors."
    )


def _fp8(
    folder: Path, name: str, codes: Tensor, scale: Tensor, block: tuple[int, int]
) -> StoredTensor:
    values, (*stack, rows, columns) = read_scales(folder, scale), codes.shape
    if values.ndim < len(codes.shape) and values.size % math.prod(stack) == 0:
        values = values.reshape(*stack, -1, 1)
    spans = [
        span
        for size, count, stated in zip((rows, columns), values.shape[-2:], block, strict=False)
        if (span := next((s for s in (size, 1, stated) if -(-size // s) == count), 0))
    ]
    if len(spans) != 2 or list(values.shape[:-2]) != stack:
        raise damaged(folder, f"{scale.name} has the shape {list(scale.shape)}")
    source = StoredTensor.of(name, codes, Scales(values, *spans))
    return _widened(source, columns) if columns % 32 or spans[1] % 32 else source


def _nvfp4(
    folder: Path, name: str, codes: Tensor, scale: Tensor, whole: Tensor, divides: bool
) -> StoredTensor:
    *leading, half = codes.shape
    columns, factors = 2 * half, read_scales(folder, whole)
    if columns % 16 or scale.shape != (*leading, columns // 16):
        raise damaged(folder, f"{scale.name} has the shape {list(scale.shape)}")
    if factors.size != math.prod(leading[:-1]):
        raise damaged(folder, f"{whole.name} has the shape {list(whole.shape)}")
    if divides:  # in a header-only file, the scales read as zeros
        factors = np.reciprocal(factors, out=factors, where=factors != 0)

    def write(out: NDArray[np.uint8]) -> None:
        _pack_nvfp4(codes.data.reshape(-1, half), scale.data.reshape(-1, columns // 16), out)
        release_pages(codes.data)
        release_pages(scale.data)

    padded = -(-columns // 64) * 64
    scales = Scales(factors.reshape(*leading[:-1], 1, 1), leading[-1], padded)
    source = StoredTensor(name, "NVFP4", (*leading, padded), write, scales)
    return _widened(source, columns) if columns % 64 else source


def _pack_nvfp4(
    codes: NDArray[np.uint8], scales: NDArray[np.uint8], out: NDArray[np.uint8]
) -> None:
    """In GGUF, four scales precede their 64 codes, and byte j of each 16 holds j and j + 8."""
    if missing := -scales.shape[1] % 4:
        codes = np.pad(codes, ((0, 0), (0, 8 * missing)))
        scales = np.pad(scales, ((0, 0), (0, missing)))
    words, fours = codes.reshape(-1).view("<u8"), scales.reshape(-1).view("<u4")
    blocks = out.reshape(-1).view([("scales", "<u4"), ("codes", "V32")])
    blocks["scales"] = fours
    for first in range(0, len(words), 1 << 15):  # small enough to stay in the cache
        run = words[first : first + (1 << 15)].copy()
        for shift, mask in ((16, 0xFFFF0000), (8, 0xFF000000FF00), (4, 0xF000F000F000F0)):
            swapped = run >> shift  # a perfect shuffle of 16 nibbles is three swaps
            swapped ^= run
            swapped &= mask
            swapped *= (1 << shift) + 1
            run ^= swapped
        blocks["codes"][first // 4 :][: len(run) // 4] = run.view("V32")


def _widened(source: StoredTensor, columns: int) -> StoredTensor:
    """As F32, for rows that are not whole blocks. Only toy models have such rows."""

    def write(out: NDArray[np.uint8]) -> None:
        tensor = source.tensor()
        with materialized([tensor]):
            out.view(np.float32)[...] = to_floats(tensor)[..., :columns]

    return StoredTensor(source.name, "F32", (*source.shape[:-1], columns), write)
