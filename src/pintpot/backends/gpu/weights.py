"""Gives weights their places on a GPU when a recording first meets them, and uploads them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu import weight_layout
from pintpot.backends.gpu.commands import Arena, Buffer, Copy, Element, Kernel, KernelLaunch, Stream
from pintpot.backends.gpu.sizes import cdiv
from pintpot.core.tensor import Tensor, materialized

UPLOAD_BYTES = 32 << 20
MAX_EXPERTS = 1024


class WeightStore(ABC):
    """Each kernel set has a subclass, which repacks matrices as `weight_layout.py` says."""

    tile_rows = weight_layout.TILE_ROWS  # a matrix can be cut at multiples of this
    matrix_bytes = staticmethod(weight_layout.matrix_bytes)

    def __init__(self) -> None:
        self.arena = Arena("weights")
        self.boundaries: list[int] = []  # where each thing starts
        self._places: dict[Hashable, Buffer] = {}
        self._constants: list[tuple[Buffer, Callable[[], NDArray[Any]]]] = []
        self._tensors: list[tuple[Buffer, Tensor]] = []
        numbers = np.arange(MAX_EXPERTS, dtype=np.int32)
        self.identity = self.constant("identity", "i32", MAX_EXPERTS, lambda: numbers)
        self.no_scales = self.identity.of("fp32")  # passed for a tensor that has none, and not read

    def repack_table(self, type_name: str) -> Buffer | None:
        """Reserves what `repack` reads. None for a type that keeps the file's layout."""
        if type_name in weight_layout.FLOAT_TYPES:
            return None
        count = cdiv(weight_layout.tile_bytes(type_name), 256) * 33 * 64
        return self.constant(
            ("moves", type_name), "i32", count, lambda: weight_layout.moves(type_name)
        )

    @abstractmethod
    def repack(
        self,
        type_name: str,
        shape: Sequence[int],
        source: Buffer,
        target: Buffer,
        places: Buffer | None = None,
        stream: Stream = "compute",
        place_bytes: int = 0,
    ) -> KernelLaunch:
        """From the file's bytes of [matrices, rows, columns], to those `places` of a stack.

        Places are `place_bytes` apart, or by default one matrix.
        """

    @abstractmethod
    def repack_kernels(self) -> set[Kernel]: ...

    def stored_bytes(self, tensor: Tensor) -> int:
        """Of one matrix, even if the tensor is a stack."""
        return self.matrix_bytes(tensor.type, *tensor.shape[-2:])

    def _take(self, element: Element, count: int) -> Buffer:
        self.boundaries.append(self.arena.used)
        return self.arena.take(element, count)

    def constant(
        self, key: Hashable, element: Element, count: int, make: Callable[[], NDArray[Any]]
    ) -> Buffer:
        if key not in self._places:
            self._places[key] = self._take(element, count)
            self._constants.append((self._places[key], make))
        return self._places[key]

    def floats(self, owner: Hashable, values: NDArray[np.float32]) -> Buffer:
        return self.constant(owner, "fp32", values.size, lambda: values)

    def tensors(self, *tensors: Tensor) -> Buffer:
        """Matrices or stacks, end to end."""
        if tensors not in self._places:
            sizes = [self.stored_bytes(each) * int(np.prod(each.shape[:-2])) for each in tensors]
            place = self._places[tensors] = self._take("u8", sum(sizes))
            for tensor, size in zip(tensors, sizes, strict=True):
                self._tensors.append((place, tensor))
                self.repack_table(tensor.type)
                place = place.at(size)
        return self._places[tensors]

    def scales(self, *tensors: Tensor) -> Buffer:
        """Those of matrices or stacks, end to end. They stay here even if the weights do not."""
        values = [tensor.scales.values for tensor in tensors if tensor.scales]
        if not values:
            return self.no_scales
        count = sum(each.size for each in values)
        return self.constant(
            ("scales", tensors), "fp32", count, lambda: np.concatenate(values, axis=None)
        )

    def biases(self, *tensors: Tensor) -> Buffer | None:
        """End to end, with zeros for a tensor that has none. None if none has any."""
        if all(tensor.bias is None for tensor in tensors):
            return None
        values = [np.zeros(t.shape[:-1], np.float32) if t.bias is None else t.bias for t in tensors]
        return self.floats(("biases", tensors), np.concatenate(values, axis=None))

    def alias(self, part: Tensor, whole: Tensor, first_row: int) -> None:
        """`part` is the rows of `whole` from `first_row`, a multiple of `tile_rows`."""
        offset = self.matrix_bytes(whole.type, first_row, whole.shape[1])
        self._places[(part,)] = self.tensors(whole).at(offset)
        self.scales(part)
        self.biases(part)

    def uploads(self, staging: Buffer) -> Iterator[Copy | KernelLaunch]:
        """Everything that has a place. `staging` has room for UPLOAD_BYTES."""
        for place, make in self._constants:
            values = np.ascontiguousarray(make())
            yield Copy(place, values.reshape(-1).view(np.uint8), values.nbytes)
        for place, tensor in self._tensors:
            with materialized([tensor]):
                yield from self.upload(tensor, place, staging)

    def upload(
        self, tensor: Tensor, place: Buffer, staging: Buffer
    ) -> Iterator[Copy | KernelLaunch]:
        """One tensor, which is `materialized`, to any place."""
        for piece in _pieces(tensor.data, self.tile_rows):
            if self.repack_table(tensor.type) is None:
                yield from copy_matrices(place, piece)
            else:
                yield from copy_matrices(staging, piece)
                shape = *piece.shape[:2], tensor.shape[-1]
                yield self.repack(tensor.type, shape, staging, place)
            size = self.matrix_bytes(tensor.type, piece.shape[1], tensor.shape[-1])
            place = place.at(len(piece) * size)


def copy_matrices(
    target: Buffer, stack: NDArray[np.uint8], stream: Stream = "compute"
) -> list[Copy]:
    """The halves of a fused tensor have gaps between their matrices."""
    if stack.flags.c_contiguous:
        return [Copy(target, stack, stack.nbytes, stream)]
    return [
        Copy(target.at(i * each.nbytes), each, each.nbytes, stream) for i, each in enumerate(stack)
    ]


def _pieces(data: NDArray[np.uint8], tile_rows: int) -> Iterator[NDArray[np.uint8]]:
    """[matrices, rows, bytes] in order: whole matrices, or whole tiles' rows of one."""
    stack = data if data.ndim == 3 else data[None]
    if matrices := UPLOAD_BYTES // stack[0].nbytes:
        yield from (stack[first : first + matrices] for first in range(0, len(stack), matrices))
        return
    rows = max(UPLOAD_BYTES // stack.shape[2] // tile_rows, 1) * tile_rows
    for matrix in stack:
        yield from (matrix[None, first : first + rows] for first in range(0, len(matrix), rows))
