"""One safetensors file, mapped in place: a u64 length, that much JSON, then the data.

The safetensors package hands numpy copies, and has no BF16 without torch.
"""

import math
from pathlib import Path
from typing import Any

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Tensor
from pintpot.formats.files import damaged, hollow, load_file, truncated, view_tensor
from pintpot.formats.json_file import parse_object
from pintpot.formats.quants import QUANT_TYPES

MAX_HEADER_BYTES = 100_000_000  # the format's own limit
FLOAT_TYPES = ("F32", "F16", "BF16")


def quantised_safetensors(path: Path, kind: str) -> ModelError:
    return ModelError(
        f"{path} holds {kind} weights, which pintpot does not support yet in safetensors. "
        "Use a GGUF of this model, or its BF16 safetensors."
    )


def read_safetensors(path: Path, mapped: bool) -> list[Tensor]:
    buffer = load_file(path, mapped)
    length = int.from_bytes(buffer[:8], "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(path, "it does not start as safetensors do")
    start = 8 + length
    if start > len(buffer):
        raise ModelError(f"{path} is truncated: it ends inside its header. Download it again.")
    entries = parse_object(path, bytes(buffer[8:start]))
    entries.pop("__metadata__", None)
    layout = {name: _entry(path, name, entry) for name, entry in entries.items()}
    end = start + max((stop for *_, stop in layout.values()), default=0)
    if end > len(buffer):
        raise truncated(path, len(buffer), end)
    return [
        view_tensor(buffer, start + begin, name, kind, shape)
        for name, (kind, shape, begin, _) in layout.items()
    ]


def is_misaligned(tensor: Tensor) -> bool:
    """Old writers did not pad the header."""
    return bool(tensor.data.ctypes.data % QUANT_TYPES[tensor.type].block_bytes)


def aligned(tensor: Tensor, copy: bool) -> Tensor:
    if not is_misaligned(tensor):
        return tensor
    data = tensor.data.copy() if copy else hollow(tensor.data.shape)
    return Tensor(tensor.name, tensor.type, tensor.shape, data)


def _entry(path: Path, name: str, entry: Any) -> tuple[str, tuple[int, ...], int, int]:
    match entry:
        case {"dtype": str(kind), "shape": list(sizes), "data_offsets": [int(begin), int(stop)]}:
            pass
        case _:
            raise damaged(path, f"its entry for {name!r} is malformed")
    if kind not in FLOAT_TYPES:
        family = "FP8 or NVFP4" if kind.startswith(("F8", "F4", "U8")) else kind
        raise quantised_safetensors(path, family)
    shape = tuple(sizes) or (1,)
    if len(shape) > 8 or not all(type(size) is int and size > 0 for size in shape):
        raise damaged(path, f"tensor {name!r} has an impossible shape")
    if begin < 0 or stop - begin != math.prod(shape) * QUANT_TYPES[kind].block_bytes:
        raise damaged(path, f"the size of tensor {name!r} does not fit its shape")
    return kind, shape, begin, stop
