"""Records products with dense matrices."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from pintpot.backends.gpu.commands import Buffer
from pintpot.backends.gpu.executor.recording import RowCount, View
from pintpot.backends.gpu.sizes import cdiv, power_of_two, row_stride
from pintpot.backends.gpu.vulkan.ops.recording import Recording, Source
from pintpot.backends.gpu.vulkan.weights import matrix_constants, type_constants
from pintpot.backends.gpu.weight_layout import FLOAT_TYPES, merged, scale_count
from pintpot.core.tensor import Tensor
from pintpot.formats import turboquant

MATVEC_TOKENS, MATVEC_PARTS, GEMM_ROWS = 8, 4, 128
STAGED_RECORDS = 256
"""Groups of 32 values that a matvec holds in shared memory, over all its tokens."""

_FORMS = "for_floats", "for_quants", "for_rotated"
_RECORD_WORDS = 20  # at most: see `operands.glsl`


def form_of(matrix: Tensor) -> str:
    """The operand that it needs."""
    return _FORMS[(matrix.type not in FLOAT_TYPES) + (matrix.type in turboquant.LEVELS)]


def prepare(
    rec: Recording,
    source: Source,
    matrices: Sequence[Tensor] = (),
    for_gemm: bool = False,
    each: int = 1,
    out: View | None = None,
) -> dict[str, Buffer]:
    """The operands that the matrices need, with `each` rows for each of the step's.

    Given `out`, the source's rows are stored there as floats.
    """
    x, other, forms = source.x, source.other, {form_of(matrix) for matrix in matrices}
    words = x.rows.size * each * x.width // 32 * _RECORD_WORDS
    operands = {form: rec.scratch.take("i32", words) for form in sorted(forms)}
    rec.launch(
        "prepare",
        (x.rows.size * each,),
        x=x.buffer,
        stride=x.stride,
        other=other and other.buffer,
        other_stride=other and other.stride,
        gains=rec.gains(source),
        count=x.rows.actual,
        each=each,
        results=out and out.buffer,
        out_stride=out and out.stride,
        WIDTH=x.width,
        WANTED=sum(1 << _FORMS.index(form) for form in forms) + 8 * bool(out),
        FOR_GEMM=for_gemm,
        NEGATED=turboquant.NEGATED,
        **source.constants,
        **operands,
    )
    return operands


def project(
    rec: Recording,
    source: Source,
    matrices: Sequence[Tensor],
    operands: dict[str, Buffer] | None = None,
) -> list[View]:
    """The results lie side by side, in one set of rows."""
    ends = list(accumulate(matrix.shape[0] for matrix in matrices))
    out = rec.floats(source.x.rows, ends[-1], row_stride(ends[-1]))
    multiply(rec, source, matrices, out, False, operands)
    return [
        out._replace(buffer=out.buffer.at(end - matrix.shape[0]), width=matrix.shape[0])
        for matrix, end in zip(matrices, ends, strict=True)
    ]


def multiply(
    rec: Recording,
    source: Source,
    matrices: Sequence[Tensor],
    out: View,
    add: bool,
    operands: dict[str, Buffer] | None = None,
) -> None:
    """`operands` are for a GEMM, if the caller has them already."""
    rows, spare = source.x.rows, rec.scratch.used
    weights, scales = rec.weights.tensors(*matrices), rec.weights.scales(*matrices)
    biases = rec.weights.biases(*matrices)
    if rows.size > 1 and not operands:
        operands = prepare(rec, source, matrices, for_gemm=not rows.short)
    if rows.short:
        places: dict[str, Any] = {"weights": weights, "scales": scales, "biases": biases}
        _matvec(rec, source, merged(matrices), out, add, places | (operands or {}))
    for part in () if rows.short else merged(matrices):
        assert operands
        places = {"weights": weights, "scales": scales, "biases": biases}
        gemm(rec, part, rows, operands[form_of(part)], out.buffer, out.stride, add=add, **places)
        weights, scales = weights.at(rec.weights.stored_bytes(part)), scales.at(scale_count(part))
        out = out._replace(buffer=out.buffer.at(part.shape[0]))
        biases = biases and biases.at(part.shape[0])
    rec.scratch.used = spare


def gemm(
    rec: Recording,
    matrix: Tensor,
    rows: RowCount,
    operand: Buffer,
    out: Buffer,
    stride: int,
    experts: int = 0,
    used: int = 1,
    **parameters: Any,
) -> None:
    """With `experts`, for so many of a stack, of which each row has chosen `used`."""
    height, width = matrix.shape[-2:]
    blocks, count = cdiv(height, GEMM_ROWS), matrix.shape[0] if experts else 1
    # Half as many again as the mean, so that most experts need one tile.
    typical = cdiv(3 * rows.size * used, 2 * count) if experts else rows.size
    tokens = min(max(power_of_two(typical), 16), 64)
    if not experts and blocks * cdiv(rows.size, tokens) < rec.workgroups // 4:
        tokens = 16
    # Routing is uneven, so a few workgroups share each expert's tokens.
    ways = (
        min(cdiv(rows.size, tokens), 4 * cdiv(typical, tokens))
        if experts
        else cdiv(rows.size, tokens)
    )
    rec.launch(
        "gemm",
        (ways * blocks * max(experts, 1),),
        label=f"{'grouped ' * bool(experts)}gemm {matrix.type} {height} x {width}",
        weight_bytes=min(max(experts, 1), rows.size * used) * rec.weights.stored_bytes(matrix),
        flops=2 * height * width * (rows.size * used + experts * tokens),
        operand=operand,
        results=out,
        out_stride=stride,
        count=rows.actual,
        height=height,
        groups=width // 32,
        ways=ways,
        codebooks=rec.weights.codebooks,
        TOKENS=tokens,
        GROUPED=bool(experts),
        BIASED=parameters["biases"] is not None,
        **matrix_constants(matrix),
        **type_constants(matrix.type),
        **parameters,
    )


def matvec_constants(tokens: int, groups: int, *matrices: Tensor) -> dict[str, Any]:
    """For `matvec.glsl`, over an input of that many groups."""
    return type_constants(*(matrix.type for matrix in matrices)) | {
        "TOKENS": tokens,
        "STAGED": min(cdiv(groups, 32) * 32, STAGED_RECORDS // tokens),
        "ANY_FLOATS": any(matrix.type in FLOAT_TYPES for matrix in matrices),
    }


def _matvec(
    rec: Recording,
    source: Source,
    parts: Sequence[Tensor],
    out: View,
    add: bool,
    places: dict[str, Any],
) -> None:
    assert len(parts) <= MATVEC_PARTS
    x, height = source.x, sum(part.shape[0] for part in parts)
    tokens = min(power_of_two(max(x.rows.size, 1)), MATVEC_TOKENS)
    tiles, constants = rec.row_tiles(height, 4), matvec_constants(tokens, x.width // 32, *parts)
    first_byte = first_scale = 0
    for index, part in enumerate(parts):
        constants |= matrix_constants(part, f"{{}}_{index}") | {
            f"HEIGHT_{index}": part.shape[0],
            f"BYTE_{index}": first_byte,
            f"SCALE_{index}": first_scale,
        }
        first_byte += rec.weights.stored_bytes(part)
        first_scale += scale_count(part)
    if tokens == 1:
        constants |= source.constants
        other = source.other and source.other.buffer
        places |= {"x": x.buffer, "other": other, "gains": rec.gains(source)}
    token_blocks = cdiv(x.rows.size, tokens)
    label = " + ".join(f"{part.type} {part.shape[0]}" for part in parts)
    rec.launch(
        "matvec",
        (token_blocks * sum(cdiv(part.shape[0], 8 * tiles) for part in parts),),
        label=f"matvec {label} x {x.width}",
        weight_bytes=first_byte,
        flops=2 * height * x.width * x.rows.size,
        results=out.buffer,
        count=x.rows.actual,
        token_blocks=token_blocks,
        codebooks=rec.weights.codebooks,
        WIDTH=x.width,
        OUT_STRIDE=out.stride,
        ADD=add,
        BIASED=places["biases"] is not None,
        ROW_TILES=tiles,
        **places,
        **constants,
    )
