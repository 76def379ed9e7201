"""Writes a full-size stand-in in seconds: a sparse file, whose tensors all cores then fill."""

import math
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import accumulate
from pathlib import Path

import gguf
import numpy as np

from benchmarks.compare.engines import BenchError
from benchmarks.compare.models import stem
from tools import standin

SIZES = list(standin.SIZES)
MIXES = [*standin.MIXES, "every", *standin.SINGLE]
ROUTERS = standin.ROUTERS


def provide(folder: Path, size: str, mix: str, router: str = "even") -> Path:
    """Each tensor has its own seed, so the weights are not those of tools/standin.py."""
    path = folder / f"{stem(size, mix, router)}-parallel.gguf"
    if path.exists():
        return path
    folder.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_suffix(".partial")
    try:
        standin.write(unfinished, size, mix, sparse=True, router=router)
        needed, free = unfinished.stat().st_size, shutil.disk_usage(folder).free
        if needed > free:
            raise BenchError(
                f"The stand-in takes {needed / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f} "
                "free. Name another --folder."
            )
        _fill(unfinished, size, mix, router)
        unfinished.rename(path)
    finally:
        unfinished.unlink(missing_ok=True)
    return path


def _fill(path: Path, size: str, mix: str, router: str) -> None:
    listed = list(standin.tensors(standin.SIZES[size], False, False, False, router))
    tensors, kinds = zip(*standin.contents(listed, mix, np.random.default_rng(0)), strict=True)
    lengths = [_stored_bytes(*pair) for pair in zip(tensors, kinds, strict=True)]
    offsets = accumulate(lengths, initial=path.stat().st_size - sum(lengths))
    with ProcessPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(partial(_write, path), tensors, kinds, offsets))


def _stored_bytes(tensor: standin.Tensor, kind: standin.Kind) -> int:
    weights, block_bytes = standin.BLOCKS[kind]
    size: int = math.prod(tensor.shape) // weights * block_bytes
    return size + -size % gguf.GGUF_DEFAULT_ALIGNMENT


def _write(path: Path, tensor: standin.Tensor, kind: standin.Kind, offset: int) -> None:
    data = standin.random_data(np.random.default_rng(offset), tensor, kind)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data.data)
