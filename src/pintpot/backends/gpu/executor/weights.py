"""Gives weights their places on a GPU when a recording first meets them, and uploads them."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.cuda import weight_layout
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.executor.commands import (
    Arena,
    Buffer,
    Copy,
    Element,
    KernelLaunch,
    Lane,
    launch,
)
from pintpot.backends.gpu.executor.sizes import blocks_of
from pintpot.core.tensor import Tensor, filled
from pintpot.formats.quants import QUANT_TYPES

UPLOAD_BYTES = 32 << 20
MOST_EXPERTS = 1024


def stored_bytes(tensor: Tensor) -> int:
    """One matrix's, on a GPU."""
    return weight_layout.matrix_bytes(tensor.type, *tensor.shape[-2:])


def scale_count(tensor: Tensor) -> int:
    return tensor.scales.values.size if tensor.scales else 0


class Store:
    def __init__(self, tiling: Tiling) -> None:
        self.arena = Arena("weights")
        self._tiling = tiling
        self._places: dict[Hashable, Buffer] = {}
        self._constants: list[tuple[Buffer, Callable[[], NDArray[Any]]]] = []
        self._tensors: list[tuple[Buffer, Tensor]] = []
        self.moves("Q8_0")
        self.books = self.constant(
            "books", "i32", sum(weight_layout.BOOK_BYTES.values()) // 4, weight_layout.books
        )
        self.counting = self.constant(
            "counting", "i32", MOST_EXPERTS, lambda: np.arange(MOST_EXPERTS, dtype=np.int32)
        )

    def constant(
        self, key: Hashable, element: Element, count: int, make: Callable[[], NDArray[Any]]
    ) -> Buffer:
        if key not in self._places:
            self._places[key] = self.arena.take(element, count)
            self._constants.append((self._places[key], make))
        return self._places[key]

    def floats(self, owner: Hashable, values: NDArray[np.float32]) -> Buffer:
        return self.constant(owner, "fp32", values.size, lambda: values)

    def tensors(self, *tensors: Tensor) -> Buffer:
        """Matrices or stacks, end to end."""
        if tensors not in self._places:
            sizes = [stored_bytes(each) * int(np.prod(each.shape[:-2])) for each in tensors]
            place = self._places[tensors] = self.arena.take("u8", sum(sizes))
            for tensor, size in zip(tensors, sizes, strict=True):
                self._tensors.append((place, tensor))
                self.moves(tensor.type)
                place = place.at(size)
        return self._places[tensors]

    def scales(self, *tensors: Tensor) -> Buffer:
        """Those of matrices or stacks, end to end. They stay here even if the weights do not."""
        values = [tensor.scales.values for tensor in tensors if tensor.scales]
        if not values:
            return self.books.of("fp32")  # never read
        count = sum(each.size for each in values)
        return self.constant(
            ("scales", tensors), "fp32", count, lambda: np.concatenate(values, axis=None)
        )

    def alias(self, part: Tensor, whole: Tensor, first_row: int) -> None:
        """`part` is the rows of `whole` from `first_row`, a multiple of TILE_ROWS."""
        offset = weight_layout.matrix_bytes(whole.type, first_row, whole.shape[1])
        self._places[(part,)] = self.tensors(whole).at(offset)
        self.scales(part)

    def moves(self, type_name: str) -> Buffer | None:
        if type_name in weight_layout.FLOAT_TYPES:
            return None
        count = blocks_of(weight_layout.tile_bytes(type_name), 256) * 33 * 64
        return self.constant(
            ("moves", type_name), "i32", count, lambda: weight_layout.moves(type_name)
        )

    def repack(
        self,
        type_name: str,
        shape: Sequence[int],
        source: Buffer,
        target: Buffer,
        places: Buffer | None = None,
        lane: Lane = "compute",
    ) -> KernelLaunch:
        """From the file's bytes of [matrices, rows, columns] quantised weights, to tiles."""
        matrices, rows, columns = shape
        tile_bytes = weight_layout.tile_bytes(type_name)
        tiles = matrices * weight_layout.matrix_bytes(type_name, rows, columns) // tile_bytes
        batch = self._tiling.batch(16, tiles, 8192)
        return launch(
            "repack.repack",
            (blocks_of(tiles, batch), blocks_of(tile_bytes, 256)),
            lane=lane,
            source=source,
            target=target.of("i32"),
            moves=self.moves(type_name),
            places=places or self.counting,
            matrices=matrices,
            rows=rows,
            row_bytes=QUANT_TYPES[type_name].row_bytes(columns),
            block_bytes=tile_bytes // weight_layout.TILE_ROWS,
            TILES=batch,
        )

    def any_repack(self) -> KernelLaunch:
        """One kernel repacks every type. This names it, for the compiler."""
        return self.repack("Q8_0", (1, 8, 256), self.books.of("u8"), self.books)

    def uploads(self, staging: Buffer) -> Iterator[Copy | KernelLaunch]:
        """Everything that has a place. `staging` has room for UPLOAD_BYTES."""
        for place, make in self._constants:
            values = np.ascontiguousarray(make())
            yield Copy(place, values.reshape(-1).view(np.uint8), values.nbytes)
        for place, tensor in self._tensors:
            with filled([tensor]):
                yield from self._upload(tensor, place, staging)

    def _upload(
        self, tensor: Tensor, place: Buffer, staging: Buffer
    ) -> Iterator[Copy | KernelLaunch]:
        for piece in _pieces(tensor.data):
            if tensor.type in weight_layout.FLOAT_TYPES:
                yield from copy_matrices(place, piece)
            else:
                yield from copy_matrices(staging, piece)
                shape = *piece.shape[:2], tensor.shape[-1]
                yield self.repack(tensor.type, shape, staging, place)
            size = weight_layout.matrix_bytes(tensor.type, piece.shape[1], tensor.shape[-1])
            place = place.at(len(piece) * size)


def copy_matrices(target: Buffer, stack: NDArray[np.uint8], lane: Lane = "compute") -> list[Copy]:
    """The halves of a fused tensor have gaps between their matrices."""
    if stack.flags.c_contiguous:
        return [Copy(target, stack, stack.nbytes, lane)]
    return [
        Copy(target.at(i * each.nbytes), each, each.nbytes, lane) for i, each in enumerate(stack)
    ]


def _pieces(data: NDArray[np.uint8]) -> Iterator[NDArray[np.uint8]]:
    """[matrices, rows, bytes] in order: whole matrices, or whole tiles' rows of one."""
    stack = data if data.ndim == 3 else data[None]
    if matrices := UPLOAD_BYTES // stack[0].nbytes:
        yield from (stack[first : first + matrices] for first in range(0, len(stack), matrices))
        return
    rows = (
        max(UPLOAD_BYTES // stack.shape[2] // weight_layout.TILE_ROWS, 1) * weight_layout.TILE_ROWS
    )
    for matrix in stack:
        yield from (matrix[None, first : first + rows] for first in range(0, len(matrix), rows))
