"""One safetensors file, mapped in place: a u64 length, that much JSON, then the data.

The safetensors package returns copies, and cannot read BF16 without torch.
"""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from pintpot.core.tensor import Tensor
from pintpot.errors import ModelError
from pintpot.formats.files import damaged, load_file, truncated
from pintpot.formats.hf.json_file import parse_object

INDEX = "model.safetensors.index.json"
MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_TYPES = {"F32": "F32", "F16": "F16", "BF16": "BF16", "F8_E4M3": "FP8", "U8": "U8"}
_ITEM_BYTES = {"F32": 4, "F16": 2, "BF16": 2, "FP8": 1, "U8": 1}


def unsupported_weights(path: Path, kind: str) -> ModelError:
    return ModelError(
        f"{path} holds {kind:.40} weights, which pintpot does not read. "
        "Use a GGUF of this model, or its BF16, FP8 or NVFP4 safetensors."
    )


def read_safetensors(path: Path, mapped: bool) -> list[Tensor]:
    """Besides floats and FP8, the type may be U8: packed codes, which quantised.py reads."""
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
    end = start + _data_bytes(path, ((begin, stop) for *_, begin, stop in layout.values()))
    if end > len(buffer):
        raise truncated(path, len(buffer), end)
    data = np.frombuffer(buffer[start:], np.uint8)
    return [
        Tensor(name, kind, shape, data[begin:stop].reshape(*shape[:-1], -1))
        for name, (kind, shape, begin, stop) in layout.items()
        if stop > begin  # the format allows empty tensors, and no model has a use for one
    ]


def _data_bytes(path: Path, spans: Iterable[tuple[int, int]]) -> int:
    """The format allows no overlap and no gap. A name given twice leaves one."""
    end = 0
    for begin, stop in sorted(spans):
        if begin != end:
            raise damaged(path, f"its tensors {'overlap' if begin < end else 'leave a gap'}")
        end = stop
    return end


def _entry(path: Path, name: str, entry: Any) -> tuple[str, tuple[int, ...], int, int]:
    match entry:
        case {"dtype": str(kind), "shape": list(sizes), "data_offsets": [int(begin), int(stop)]}:
            pass
        case _:
            raise damaged(path, f"its entry for {name!r} is malformed")
    if kind not in _TYPES:
        raise unsupported_weights(path, kind)
    kind = _TYPES[kind]
    shape = tuple(sizes) or (1,)
    if len(shape) > 8 or not all(type(size) is int and size >= 0 for size in shape):
        raise damaged(path, f"tensor {name!r} has an impossible shape")
    if begin < 0 or stop - begin != math.prod(shape) * _ITEM_BYTES[kind]:
        raise damaged(path, f"the size of tensor {name!r} does not fit its shape")
    return kind, shape, begin, stop
