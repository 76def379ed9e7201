"""Tile sizes and launch settings. Two blocks of each text kernel fit on a consumer GPU's SM."""

from dataclasses import dataclass, replace
from math import gcd

from pintpot.backends.gpu.sizes import cdiv, power_of_two
from pintpot.backends.gpu.weight_layout import FLOAT_TYPES, scale_block
from pintpot.core.ops import Attention
from pintpot.core.step import PAGE_TOKENS
from pintpot.core.tensor import Tensor


@dataclass(frozen=True)
class Tile:
    m: int  # tokens of a GEMM, or queries of attention
    n: int  # rows of a GEMM, or keys of attention
    warps: int
    stages: int


@dataclass(frozen=True)
class Tiling:
    multiprocessors: int
    # The interpreter's time follows the number of programs, so it gets few and large ones.
    coarse: bool = False
    hopper: bool = False  # from 64 rows, its tensor cores read shared memory, sparing registers
    fused: bool = True  # small kernels run in the launch of the next: see `kernels/fused.py`

    matvec_warps: int = 4  # at least
    # Two threads to a row: with one, Triton stores the unpacked tile two bytes at a time.
    gemm: Tile = Tile(64, 64, 4, 2)
    float_gemm: Tile = Tile(64, 64, 4, 3)
    dequant_gemm: Tile = Tile(128, 128, 4, 4)
    dequant_from: int = 512  # tokens
    decode_attention: Tile = Tile(16, 32, 4, 3)
    prefill_attention: Tile = Tile(64, 16, 4, 1)  # one block loads while the other multiplies
    quantised_attention: Tile = Tile(32, 16, 4, 2)  # in prefill, where more queries would spill
    hopper_attention: Tile = Tile(64, 32, 4, 2)
    wide_attention: Tile = Tile(32, 16, 4, 1)  # for heads of 512
    attention_waves: int = 2
    delta_step_values: int = 32
    delta_prepare_warps: int = 4
    delta_scan: Tile = Tile(0, 32, 4, 2)

    def batch(self, fine: int, everything: int, most: int = 1024) -> int:
        """How many things one program takes."""
        return min(power_of_two(everything), max(most, fine)) if self.coarse else fine

    def warps_across(self, width: int) -> int:
        """A thread for each quad of eight whole rows, within reason."""
        return max(self.matvec_warps, min(power_of_two(cdiv(width, 256)) // 2, 8))

    def part(self, matrix: Tensor, warps: int) -> tuple[str, int, int, int, int, int, int]:
        """The PART of `kernels.matvec.fetch_rows`."""
        type_name, (height, width) = matrix.type, matrix.shape[-2:]
        across, threads = power_of_two(cdiv(width, 256)), 32 * warps
        if type_name in FLOAT_TYPES:
            tiles = min(across, 8)
            rows, least = max(threads // ((4 if type_name == "FP8" else 8) * tiles), 1), 1
        else:
            each = threads // 16
            tiles = max(min(across, each), 1)
            rows, least = 8 * max(each // tiles, 1), 8
        rows = max(self.batch(rows, height, 512), least)
        return type_name, height, width, rows, tiles, *scale_block(matrix)

    def gemm_tile(self, type_name: str, height: int, tokens: int, stacks: int = 1) -> Tile:
        """`tokens` is how many a typical one of `stacks` matrices meets."""
        tile = self.float_gemm if type_name in FLOAT_TYPES else self.gemm
        if self.coarse:
            rows = max(min(power_of_two(height), 1024), 16)
            return replace(tile, m=min(max(power_of_two(tokens), 16), 512), n=rows)
        tile = self.dequant_gemm if type_name == "DEQUANTIZED" else tile
        m, n = min(max(power_of_two(tokens), 32), tile.m), tile.n
        least_rows = 16 if type_name in FLOAT_TYPES else 64
        while stacks * cdiv(height, n) * cdiv(tokens, m) < self.multiprocessors:
            if n > max(m // 2, least_rows):
                n //= 2
            elif m > 16:
                m //= 2
            else:
                break
        return replace(tile, m=m, n=n)

    @property
    def attention_programs(self) -> int:
        """Depth is split until there are about this many."""
        return 8 if self.coarse else self.attention_waves * self.multiprocessors

    def attention_tile(self, layer: Attention, tokens: int, long: bool, quantised: bool) -> Tile:
        group = layer.heads // layer.kv_heads
        queries = min(power_of_two(group * tokens), 1024 if self.coarse else 64)
        prefill = self.quantised_attention if quantised else self.prefill_attention
        if quantised and layer.head_size == 64:  # for its one-byte scales, Triton needs 32 keys
            prefill = replace(prefill, n=32)
        if self.hopper and queries == 64:
            prefill = self.hopper_attention
        elif self.hopper and quantised:  # four warps would spill
            prefill = replace(self.hopper_attention, m=32, warps=8)
        tile = prefill if long else self.decode_attention
        if self.coarse:
            return replace(tile, m=max(queries, 16), n=PAGE_TOKENS)
        if layer.window:  # it reads no page table, which takes a stage of its own
            tile = replace(tile, stages=min(tile.stages, 2))
        if layer.head_size > 256:
            tile = replace(self.wide_attention, m=16)
            prefill = tile if quantised else self.wide_attention
        if queries <= tile.m:
            return tile
        return replace(prefill, m=min(queries, max(prefill.m, power_of_two(group))))

    def gemm_step(self, type_name: str, width: int, scale_columns: int) -> int:
        most = 32 if type_name == "DEQUANTIZED" else 64 if type_name in FLOAT_TYPES else 128
        return gcd(width, scale_columns, 128 if self.coarse else most)
