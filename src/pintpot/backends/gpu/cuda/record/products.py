"""Records products with dense matrices, and the activation between two of them."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from pintpot.backends.gpu.cuda.record.inputs import Input
from pintpot.backends.gpu.cuda.record.recording import Recording, Value
from pintpot.backends.gpu.cuda.weight_layout import FLOAT_TYPES, TILE_ROWS, scale_block
from pintpot.backends.gpu.executor.commands import Buffer
from pintpot.backends.gpu.executor.sizes import blocks_of, row_stride
from pintpot.backends.gpu.executor.weights import scale_count, stored_bytes
from pintpot.core.tensor import Tensor

MOST_LIFTED = 96 << 20
"""Weights of the largest matrix that is unpacked whole."""


def project(
    to: Recording, x: Value, matrices: Sequence[Tensor], given: Input | None = None
) -> list[Value]:
    """The results lie side by side, in one set of rows."""
    ends = list(accumulate(matrix.shape[0] for matrix in matrices))
    out = to.floats(x.rows, ends[-1], row_stride(ends[-1]))
    multiply(to, x, matrices, out, add=False, given=given)
    return [
        out._replace(buffer=out.buffer.at(end - matrix.shape[0]), width=matrix.shape[0])
        for matrix, end in zip(matrices, ends, strict=True)
    ]


def multiply(
    to: Recording,
    x: Value,
    matrices: Sequence[Tensor],
    out: Value,
    add: bool,
    given: Input | None = None,
) -> None:
    """`given` is x's Input, if other products share it."""
    weights, scales = to.store.tensors(*matrices), to.store.scales(*matrices)
    parts, source = _merged(matrices), given or Input(to, x)
    if x.rows.short:
        _matvec(to, weights, scales, parts, source, out, add)
        return
    for part in parts:
        _gemm(to, weights, scales, part, source.for_any(part), out, add)
        weights, scales = weights.at(stored_bytes(part)), scales.at(scale_count(part))
        out = out._replace(buffer=out.buffer.at(part.shape[0]))


def _gemm(
    to: Recording, weights: Buffer, scales: Buffer, part: Tensor, x: Value, out: Value, add: bool
) -> None:
    (height, width), kind, tiling, block = part.shape, part.type, to.tiling, scale_block(part)
    sizes = {"books": to.store.books, "scales": scales, "height": height, "width": width}
    spare = to.scratch.used
    if (
        kind not in FLOAT_TYPES
        and x.rows.size >= tiling.lift_from
        and height * width <= MOST_LIFTED
    ):
        lifted, rows = to.scratch.take("fp16", height * width), tiling.batch(128, height)
        to.launch(
            "gemm.unpack_matrix",
            (blocks_of(width, 128), blocks_of(height, rows)),
            weight_bytes=stored_bytes(part),
            weights=weights,
            out=lifted,
            TYPE=kind,
            BLOCK=block,
            ROWS=rows,
            **sizes,
        )
        weights, kind, block = lifted.of("u8"), "LIFTED", (0, 0)
    tile = tiling.gemm_tile(kind, height, x.rows.size)
    to.launch(
        "gemm.gemm",
        (blocks_of(x.rows.size, tile.first), blocks_of(height, tile.second)),
        warps=tile.warps,
        stages=tile.stages,
        label=f"gemm {part.type} {height} x {width}",
        weight_bytes=stored_bytes(part),
        weights=weights,
        x=x.buffer,
        out=out.buffer,
        count=x.rows.actual,
        stride=out.stride,
        TYPE=kind,
        BLOCK=block,
        TOKENS=tile.first,
        ROWS=tile.second,
        STEP=tiling.gemm_step(kind, width, block[1]),
        ADD=add,
        **sizes,
    )
    to.scratch.used = spare


def _matvec(
    to: Recording,
    weights: Buffer,
    scales: Buffer,
    parts: list[Tensor],
    source: Input,
    out: Value,
    add: bool,
) -> None:
    x = source.plain
    label = " + ".join(f"{part.type} {part.shape[0]}" for part in parts) + f" x {x.width}"
    warps = to.tiling.warps_across(x.width)
    tiled = tuple(to.tiling.part(part, warps) for part in parts)
    starts = [(0, 0, 0, 0)]
    for part, (_, height, _, rows, *_) in zip(parts, tiled, strict=True):
        program, byte, column, scale = starts[-1]
        program, byte = program + blocks_of(height, rows), byte + stored_bytes(part)
        starts.append((program, byte, column + height, scale + scale_count(part)))
    to.launch(
        "matvec.matvec",
        (starts[-1][0] if x.rows.size else 0,),
        warps=warps,
        label=f"matvec {label}",
        weight_bytes=starts[-1][1],
        weights=weights,
        books=to.store.books,
        scales=scales,
        x=x.buffer,
        rotated=source.for_any(*parts).buffer,
        out=out.buffer,
        PARTS=tiled,
        STARTS=tuple(starts),
        STRIDE=out.stride,
        TOKENS=x.rows.room,
        ADD=add,
    )


def _merged(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Neighbours of one type are one taller matrix, once stored. Only its shape has meaning."""
    parts = [matrices[0]]
    for matrix in matrices[1:]:
        last = parts[-1]
        seamless = last.type in FLOAT_TYPES or last.shape[0] % TILE_ROWS == 0
        if matrix.type == last.type and seamless and not (matrix.scales or last.scales):
            parts[-1] = replace(last, shape=(last.shape[0] + matrix.shape[0], last.shape[1]))
        else:
            parts.append(matrix)
    return parts


def swiglu(
    to: Recording, gate: Value, up: Value, each: int = 1, shares: Buffer | None = None
) -> Value:
    """With `each` rows of gates for each of the step's, weighted by their `shares`."""
    out, rows = to.operand(gate.rows, gate.width, each), gate.rows.size * each
    groups = rows * gate.width // 32
    batch = to.tiling.batch(16 if gate.rows.short else 64, groups, 8192)
    to.launch(
        "operands.swiglu",
        (blocks_of(groups, batch),),
        gates=gate.buffer,
        ups=up.buffer,
        shares=shares or out.buffer,
        out=out.buffer,
        rows=rows,
        stride=gate.stride,
        WIDTH=gate.width,
        GROUPS=batch,
        WEIGHTED=shares is not None,
        SHORT=gate.rows.short,
    )
    return out
