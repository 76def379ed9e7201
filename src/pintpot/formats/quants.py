"""The table of quant types, and their numpy decoders.

A new ggml type needs a row in MAINLINE_TYPES, and the gguf package then decodes it. Any other needs
a row in QUANT_TYPES and a branch in `dequantize`. Each back end has its own unpacking routine.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.core.tensor import Tensor
from pintpot.formats import turboquant


@dataclass(frozen=True)
class QuantType:
    ggml_id: int
    block_weights: int
    block_bytes: int

    def row_bytes(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes


FLOAT_TYPES = ("F32", "F16", "BF16")

MAINLINE_TYPES: dict[str, QuantType] = {
    "F32": QuantType(0, 1, 4),
    "F16": QuantType(1, 1, 2),
    "BF16": QuantType(30, 1, 2),
    "Q4_0": QuantType(2, 32, 18),
    "Q4_1": QuantType(3, 32, 20),
    "Q5_0": QuantType(6, 32, 22),
    "Q5_1": QuantType(7, 32, 24),
    "Q8_0": QuantType(8, 32, 34),
    "Q2_K": QuantType(10, 256, 84),
    "Q3_K": QuantType(11, 256, 110),
    "Q4_K": QuantType(12, 256, 144),
    "Q5_K": QuantType(13, 256, 176),
    "Q6_K": QuantType(14, 256, 210),
    "IQ1_S": QuantType(19, 256, 50),
    "IQ1_M": QuantType(29, 256, 56),
    "IQ2_XXS": QuantType(16, 256, 66),
    "IQ2_XS": QuantType(17, 256, 74),
    "IQ2_S": QuantType(22, 256, 82),
    "IQ3_XXS": QuantType(18, 256, 98),
    "IQ3_S": QuantType(21, 256, 110),
    "IQ4_NL": QuantType(20, 32, 18),
    "IQ4_XS": QuantType(23, 256, 136),
    "MXFP4": QuantType(39, 32, 17),
    "NVFP4": QuantType(40, 64, 36),
}
"""The types that llama.cpp and the gguf package also support."""

QUANT_TYPES: dict[str, QuantType] = {
    **MAINLINE_TYPES,
    "TQ3_1S": QuantType(44, 32, 16),
    "TQ4_1S": QuantType(45, 32, 20),
    "Q2_0": QuantType(42, 64, 18),  # these two are llama.cpp's, but newer than the gguf package
    "FP8": QuantType(43, 1, 1),  # E4M3
}

IQ3_S_NIBBLES = QuantType(-1, 256, 134)
"""No file holds this. It is what the CPU back end repacks IQ3_S into."""

TYPE_NAMES = {kind.ggml_id: name for name, kind in MAINLINE_TYPES.items()}

SHARED_IDS = {
    42: ("Q2_0",),
    43: ("FP8",),
    44: ("TQ3_1S",),
    45: ("TQ3_1S", "TQ4_1S"),
    46: ("TQ3_1S", "TQ4_1S"),
    47: ("TQ4_1S",),
}
"""Forks give these ids other meanings, and renumber them. Only a tensor's size tells its type."""

# fmt: off
_OTHER_MAINLINE = {
    9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 31: "Q4_0_4_4",
    32: "Q4_0_4_8", 33: "Q4_0_8_8", 34: "TQ1_0", 35: "TQ2_0", 41: "Q1_0",
}
_IK_LLAMA = {
    36: "I2_S", 133: "Q6_0", 134: "IQ1_BN", 135: "IQ2_BN", 137: "IQ2_K", 138: "IQ3_K",
    139: "IQ4_K", 140: "IQ5_K", 141: "IQ6_K", 144: "IQ4_KS", 145: "IQ2_KS", 146: "IQ4_KSS",
    151: "Q8_KV", 152: "IQ5_KS", 153: "IQ2_KT", 154: "IQ3_KT", 155: "IQ4_KT", 156: "IQ3_KS",
    157: "IQ2_KL", 158: "IQ1_KT", 202: "Q4_0_R8", 206: "Q5_0_R4", 208: "Q8_0_R8", 210: "Q2_K_R4",
    211: "Q3_K_R4", 212: "Q4_K_R4", 213: "Q5_K_R4", 214: "Q6_K_R4", 216: "IQ2_XXS_R4",
    217: "IQ2_XS_R4", 218: "IQ3_XXS_R4", 219: "IQ1_S_R4", 220: "IQ4_NL_R4", 221: "IQ3_S_R4",
    222: "IQ2_S_R4", 223: "IQ4_XS_R8", 229: "IQ1_M_R4", 230: "BF16_R16", 233: "Q6_0_R4",
    335: "IQ2_BN_R4", 337: "IQ2_K_R4", 338: "IQ3_K_R4", 339: "IQ4_K_R4", 340: "IQ5_K_R4",
    344: "IQ4_KS_R4", 352: "IQ5_KS_R4", 353: "MXFP4_R8", 397: "Q8_K_R16", 398: "Q8_KV_R8",
    399: "Q8_K_R8",
}
# fmt: on


