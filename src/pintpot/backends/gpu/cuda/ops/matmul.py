"""Records products with dense matrices, and the activation between two of them."""

from collections.abc import Sequence
from itertools import accumulate
from math import isfinite
from typing import NamedTuple

from pintpot.backends.gpu.commands import Buffer
from pintpot.backends.gpu.cuda.ops.recording import MatmulInput, Recording
from pintpot.backends.gpu.executor.batch import EXACT_ROWS
from pintpot.backends.gpu.executor.recording import View
from pintpot.backends.gpu.sizes import cdiv, row_stride
from pintpot.backends.gpu.weight_layout import FLOAT_TYPES, merged, scale_block, scale_count
from pintpot.core.ops import FeedForward, Glu
from pintpot.core.tensor import Tensor

MAX_DEQUANTIZED = 96 << 20
"""Weights of the largest matrix that is unpacked whole."""


def project(rec: Recording, x: MatmulInput, matrices: Sequence[Tensor]) -> list[View]:
    """The results lie side by side, in one set of rows."""
    ends = list(accumulate(matrix.shape[0] for matrix in matrices))
    out = rec.floats(x.plain.rows, ends[-1], row_stride(ends[-1]))
    multiply(rec, x, matrices, out, add=False)
    return [
        out._replace(buffer=out.buffer.at(end - matrix.shape[0]), width=matrix.shape[0])
        for matrix, end in zip(matrices, ends, strict=True)
    ]


def multiply(
    rec: Recording, x: MatmulInput, matrices: Sequence[Tensor], out: View, add: bool
) -> None:
    if x.plain.rows.short:
        matvec(rec, x, matrices, out, add, rec.tiling.warps_across(x.plain.width))
        return
    weights, scales = rec.weights.tensors(*matrices), rec.weights.scales(*matrices)
    biases = rec.weights.biases(*matrices)
    for part in merged(matrices):
        _gemm(rec, (weights, scales, biases), part, x.for_any(part), out, add)
        biases = biases and biases.at(part.shape[0])
        weights, scales = weights.at(rec.weights.stored_bytes(part)), scales.at(scale_count(part))
        out = out._replace(buffer=out.buffer.at(part.shape[0]))


def _gemm(
    rec: Recording,
    stored: tuple[Buffer, Buffer, Buffer | None],
    part: Tensor,
    x: View,
    out: View,
    add: bool,
) -> None:
    weights, scales, biases = stored
    (height, width), kind, tiling, block = part.shape, part.type, rec.tiling, scale_block(part)
    sizes = {"codebooks": rec.weights.codebooks, "scales": scales, "height": height, "width": width}
    spare = rec.scratch.used
    pays = x.rows.size >= tiling.dequant_from and height * width <= MAX_DEQUANTIZED
    if pays and kind not in FLOAT_TYPES:
        halves, rows = rec.scratch.take("fp16", height * width), tiling.batch(64, height)
        rec.launch(
            "gemm.unpack_matrix",
            (cdiv(width, 128), cdiv(height, rows)),
            warps=2,
            weight_bytes=rec.weights.stored_bytes(part),
            weights=weights,
            out=halves,
            TYPE=kind,
            BLOCK=block,
            ROWS=rows,
            **sizes,
        )
        weights, kind, block = halves.of("u8"), "DEQUANTIZED", (0, 0)
    tile = tiling.gemm_tile(kind, height, x.rows.size)
    rec.launch(
        "gemm.gemm",
        (cdiv(x.rows.size, tile.m), cdiv(height, tile.n)),
        warps=tile.warps,
        stages=tile.stages,
        label=f"gemm {part.type} {height} x {width}",
        weight_bytes=rec.weights.stored_bytes(part),
        weights=weights,
        biases=biases or scales,
        BIASED=biases is not None,
        x=x.buffer,
        out=out.buffer,
        count=x.rows.actual,
        stride=out.stride,
        TYPE=kind,
        BLOCK=block,
        TOKENS=tile.m,
        ROWS=tile.n,
        STEP=tiling.gemm_step(kind, width, block[1]),
        ADD=add,
        **sizes,
    )
    rec.scratch.used = spare


def matvec(
    rec: Recording,
    source: MatmulInput,
    matrices: Sequence[Tensor],
    out: View,
    add: bool,
    warps: int,
) -> None:
    x, parts = source.plain, merged(matrices)
    label = " + ".join(f"{part.type} {part.shape[0]}" for part in parts) + f" x {x.width}"
    tiled = tuple(rec.tiling.part(part, warps) for part in parts)
    starts = [(0, 0, 0, 0)]
    for part, (_, height, _, rows, *_) in zip(parts, tiled, strict=True):
        program, byte, column, scale = starts[-1]
        program, byte = program + cdiv(height, rows), byte + rec.weights.stored_bytes(part)
        starts.append((program, byte, column + height, scale + scale_count(part)))
    groups, biases = cdiv(x.rows.room, EXACT_ROWS), rec.weights.biases(*matrices)
    rec.part(
        "matvec.matvec",
        starts[-1][0] * groups,
        warps=warps,
        label=f"matvec {label}",
        weight_bytes=starts[-1][1],
        weights=rec.weights.tensors(*matrices),
        codebooks=rec.weights.codebooks,
        scales=rec.weights.scales(*matrices),
        biases=biases or rec.weights.no_scales,
        x=x.buffer,
        rotated=source.for_any(*parts).buffer,
        out=out.buffer,
        count=x.rows.actual,
        PARTS=tiled,
        STARTS=tuple(starts),
        STRIDE=out.stride,
        TOKENS=min(x.rows.room, EXACT_ROWS),
        GROUPS=groups,
        BIASED=biases is not None,
        ADD=add,
    )


class Choices(NamedTuple):
    """Of experts: `each` for each of the step's rows."""

    each: int
    shares: Buffer
    numbers: Buffer
    block: FeedForward


def glu_constants(glu: Glu) -> tuple[float, ...]:
    """The GLU of `kernels.operands.activate`."""
    limit = glu.limit if isfinite(glu.limit) else 0
    return tuple(map(float, (glu.slope, glu.cubic, limit, glu.offset)))


def glu(rec: Recording, gate: View, up: View, kind: Glu, choices: Choices | None = None) -> View:
    each, unused = choices.each if choices else 1, gate.buffer
    biases = choices and rec.weights.biases(choices.block.gate, choices.block.up)
    out, rows = rec.operand(gate.rows, gate.width, each), gate.rows.size * each
    groups = rows * gate.width // 32
    batch = rec.tiling.batch(16 if gate.rows.short else 64, groups, 8192)
    rec.part(
        "operands.glu",
        cdiv(groups, batch),
        small=gate.rows.short,
        gates=gate.buffer,
        ups=up.buffer,
        shares=choices.shares if choices else unused,
        numbers=choices.numbers if choices else unused,
        biases=biases or unused,
        out=out.buffer,
        rows=rows,
        stride=gate.stride,
        WIDTH=gate.width,
        GROUPS=batch,
        GLU=glu_constants(kind),
        WEIGHTED=choices is not None,
        BIASED=choices.block.gate.shape[0] if choices and biases else 0,
        SHORT=gate.rows.short,
    )
    return out
