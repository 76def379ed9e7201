"""A tensor of weights, in the type that its file has."""

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pintpot.core.deferred import Deferred


@dataclass(frozen=True, eq=False)
class Scales:
    """Factors kept apart from the weights, one for each block of `rows` by `columns`.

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

    A `deferred` tensor from `open_headers` reads as zeros outside `filled`.
    """

    name: str
    type: str  # ggml's name: "F32", "BF16", "Q8_0", "IQ3_S", ...
    shape: tuple[int, ...]
    data: NDArray[np.uint8]
    scales: Scales | None = None
    deferred: Deferred | None = None  # what `data` lies in, if it is a copy

    def rows(self, first: int, end: int) -> "Tensor":
        """A view of some rows of each matrix."""
        scales, end = self.scales, min(end, self.shape[-2])
        if scales:
            step = math.gcd(scales.rows, first) if scales.values.shape[-2] > 1 else end - first
            blocks = np.arange(first, end, step) // scales.rows
            scales = Scales(scales.values.take(blocks, axis=-2), step, scales.columns)
        shape = *self.shape[:-2], end - first, self.shape[-1]
        return replace(self, shape=shape, data=self.data[..., first:end, :], scales=scales)


def fill(tensors: Iterable[Tensor]) -> None:
    """Make the deferred ones' copies, for good."""
    for tensor in tensors:
        if tensor.deferred:
            tensor.deferred.hold()


@contextmanager
def filled(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Make the deferred ones' copies, and free them afterwards unless they are held elsewhere."""
    with ExitStack() as stack:
        for copy in filter(None, (tensor.deferred for tensor in tensors)):
            copy.hold()
            stack.callback(copy.let_go)
        yield