def describe_unsupported(ggml_id: int) -> str:
    """Completes "the tensor has ..."."""
    if ggml_id in _IK_LLAMA:
        return f"type {_IK_LLAMA[ggml_id]}, which only the ik_llama.cpp fork reads"
    if ggml_id in _OTHER_MAINLINE:
        return f"type {_OTHER_MAINLINE[ggml_id]}, which pintpot does not read"
    return f"the unknown type {ggml_id} (the file is damaged, or newer than pintpot)"


def _e4m3_values() -> NDArray[np.float32]:
    """A sign, four bits of exponent and three of mantissa. As a float16, that is 256 times less."""
    byte = np.arange(256, dtype=np.uint16)
    halves = ((byte & 0x80) << 8 | (byte & 0x7F) << 7).view(np.float16)
    return np.where(byte & 0x7F == 0x7F, np.nan, halves * 256).astype(np.float32)


_E4M3 = _e4m3_values()


def dequantize(data: NDArray[np.uint8], type: str) -> NDArray[np.float32]:
    """uint8 [..., bytes] -> float32 [..., weights]. The result never shares memory with `data`."""
    if type not in QUANT_TYPES:
        raise ValueError(f"Unknown tensor type {type!r}. The types are {', '.join(QUANT_TYPES)}.")
    kind = QUANT_TYPES[type]
    if data.dtype != np.uint8 or data.ndim == 0 or data.shape[-1] % kind.block_bytes:
        raise ValueError(
            f"{type} needs uint8 rows of whole {kind.block_bytes}-byte blocks, "
            f"not {data.dtype} of shape {data.shape}."
        )
    shape = (*data.shape[:-1], data.shape[-1] // kind.block_bytes * kind.block_weights)
    if data.size == 0:
        return np.zeros(shape, np.float32)
    data = np.ascontiguousarray(data)
    if type == "F32":
        return data.view(np.float32).copy()
    if type == "F16":
        return data.view(np.float16).astype(np.float32)
    if type == "BF16":
        return (data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if type == "FP8":
        return _E4M3[data]
    if type == "Q2_0":  # half scale | 64 codes of two bits, lowest first; less 1
        packed = data.reshape(-1, kind.block_bytes)
        codes = packed[:, 2:, None] >> np.arange(0, 8, 2, dtype=np.uint8) & 3
        scales = packed[:, :2].copy().view(np.float16).astype(np.float32)
        return ((codes.reshape(-1, 64) - np.float32(1)) * scales).reshape(shape)
    if type in turboquant.CENTROIDS:
        return turboquant.decode(data.reshape(-1, kind.block_bytes), type).reshape(shape)

    import gguf  # slow to import, and only block types need it

    # The decoder loops over groups of 16 rows, so rows of many blocks keep it out of Python.
    blocks = data.size // kind.block_bytes
    rows = data.reshape(-1, int(np.gcd(blocks, 256)) * kind.block_bytes)
    weights = gguf.dequantize(rows, gguf.GGMLQuantizationType(kind.ggml_id))
    return np.asarray(weights, np.float32).reshape(shape)


def to_floats(tensor: Tensor, *index: Any) -> NDArray[np.float32]:
    """The weights, scales applied. `index` picks from the leading axes: an expert, rows."""
    weights = dequantize(tensor.data[index], tensor.type)
    if tensor.scales:
        stack, rows = index[: len(tensor.shape) - 2], index[len(tensor.shape) - 2 :]
        down = np.arange(tensor.shape[-2])[rows] // tensor.scales.rows
        factors = tensor.scales.values[stack].take(down, axis=-2)
        if factors.shape[-1] > 1:
            factors = factors.repeat(tensor.scales.columns, axis=-1)[..., : tensor.shape[-1]]
        weights *= factors
    return weights
