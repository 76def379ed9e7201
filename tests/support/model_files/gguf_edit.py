"""Copying a GGUF with changes, through the gguf package alone."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

Stored = dict[str, tuple[np.ndarray, gguf.GGMLQuantizationType]]


def rewrite(
    source: Path,
    target: Path,
    keys: Mapping[str, Any] | None = None,
    rename: Callable[[str], str] = str,
    as_float32: bool = False,
    edit: Callable[[Stored], Stored] = dict,
) -> Path:
    """`keys` are added or replaced; one whose value is None is dropped. `edit` gets the tensors."""
    reader, keys = gguf.GGUFReader(source), keys or {}
    writer = gguf.GGUFWriter(target, "unused")
    writer.kv_data[0].clear()
    for name, field in reader.fields.items():
        if name not in keys and not name.startswith("GGUF."):
            writer.add_key_value(name, field.contents(), *field.types)
    for name, value in keys.items():
        if value is not None:
            writer.add_key_value(name, value, gguf.GGUFValueType.get_type(value))
    stored = {tensor.name: (tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    for name, (data, kind) in edit(stored).items():
        if as_float32:
            writer.add_tensor(rename(name), gguf.dequantize(data, kind).astype(np.float32))
        else:
            writer.add_tensor(rename(name), data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target
