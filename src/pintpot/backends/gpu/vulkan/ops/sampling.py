"""Records sampling, and the embedding of its guesses."""

from pintpot.backends.gpu.commands import Buffer, Copy
from pintpot.backends.gpu.executor.recording import View
from pintpot.backends.gpu.executor.selections import RESULT
from pintpot.backends.gpu.executor.tables import DRAFT_BLOCK
from pintpot.backends.gpu.sizes import cdiv
from pintpot.backends.gpu.vulkan.launch import THREADS
from pintpot.backends.gpu.vulkan.ops.recording import Recording
from pintpot.backends.gpu.vulkan.weights import type_code, type_constants
from pintpot.core.candidates import MAX_BIASES, MAX_CANDIDATES, MAX_WINDOW


def sample(rec: Recording, logits: View, selections: Buffer, results: Buffer) -> None:
    rows, listed = logits.rows.size, MAX_BIASES + MAX_WINDOW
    size = cdiv(logits.width, THREADS * THREADS) * THREADS
    blocks = cdiv(logits.width, size)
    maxima = rec.layout.indices("maxima", 2 * THREADS * rec.capacity.step_outputs)
    common = {"logits": logits.buffer, "stride": logits.stride, "selections": selections}
    common["CANDIDATES"] = MAX_CANDIDATES
    grid = cdiv(listed, THREADS), rows
    rec.launch("adjust_logits", grid, results=results, MAX_LISTED=listed, **common)
    common |= {"block_size": size, "maxima": maxima}
    rec.launch("block_maxima", (blocks, rows), **common)
    rec.launch("pick", (1, rows), block_count=blocks, results=results, **common)


def embed_guesses(
    rec: Recording, x: View, results: Buffer, table: Buffer, type_name: str, scale: float
) -> None:
    rec.launch(
        "look_up",
        (x.rows.size,),
        x=x.buffer,
        width=x.width,
        result_length=RESULT,
        scale=scale,
        embeddings=table,
        codebooks=rec.weights.codebooks,
        results=results,
        TYPE=type_code(type_name),
        **type_constants(type_name),
    )


def send_likeliest(rec: Recording, logits: View, target: Buffer) -> None:
    grid = cdiv(logits.width, DRAFT_BLOCK), logits.rows.size
    out = rec.scratch.take("fp32", size := 3 * grid[0] * grid[1])
    sizes = {"width": logits.width, "stride": logits.stride, "block_size": DRAFT_BLOCK}
    rec.launch("likeliest", grid, logits=logits.buffer, results=out, **sizes)
    rec.commands.append(Copy(target, out, 4 * size))
