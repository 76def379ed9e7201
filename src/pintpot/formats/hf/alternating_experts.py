"""Stacks of experts as gpt-oss's safetensors hold them, which are copied into GGUF's layout.

The rows of gate and up alternate in `gate_up_proj`. Each of that and `down_proj` is one of:

    X                    floats, transposed: [experts, in, out]
    X_blocks, X_scales   MXFP4: [experts, out, in / 32, 16] bytes of codes, the even column in the
                         low nibble, and [experts, out, in / 32] exponents

X_bias is [experts, out].
"""

import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pintpot.core.tensor import Tensor
from pintpot.formats.files import damaged, release_pages
from pintpot.formats.quants import FLOAT_TYPES, QUANT_TYPES
from pintpot.formats.stored_tensor import StoredTensor

Bytes = NDArray[np.uint8]

_STACK = re.compile(r"(.+\.experts\.)(gate_up|down)_proj(|_bias|_blocks|_scales)")
_ROWS = {
    "gate_up": {"gate": slice(0, None, 2), "up": slice(1, None, 2)},
    "down": {"down": slice(None)},
}


def separate_experts(
    folder: Path, stored: Iterable[Tensor]
) -> tuple[list[StoredTensor], list[Tensor]]:
    """The stacks, as gate_proj, up_proj and down_proj with their biases, and all other tensors."""
    tensors = list(stored)
    scales = {each.name: each for each in tensors if each.name.endswith("_proj_scales")}
    stacks, others = [], []
    for tensor in tensors:
        if not (found := _STACK.fullmatch(tensor.name)):
            others.append(tensor)
        elif found[3] != "_scales":
            for part, rows in _ROWS[found[2]].items():
                name = f"{found[1]}{part}_proj"
                if found[3] == "_blocks":
                    own = scales.get(tensor.name.removesuffix("blocks") + "scales")
                    stacks.append(_mxfp4(folder, name, tensor, own, rows))
                else:
                    stacks.append(_floats(folder, name + found[3], tensor, rows))
    return stacks, others


def _floats(folder: Path, name: str, tensor: Tensor, rows: slice) -> StoredTensor:
    if tensor.type not in FLOAT_TYPES or len(tensor.shape) != (2 if name.endswith("bias") else 3):
        raise damaged(folder, f"{tensor.name} is {tensor.type} of the shape {list(tensor.shape)}")
    item = f"u{QUANT_TYPES[tensor.type].block_bytes}"
    source = np.moveaxis(tensor.data.view(item)[..., rows], -1, 1)

    def copy(expert: int, out: Bytes) -> None:
        out.view(item)[...] = source[expert]

    return StoredTensor(name, tensor.type, source.shape, _each_expert(copy, tensor))


def _mxfp4(
    folder: Path, name: str, blocks: Tensor, scales: Tensor | None, rows: slice
) -> StoredTensor:
    fits = scales and len(scales.shape) == 3 and blocks.shape == (*scales.shape, 16)
    if not (scales and fits and blocks.type == scales.type == "U8"):
        raise damaged(folder, f"{blocks.name} and its scales are not MXFP4")
    codes, exponents = blocks.data[:, rows], scales.data[:, rows]

    def pack(expert: int, out: Bytes) -> None:
        """In GGUF, a block's exponent precedes its codes, and byte j holds j and j + 16."""
        pairs = codes[expert].astype("<u2", order="C")
        eights = ((pairs | pairs << 4) & 0x0F0F).view("<u8")  # a code in each byte
        target = out.view([("exponent", "u1"), ("first", "<u8"), ("second", "<u8")])
        target["exponent"] = exponents[expert]
        target["first"] = eights[..., 0] | eights[..., 2] << 4
        target["second"] = eights[..., 1] | eights[..., 3] << 4

    shape = *exponents.shape[:2], 32 * exponents.shape[2]
    return StoredTensor(name, "MXFP4", shape, _each_expert(pack, blocks, scales))


def _each_expert(write: Callable[[int, Bytes], None], *sources: Tensor) -> Callable[[Bytes], None]:
    def write_all(out: Bytes) -> None:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 4)) as pool:
            list(pool.map(write, range(len(out)), out))
        for source in sources:
            release_pages(source.data)

    return write_all
