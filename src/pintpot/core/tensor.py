"""Tensors of weights, in their stored types: views of a mapped file, or lazy copies."""

import math
import mmap
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray


class AnonymousMapping(mmap.mmap):
    """Memory that no file backs, so dropping its pages loses their contents."""


class LazyBuffer:
    """A copy that exists only between `acquire` and `release`. Otherwise it reads as zeros."""

    def __init__(self, shape: tuple[int, ...], write: Callable[[NDArray[np.uint8]], None]) -> None:
        self._memory = AnonymousMapping(-1, math.prod(shape), access=mmap.ACCESS_COPY)
        self._write, self._users = write, 0
        self.data: NDArray[np.uint8] = np.frombuffer(self._memory, np.uint8).reshape(shape)

    def acquire(self) -> None:
        if not self._users:
            self._advise("MADV_HUGEPAGE")
            self._write(self.data)
        self._users += 1

    def release(self) -> None:
        self._users -= 1
        if not self._users:
            self._advise("MADV_DONTNEED")

    def _advise(self, advice: str) -> None:
        if hasattr(mmap, advice):
            with suppress(OSError):  # only a hint, which some kernels and locked pages refuse
                self._memory.madvise(getattr(mmap, advice))


@dataclass(frozen=True, eq=False)
class Scales:
    """Factors stored separately from the weights, one for each block of `rows` by `columns`.

    A block is the whole matrix, unless the type is FP8.
    """

    values: NDArray[np.float32]  # [*stack, blocks down, blocks across]
    rows: int
    columns: int


@dataclass(frozen=True, eq=False)
class Tensor:
    """Stored weights, usually a view of the mapped file.

    `shape` is row-major, in weights: [out, in], or [experts, out, in]. `data` has the same leading
    axes, and the bytes of one row as its last. Each matrix is contiguous; the experts of a stack
    may lie further apart, as the halves of a fused gate/up tensor do.

    A lazy tensor from `open_headers` reads as zeros until its copy is made.
    """

    name: str
    type: str  # ggml's name: "F32", "BF16", "Q8_0", "IQ3_S", ...
    shape: tuple[int, ...]
    data: NDArray[np.uint8]
    scales: Scales | None = None
    lazy: LazyBuffer | None = None  # owns `data`, if the file's bytes cannot be used in place
    bias: NDArray[np.float32] | None = None  # [*stack, out]: added to the matrix's products

    @staticmethod
    def from_floats(name: str, values: NDArray[np.float32]) -> "Tensor":
        return Tensor(name, "F32", values.shape, np.ascontiguousarray(values).view(np.uint8))

    def rows(self, first: int, end: int) -> "Tensor":
        """A view of some rows of each matrix."""
        scales, end = self.scales, min(end, self.shape[-2])
        if scales:
            step = math.gcd(scales.rows, first) if scales.values.shape[-2] > 1 else end - first
            blocks = np.arange(first, end, step) // scales.rows
            scales = Scales(scales.values.take(blocks, axis=-2), step, scales.columns)
        shape = *self.shape[:-2], end - first, self.shape[-1]
        bias = None if self.bias is None else self.bias[..., first:end]
        data = self.data[..., first:end, :]
        return replace(self, shape=shape, data=data, scales=scales, bias=bias)


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.data.nbytes for tensor in tensors)


def materialize(tensors: Iterable[Tensor]) -> None:
    """Make the lazy tensors' copies, and keep them."""
    for tensor in tensors:
        if tensor.lazy:
            tensor.lazy.acquire()


@contextmanager
def materialized(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Make the lazy tensors' copies, and free them afterwards unless they are in use elsewhere."""
    with ExitStack() as stack:
        for copy in filter(None, (tensor.lazy for tensor in tensors)):
            copy.acquire()
            stack.callback(copy.release)
        yield
