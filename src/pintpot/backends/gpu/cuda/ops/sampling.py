"""Records sampling, and the embedding of its guesses."""

from math import isqrt

from pintpot.backends.gpu.commands import Buffer, Copy
from pintpot.backends.gpu.cuda.ops.recording import Recording
from pintpot.backends.gpu.executor.recording import View
from pintpot.backends.gpu.executor.selections import RESULT
from pintpot.backends.gpu.executor.tables import DRAFT_BLOCK
from pintpot.backends.gpu.sizes import cdiv, power_of_two
from pintpot.core.candidates import MAX_CANDIDATES


def sample(rec: Recording, logits: View, selections: Buffer, results: Buffer) -> None:
    rows, side = logits.rows.size, power_of_two(isqrt(logits.width - 1) + 1)
    maxima = rec.layout.indices("maxima", 2 * side * rec.capacity.step_outputs).of("i64")
    common = {"logits": logits.buffer, "selections": selections, "stride": logits.stride}
    common |= {"maxima": maxima, "results": results, "SIDE": side}
    blocks = rec.tiling.batch(min(4, side), side)
    sizes = {"BLOCKS": blocks, "TILE": rec.tiling.batch(64, 256), "RESULT": RESULT}
    rec.launch("sampling.block_maxima", (side // blocks, rows), **sizes, **common)
    rec.launch("sampling.pick", (rows,), CANDIDATES=MAX_CANDIDATES, **common)


def embed_guesses(
    rec: Recording, x: View, results: Buffer, table: Buffer, type_name: str, scale: float
) -> None:
    rec.launch(
        "sampling.look_up",
        (cdiv(x.width, 8 * 128), x.rows.size),
        warps=1,
        table=table,
        codebooks=rec.weights.codebooks,
        results=results,
        out=x.buffer,
        scale=float(scale),
        TYPE=type_name,
        WIDTH=x.width,
        RESULT=RESULT,
        QUADS=8,
    )


def send_likeliest(rec: Recording, logits: View, target: Buffer) -> None:
    grid = cdiv(logits.width, DRAFT_BLOCK), logits.rows.size
    out = rec.scratch.take("fp32", size := 3 * grid[0] * grid[1])
    sizes = {"width": logits.width, "stride": logits.stride, "BLOCK": DRAFT_BLOCK}
    rec.launch("sampling.likeliest", grid, warps=8, logits=logits.buffer, out=out, **sizes)
    rec.commands.append(Copy(target, out, 4 * size))
