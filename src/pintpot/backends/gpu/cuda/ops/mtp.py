"""Records what only a multi-token prediction layer needs."""

import numpy as np

from pintpot.backends.gpu.cuda.ops.recording import Recording
from pintpot.backends.gpu.executor.recording import View
from pintpot.backends.gpu.sizes import cdiv, power_of_two
from pintpot.core.ops import Fusion, Norm
from pintpot.core.step import SHORT_SPAN


def previous_hidden(rec: Recording, x: View, norm: Norm) -> View:
    assert rec.layout.mtp
    out, shape = rec.floats(x.rows, x.width, x.width), rec.shape
    common = {
        "x": x.buffer,
        "weight": rec.weights.floats(norm, norm.weight),
        "spans": rec.spans,
        "rings": rec.layout.mtp.rings,
        "slot_stride": rec.layout.slot_bytes // 4,
        "epsilon": norm.epsilon,
        "RING": rec.layout.mtp.length,
        **_row_sizes(x.width),
    }
    longest = shape.rows if shape.long_spans else min(shape.longest_short, shape.rows)
    batch = rec.tiling.batch(1, longest, 128)
    grid = cdiv(longest, batch), shape.spans
    rec.launch(
        "mtp.shift_states", grid, records=rec.row_records, out=out.buffer, ROWS=batch, **common
    )
    kept = min(longest, SHORT_SPAN + 1)
    batch = rec.tiling.batch(1, kept)
    rec.launch("mtp.keep_states", (cdiv(kept, batch), shape.spans), ROWS=batch, **common)
    return out


def join(rec: Recording, first: View, second: View, fusion: Fusion) -> View:
    rows, norms = first.rows, (fusion.first_norm, fusion.second_norm)
    assert norms[0].epsilon == norms[1].epsilon
    out, batch = rec.operand(rows, 2 * first.width), rec.tiling.batch(1, rows.size, 128)
    rec.launch(
        "mtp.join_norms",
        (cdiv(rows.size, batch), 2),
        first=first.buffer,
        second=second.buffer,
        weights=rec.weights.floats(fusion, np.concatenate([norm.weight for norm in norms])),
        out=out.buffer,
        rows=rows.size,
        epsilon=norms[0].epsilon,
        ROWS=batch,
        SHORT=rows.short,
        **_row_sizes(first.width),
    )
    return out


def _row_sizes(width: int) -> dict[str, int]:
    block = power_of_two(width)
    return {"warps": min(max(block // 256, 1), 16), "WIDTH": width, "BLOCK": block}
