"""Copying a GGUF with changes, through the gguf package alone."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np


def rewrite(
    source: Path,
    target: Path,
    keys: Mapping[str, Any] | None = None,
    rename: Callable[[str], str] = str,
    as_float32: bool = False,
) -> Path:
    """`keys` are added or replaced; one whose value is None is dropped."""
    reader, keys = gguf.GGUFReader(source), keys or {}
    writer = gguf.GGUFWriter(target, "unused")
    writer.kv_data[0].clear()
    for name, field in reader.fields.items():
        if name not in keys and not name.startswith("GGUF."):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if as_float32:
            values = gguf.dequantize(tensor.data, tensor.tensor_type).astype(np.float32)
            writer.add_tensor(rename(tensor.name), values)
        else:
            writer.add_tensor(rename(tensor.name), tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
