"""The demo model: small, trained, and stored as Q8_0 on first use."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from pintpot.core.cache_dir import cache_dir, require_space, writing_to
from pintpot.formats import dequantize
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.gguf.metadata import model_metadata
from pintpot.formats.gguf.writer import GgufWriter, TensorEntry
from pintpot.hub.repository import Progress, fetch_model
from pintpot.hub.stores import DEMO_FILE
from pintpot.loader.local import open_checkpoint
from pintpot.models.families import gguf_order

DEMO_REPO = "HuggingFaceTB/SmolLM2-360M-Instruct"
_ROWS_AT_ONCE = 256  # keeps the float32 copies in the CPU's cache


def demo_model(progress: Progress | None = None) -> Path:
    target = cache_dir() / DEMO_FILE
    if not os.path.isfile(target):
        with writing_to(target.parent):
            if not target.exists():  # another pintpot may have held the lock
                _make(target, progress)
    return target


def _make(target: Path, progress: Progress | None) -> None:
    checkpoint = open_checkpoint(fetch_model(DEMO_REPO, None, progress=progress))
    stored = sum(tensor.data.size for tensor in checkpoint.tensors.values())
    require_space(target.parent, stored * 6 // 10)  # 8.5 bits for each 16, and the header
    print(f"Storing the demo model as Q8_0 in {target}", file=sys.stderr)
    partial = target.with_suffix(".part")
    try:
        _write_q8_0(checkpoint, partial)
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def _write_q8_0(checkpoint: Checkpoint, path: Path) -> None:
    """Rounds as llama.cpp does."""

    def pieces(entry: TensorEntry) -> Iterable[NDArray[Any]]:
        tensor, order = checkpoint.tensors[entry.name], gguf_order(checkpoint, entry.name).rows
        if entry.type == "F32":
            return [dequantize(tensor.data, tensor.type)]
        data = tensor.data if order is None else tensor.data[order]
        return (
            gguf.quantize(dequantize(rows, tensor.type), gguf.GGMLQuantizationType.Q8_0)
            for rows in np.array_split(data, -(-len(data) // _ROWS_AT_ONCE))
        )

    entries = [
        TensorEntry(
            t.name, "Q8_0" if len(t.shape) == 2 and t.shape[1] % 32 == 0 else "F32", t.shape
        )
        for t in checkpoint.tensors.values()
    ]
    metadata = model_metadata(checkpoint, int(gguf.LlamaFileType.MOSTLY_Q8_0))
    with path.open("wb") as file:
        GgufWriter(metadata, entries).write(file, map(pieces, entries))
