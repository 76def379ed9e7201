"""Importance matrices (imatrix) in llama.cpp's two formats: the size of each column's inputs.

GGUF: NAME.in_sum2 [experts, columns] has sums of squared inputs, and NAME.counts [experts, 1] how
many went into each. The older .dat, all in 32 bits: the number of entries; then for each, the
length of its name, the name, the chunks seen, the number of values, and the values, which are
means times the chunks.
"""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from pintpot.core.ops import Floats
from pintpot.errors import SettingsError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import load_file
from pintpot.formats.gguf.metadata import Metadata, pack
from pintpot.formats.gguf.reader import read_gguf
from pintpot.formats.gguf.writer import GgufWriter, TensorEntry
from pintpot.formats.quants import dequantize
from pintpot.loader.fused_tensors import FUSED_PARTS

CHUNK_TOKENS = 512

_PRIOR_TOKENS = 4  # of even importance, so that a rare expert's few tokens are not trusted blindly
_LARGEST = 1000  # times the median: beyond it, float32 sums lose the group's other weights


class ImatrixEntry(NamedTuple):
    """One matrix's input statistics. Columns are in GGUF's order."""

    squares: Floats  # [experts, columns]; from a .dat, which does not say, [1, experts * columns]
    counts: Floats  # [experts, 1], or [1, 1]


@dataclass(frozen=True)
class Imatrix:
    source: str  # the name of its file, or of the text
    datasets: list[str]
    chunks: int
    matrices: dict[str, ImatrixEntry]

    def find(self, name: str) -> ImatrixEntry | None:
        """If llama.cpp ran the matrix fused with others, the fused tensor's entry serves."""
        fused = name.replace("gate_exps", "gate_up_exps").replace("n_up_exps", "n_gate_up_exps")
        layer, _, role = name.removesuffix(".weight").rpartition(".")
        wholes = [
            f"{layer}.{whole}.weight" for whole, parts in FUSED_PARTS.items() if role in parts
        ]
        return next(filter(None, map(self.matrices.get, [name, fused, *wholes])), None)

    def costs(self, name: str, shape: tuple[int, ...]) -> Floats | None:
        """[experts, columns]: what an error in each column costs, around 1."""
        if (entry := self.find(name)) is None:
            return None
        squares = entry.squares.reshape(-1, shape[-1]).astype(np.float64)
        usual = np.median(squares, axis=1, keepdims=True)
        usual = np.where(usual > 0, usual, squares.mean(axis=1, keepdims=True) + 1e-300)
        prior = _PRIOR_TOKENS / np.maximum(entry.counts, 1)
        return np.asarray(np.minimum(squares / usual, _LARGEST) + prior, np.float32)

    def check(self, checkpoint: Checkpoint) -> None:
        """Raises SettingsError unless it was made for a model of these shapes."""
        found = [(t, a) for name, t in checkpoint.tensors.items() if (a := self.find(name))]
        advice = "Use one that was made for this model, or make one with --calibrate."
        if not found:
            raise SettingsError(f"{self.source} names none of the model's tensors. {advice}")
        for tensor, (squares, _) in found:
            experts, columns = math.prod(tensor.shape[:-2]), tensor.shape[-1]
            if squares.shape not in ((experts, columns), (1, experts * columns)):
                raise SettingsError(
                    f"{self.source} has {squares.size:,} values for {tensor.name}, which needs "
                    f"{experts * columns:,}. {advice}"
                )

    def provenance(self) -> Metadata:
        """The metadata in which llama-quantize records the imatrix that it used."""
        values = {
            "file": Path(self.source).name,
            "dataset": ", ".join(self.datasets),
            "entries_count": len(self.matrices),
            "chunks_count": self.chunks,
        }
        return {f"quantize.imatrix.{key}": pack(value) for key, value in values.items() if value}

    def write(self, file: BinaryIO) -> None:
        metadata = {
            "general.type": pack("imatrix"),
            "imatrix.datasets": pack(self.datasets),
            "imatrix.chunk_count": pack(self.chunks),
            "imatrix.chunk_size": pack(CHUNK_TOKENS),
        }
        arrays = {
            f"{name}.{suffix}": array
            for name, entry in sorted(self.matrices.items())
            for suffix, array in zip(("in_sum2", "counts"), entry, strict=True)
        }
        entries = [TensorEntry(name, "F32", array.shape) for name, array in arrays.items()]
        GgufWriter(metadata, entries).write(file, ([array] for array in arrays.values()))


def read_imatrix(path: Path) -> Imatrix:
    data = load_file(path)
    try:
        imatrix = (_read_gguf if bytes(data[:4]) == b"GGUF" else _read_dat)(path, data)
        for name, (squares, counts) in imatrix.matrices.items():
            if not all(0 <= each.min() <= each.max() < np.inf for each in (squares, counts)):
                raise ValueError(f"{name[:80]!r} holds negative numbers, NaN or infinity")
    except ValueError as error:
        raise SettingsError(
            f"{path} is not a usable importance matrix: {error}. Give the .gguf or .dat file that "
            "llama-imatrix wrote, or give a text to --calibrate."
        ) from None
    return imatrix


def _read_gguf(path: Path, data: memoryview) -> Imatrix:
    file = read_gguf(path, data)
    tensors = {tensor.name: tensor for tensor in file.tensors}
    matrices = {}
    for name in (each.removesuffix(".in_sum2") for each in tensors if each.endswith(".in_sum2")):
        sums, counts = tensors[f"{name}.in_sum2"], tensors.get(f"{name}.counts")
        squares = dequantize(sums.data, sums.type).reshape(-1, sums.shape[-1])
        if counts is None or math.prod(counts.shape) not in (1, len(squares)):
            raise ValueError(f"the counts of {name} are missing or misshapen")
        matrices[name] = ImatrixEntry(squares, dequantize(counts.data, counts.type).reshape(-1, 1))
    if not matrices:
        raise ValueError("it is some other kind of GGUF")
    datasets, chunks = (file.metadata.get(f"imatrix.{k}") for k in ("datasets", "chunk_count"))
    return Imatrix(
        str(path),
        list(map(str, datasets)) if isinstance(datasets, list) else [],
        chunks if type(chunks) is int and 0 <= chunks < 1 << 32 else 0,
        matrices,
    )


def _read_dat(path: Path, data: memoryview) -> Imatrix:
    at = 0

    def take(size: int) -> memoryview:
        nonlocal at
        if not 0 < size <= len(data) - at:
            raise ValueError("it is truncated, or some other kind of file")
        at += size
        return data[at - size : at]

    def number() -> int:
        return int(struct.unpack("<I", take(4))[0])

    matrices, chunks = {}, 0
    for _ in range(number()):
        name, chunks = str(take(number()), "utf-8", "replace"), number()
        means = np.frombuffer(take(4 * number()), np.float32)[None]
        matrices[name] = ImatrixEntry(
            means, np.full((1, 1), max(chunks, 1) * CHUNK_TOKENS, np.float32)
        )
    return Imatrix(str(path), [], chunks, matrices)
