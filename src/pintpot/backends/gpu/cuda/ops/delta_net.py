"""Records DeltaNet."""

from typing import Any

import numpy as np

from pintpot.backends.gpu.cuda.ops.recording import Recording
from pintpot.backends.gpu.executor.recording import View
from pintpot.backends.gpu.executor.tables import CHUNK
from pintpot.backends.gpu.sizes import cdiv
from pintpot.core.ops import DeltaNet
from pintpot.core.step import SHORT_SPAN


def delta_net(
    rec: Recording, qkv: View, gate: View, alpha: View, beta: View, layer: DeltaNet
) -> View:
    heads, size, shape = layer.value_heads, layer.head_size, rec.shape
    numbers = layer.convolution, layer.norm.weight, layer.decay_rate, layer.decay_bias
    constants = rec.weights.constant(
        layer,
        "fp32",
        sum(part.size for part in numbers) + heads,
        lambda: np.concatenate([*numbers, layer.key_head_of], axis=None).astype(np.float32),
    )
    out = rec.operand(rec.tokens, heads * size)
    state = {
        "slots": rec.layout.state[layer],
        "slot_stride": rec.layout.slot_bytes // 4,
        "SHAPE": (layer.key_heads, heads, size, len(layer.convolution)),
    }
    inputs: dict[str, Any] = {"qkv": qkv.buffer, "layer": constants, "stride": qkv.stride, **state}
    inputs["epsilon"] = layer.norm.epsilon
    rates: dict[str, Any] = {"alphas": alpha.buffer, "betas": beta.buffer}
    short = rec.tokens.short
    if shape.long_spans and not short:
        chunks = cdiv(shape.rows, CHUNK)
        areas = (chunks + shape.long_spans) * heads
        solved = {
            "work": rec.scratch.take("fp16", areas * (CHUNK * (4 * size + CHUNK) + size * size)),
            "decays": rec.scratch.take("fp32", areas),
            "spans": rec.long_spans,
        }
        grid, scan = (chunks, heads, shape.long_spans), rec.tiling.delta_scan
        channels, batch = layer.convolution.shape[1], rec.tiling.batch(16, shape.rows)
        mixed = rec.scratch.take("fp16", shape.rows * channels)
        rec.launch(
            "delta_chunks.convolve_span",
            (channels // size, cdiv(shape.rows, batch), shape.long_spans),
            spans=rec.long_spans,
            mixed=mixed,
            TOKENS=batch,
            **inputs,
        )
        rec.launch(
            "delta_chunks.prepare_chunks",
            grid,
            warps=rec.tiling.delta_prepare_warps,
            mixed=mixed,
            **{key: inputs[key] for key in ("layer", "stride", "SHAPE")},
            **(solved | rates),
        )
        values = rec.tiling.batch(min(scan.n, size), size)
        rec.launch(
            "delta_chunks.scan_chunks",
            (size // values, *grid[1:]),
            warps=scan.warps,
            stages=scan.stages,
            records=rec.row_records,
            VALUES=values,
            **solved,
            **state,
        )
        rec.launch(
            "delta_chunks.finish_chunks",
            grid,
            warps=8,
            registers=128,
            work=solved["work"],
            gates=gate.buffer,
            spans=rec.long_spans,
            records=rec.row_records,
            out=out.buffer,
            **inputs,
        )
    noted = shape.rows if short else shape.spans * SHORT_SPAN
    notes = rec.scratch.take("fp32", noted * heads * (3 * size + 32))
    steps: dict[str, Any] = {"spans": rec.spans, "notes": notes}
    values = rec.tiling.batch(min(rec.tiling.delta_step_values, size), size)
    rec.part(
        "delta_net.delta_steps",
        shape.spans * heads * size // values,
        small=True,
        weight_bytes=shape.spans * heads * size * size * 8,
        VALUES=values,
        SHORT=short,
        **(inputs | steps | rates),
    )
    rec.part(
        "delta_net.finish_steps",
        shape.spans * (2 * layer.key_heads + heads),
        small=short,
        gates=gate.buffer,
        out=out.buffer,
        SHORT=short,
        **(inputs | steps),
    )
    return out
