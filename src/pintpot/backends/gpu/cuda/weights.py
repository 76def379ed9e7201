"""Stores weights in the tiles of `weight_layout.py`."""

from collections.abc import Sequence

from pintpot.backends.gpu import weight_layout
from pintpot.backends.gpu.commands import Buffer, Kernel, KernelLaunch, Stream
from pintpot.backends.gpu.cuda.launch import launch
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.sizes import cdiv
from pintpot.backends.gpu.weights import WeightStore
from pintpot.formats.quants import QUANT_TYPES


class TiledWeights(WeightStore):
    def __init__(self, tiling: Tiling) -> None:
        super().__init__()
        self._tiling = tiling
        self.repack_table("Q8_0")
        words = sum(weight_layout.CODEBOOK_BYTES.values()) // 4
        self.codebooks = self.constant("codebooks", "i32", words, weight_layout.codebooks)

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
        matrices, rows, columns = shape
        tile_bytes = weight_layout.tile_bytes(type_name)
        size = weight_layout.matrix_bytes(type_name, rows, columns)
        tiles = matrices * size // tile_bytes
        batch = self._tiling.batch(16, tiles, 8192)
        return launch(
            "repack.repack",
            (cdiv(tiles, batch), cdiv(tile_bytes, 256)),
            stream=stream,
            source=source,
            target=target.of("i32"),
            moves=self.repack_table(type_name),
            places=places or self.identity,
            matrices=matrices,
            rows=rows,
            row_bytes=QUANT_TYPES[type_name].row_bytes(columns),
            block_bytes=tile_bytes // weight_layout.TILE_ROWS,
            place_words=(place_bytes or size) // 4,
            TILES=batch,
        )

    def repack_kernels(self) -> set[Kernel]:
        """One kernel repacks every type."""
        return {self.repack("Q8_0", (1, 8, 256), self.codebooks.of("u8"), self.codebooks).kernel}
