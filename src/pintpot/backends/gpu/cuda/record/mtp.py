"""Records what only a multi-token prediction layer needs."""

import numpy as np

from pintpot.backends.gpu.cuda.record.recording import Recording, Value
from pintpot.backends.gpu.executor.sizes import blocks_of, power_of_two
from pintpot.core.ops import Fusion, Norm
from pintpot.core.step import SHORT_SPAN


def carry(to: Recording, x: Value, norm: Norm) -> Value:
    assert to.has.carry
    out, shape = to.floats(x.rows, x.width, x.width), to.shape
    common = {
        "x": x.buffer,
        "weight": to.store.floats(norm, norm.weight),
        "spans": to.spans,
        "rings": to.has.carry.rings,
        "slot_stride": to.has.slot_bytes // 4,
        "epsilon": norm.epsilon,
        "RING": to.has.carry.length,
        **_row_sizes(x.width),
    }
    longest = shape.rows if shape.long_spans else min(shape.longest_short, shape.rows)
    batch = to.tiling.batch(1, longest, 128)
    grid = blocks_of(longest, batch), shape.spans
    to.launch(
        "mtp.shift_states", grid, records=to.row_records, out=out.buffer, ROWS=batch, **common
    )
    kept = min(longest, SHORT_SPAN + 1)
    batch = to.tiling.batch(1, kept)
    to.launch("mtp.keep_states", (blocks_of(kept, batch), shape.spans), ROWS=batch, **common)
    return out


def join(to: Recording, first: Value, second: Value, fusion: Fusion) -> Value:
    rows, norms = first.rows, (fusion.first_norm, fusion.second_norm)
    assert norms[0].epsilon == norms[1].epsilon
    out, batch = to.operand(rows, 2 * first.width), to.tiling.batch(1, rows.size, 128)
    to.launch(
        "mtp.join_norms",
        (blocks_of(rows.size, batch), 2),
        first=first.buffer,
        second=second.buffer,
        weights=to.store.floats(fusion, np.concatenate([norm.weight for norm in norms])),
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
