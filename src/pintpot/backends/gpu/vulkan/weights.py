"""Stores weights in the tiles of `weight_layout.py`, and describes each type to the shaders."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu import weight_layout
from pintpot.backends.gpu.commands import Buffer, Kernel, KernelLaunch, Stream
from pintpot.backends.gpu.sizes import cdiv
from pintpot.backends.gpu.vulkan.launch import THREADS, launch
from pintpot.backends.gpu.weights import WeightStore
from pintpot.core.tensor import Tensor
from pintpot.formats import turboquant
from pintpot.formats.quants import QUANT_TYPES

# fmt: off
TYPES = (
    "F32", "F16", "BF16", "FP8", "Q8_0", "Q4_0", "Q5_0", "Q3_K", "Q6_K", "Q4_1", "Q5_1", "Q2_K",
    "Q4_K", "Q5_K", "IQ4_NL", "IQ4_XS", "MXFP4", "NVFP4", "TQ3_1S", "TQ4_1S", "IQ3_S", "IQ3_XXS",
    "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ1_S", "IQ1_M", "Q2_0",
)
"""In the order of `weights.glsl`."""
# fmt: on

_TABLE_BYTES = weight_layout.CODEBOOK_BYTES | dict.fromkeys(weight_layout.LEVELS, 1024)
_TABLE_STARTS = dict(zip(_TABLE_BYTES, accumulate([0, *_TABLE_BYTES.values()]), strict=False))
_SHARED_TABLE_BYTES = 2048  # larger ones stay in the GPU's memory


def _tables() -> NDArray[np.uint8]:
    """The codebooks, then for each type with levels a word for each byte: its nibbles' levels."""
    byte, pairs = np.arange(256), np.zeros((len(weight_layout.LEVELS), 256, 4), np.int8)
    for table, levels in zip(pairs, weight_layout.LEVELS.values(), strict=True):
        table[:, :2] = np.resize(levels, 16)[np.stack([byte % 16, byte // 16], axis=1)]
    return np.concatenate([weight_layout.codebooks(), pairs], axis=None).view(np.uint8)


@cache
def type_code(name: str) -> int:
    """Its number, a group's words, its bits of meta and of head, and where its table starts."""
    if name in weight_layout.FLOAT_TYPES:
        return TYPES.index(name)
    quants, meta, head = (int(x.shape[-1]) for x in vars(weight_layout.layout(name)).values())
    table = _TABLE_STARTS.get(name.replace("IQ1_M", "IQ1_S"), 0) // 1024
    return TYPES.index(name) | quants // 32 << 5 | meta << 9 | head << 15 | table << 21


def type_constants(*names: str) -> dict[str, Any]:
    """For a shader that reads these types."""
    sizes = [size for name in names if (size := _TABLE_BYTES.get(name, 0)) <= _SHARED_TABLE_BYTES]
    constants: dict[str, Any] = {"TABLE_WORDS": max([4, *sizes]) // 4}
    for name in turboquant.LEVELS.keys() & names:
        constants[f"{name[:3]}_UNIT"] = turboquant.LEVEL_UNITS[name]
        constants["NEGATED"] = turboquant.NEGATED
    return constants


def matrix_constants(tensor: Tensor, pattern: str = "{}") -> dict[str, int]:
    """`pattern` makes the shader's names for them."""
    rows, columns = weight_layout.scale_block(tensor)
    values = {"TYPE": type_code(tensor.type), "BLOCK_ROWS": rows, "BLOCK_GROUPS": cdiv(columns, 32)}
    return {pattern.format(name): value for name, value in values.items()}


class ShaderWeights(WeightStore):
    def __init__(self) -> None:
        super().__init__()
        self.codebooks = self.constant("codebooks", "u8", sum(_TABLE_BYTES.values()), _tables)

    def repack(
        self,
        type_name: str,
        shape: Sequence[int],
        source: Buffer,
        target: Buffer,
        places: Buffer | None = None,
        stream: Stream = "compute",
        place_bytes: int = 0,
    ) -> KernelLaunch:
        matrices, rows, columns = shape
        tile_bytes = weight_layout.tile_bytes(type_name)
        size = weight_layout.matrix_bytes(type_name, rows, columns)
        return launch(
            "repack",
            (cdiv(matrices * size // tile_bytes, THREADS // 64), cdiv(tile_bytes, 256)),
            plain=True,
            stream=stream,
            flops=200 * matrices * size,
            source=source,
            target=None if places else target,
            stack=target if places else None,
            has_places=places is not None,
            moves=self.repack_table(type_name),
            places=places,
            matrices=matrices,
            rows=rows,
            row_bytes=QUANT_TYPES[type_name].row_bytes(columns),
            block_bytes=QUANT_TYPES[type_name].row_bytes(weight_layout.TILE_COLUMNS),
            tile_words=tile_bytes // 4,
            place_bytes=place_bytes or size,
        )

    def repack_kernels(self) -> set[Kernel]:
        """One kernel repacks every type."""
        return {launch("repack", (1,), plain=True).kernel}
