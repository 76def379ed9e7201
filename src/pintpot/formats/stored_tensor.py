"""A tensor in a file, which will be used in place, copied lazily, or stacked with others."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pintpot.core.tensor import LazyBuffer, Scales, Tensor
from pintpot.formats.files import release_pages
from pintpot.formats.quants import QUANT_TYPES


@dataclass(frozen=True)
class StoredTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    write: Callable[[NDArray[np.uint8]], None]  # fills an array with the tensor's `data`
    scales: Scales | None = None
    in_place: NDArray[np.uint8] | None = None  # the data, if the file has it in that form already

    @classmethod
    def of(cls, name: str, stored: Tensor, scales: Scales | None = None) -> "StoredTensor":
        def write(out: NDArray[np.uint8]) -> None:
            out[...] = stored.data
            release_pages(stored.data)

        return cls(name, stored.type, stored.shape, write, scales, stored.data)

    def tensor(self) -> Tensor:
        kind, data = QUANT_TYPES[self.type], self.in_place
        # Old safetensors writers did not pad the header, so floats may be misaligned.
        if data is not None and (
            kind.block_weights > 1 or data.ctypes.data % kind.block_bytes == 0
        ):
            return Tensor(self.name, self.type, self.shape, data, self.scales)
        copy = LazyBuffer((*self.shape[:-1], kind.row_bytes(self.shape[-1])), self.write)
        return Tensor(self.name, self.type, self.shape, copy.data, self.scales, copy)
