"""Records attention and DeltaNet."""

from math import log
from typing import Any

import numpy as np

from pintpot.backends.gpu.commands import Buffer
from pintpot.backends.gpu.cuda.ops.recording import Recording
from pintpot.backends.gpu.cuda.sizes import page_bytes
from pintpot.backends.gpu.executor.batch import table_length
from pintpot.backends.gpu.executor.recording import View
from pintpot.backends.gpu.executor.tables import CHUNK
from pintpot.backends.gpu.rope import rope_table
from pintpot.backends.gpu.sizes import cdiv
from pintpot.core.kv_codecs import CODECS
from pintpot.core.ops import Attention, DeltaNet
from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN

PARTIAL_ROWS = 2048
"""Rows times splits of the depth, at most: so scratch space does not grow with depth."""

MAX_SPLITS = 128


def _window(rec: Recording, layer: Attention) -> tuple[int, int, int]:
    """The WINDOW of `kernels/windows.py`."""
    return layer.window, layer.ring_pages, page_bytes(layer, rec.capacity) if layer.window else 0


def _paging(rec: Recording, layer: Attention) -> dict[str, Any]:
    pages = overflow = rec.layout.state[layer]
    window = _window(rec, layer)
    if layer.window:  # not scratch space, since a page must never hold what reads as NaN
        count = rec.capacity.step_tokens // PAGE_TOKENS + rec.capacity.step_spans
        overflow = rec.layout.indices((layer.kv_heads, layer.head_size), count * window[2] // 4)
    return {
        "pages": pages,
        "overflow": overflow.of("u8"),
        "page_stride": rec.layout.slot_bytes if layer.window else rec.layout.page_bytes,
        "WINDOW": window,
        "KV_HEADS": layer.kv_heads,
        "CODECS": (rec.capacity.key_codec, rec.capacity.value_codec),
    }


def _is_quantised(rec: Recording) -> bool:
    return (rec.capacity.key_codec, rec.capacity.value_codec) != ("f16", "f16")


def store(
    rec: Recording, keys: View, values: View, layer: Attention, queries: View | None = None
) -> Buffer:
    """Returns the queries after rope. With none, the keys stand in, which costs little."""
    size, rows = layer.head_size, rec.tokens.size
    heads = layer.heads if queries else layer.kv_heads
    roped = rec.scratch.take("fp16", rows * heads * size)
    rope = rec.weights.constant(
        (layer.rope, size), "i64", 3 * size, lambda: rope_table(layer.rope, size)
    )
    norms = layer.query_norm, layer.key_norm, layer.value_norm
    gains = [rec.weights.floats(norm, norm.weight) if norm else rope for norm in norms]
    batch = rec.tiling.batch(max((512 if rec.tokens.short else 2048) // size, 1), rows * heads)
    rec.launch(
        "attention.rope_and_cache",
        (cdiv(rows * heads, batch), 3),
        registers=255 if _is_quantised(rec) else None,  # as in `attend`
        queries=(queries or keys).buffer,
        keys=keys.buffer,
        values=values.buffer,
        records=rec.row_records,
        query_gains=gains[0],
        key_gains=gains[1],
        value_gains=gains[2],
        spans=rec.spans,
        short_spans=rec.shape.short_spans,
        all_spans=rec.shape.spans,
        rope=rope,
        rope_queries=roped,
        rows=rows,
        magnitude=float(layer.rope.magnitude),
        epsilon=next((norm.epsilon for norm in norms if norm), 0.0),
        NORMED_VALUES=layer.value_norm is not None,
        NORMED=layer.query_norm is not None,
        BLOCK=batch,
        stride=keys.stride,
        HEADS=heads,
        SIZE=size,
        GATED=layer.gated and queries is not None,
        **_paging(rec, layer),
    )
    return roped


def _keep_window(rec: Recording, layer: Attention, paging: dict[str, Any]) -> None:
    size = paging["WINDOW"][2]
    block = rec.tiling.batch(8192, size, 1 << 19)
    rec.launch(
        "windows.keep_window",
        (cdiv(size, block), layer.ring_pages, rec.shape.long_spans),
        rings=paging["pages"],
        overflow=paging["overflow"],
        spans=rec.long_spans,
        slot_stride=paging["page_stride"],
        WINDOW=paging["WINDOW"],
        BLOCK=block,
    )


def attend(rec: Recording, queries: View, keys: View, values: View, layer: Attention) -> View:
    size, rows, capacity, sinks = layer.head_size, rec.tokens.size, rec.capacity, layer.sinks
    roped, paging = store(rec, keys, values, layer, queries), _paging(rec, layer)
    sizes = {"HEADS": layer.heads, "SIZE": size}
    gating = {"stride": queries.stride, "GATED": layer.gated}
    out, shape = rec.operand(rec.tokens, layer.heads * size), rec.shape
    room = max(min(rows * MAX_SPLITS, PARTIAL_ROWS), rows)
    partials = {
        "partials": rec.scratch.take("fp16", room * layer.heads * size),
        "weights": rec.scratch.take("fp32", room * layer.heads),
    }
    length, quantised = table_length(capacity), _is_quantised(rec)
    rotated = CODECS[capacity.value_codec].rotated
    together = size // 32 if rotated else 1  # groups that one program must merge
    for long, spans, longest in (
        (False, shape.short_spans, shape.longest_short),
        (True, shape.long_spans, rows),
    ):
        if not spans:
            continue
        tile = rec.tiling.attention_tile(layer, longest, long, quantised)
        blocks = cdiv(longest, tile.m * layer.kv_heads // layer.heads)
        splits = rec.tiling.attention_programs // (blocks * layer.kv_heads * spans)
        splits = max(min(splits, MAX_SPLITS, room // min(spans * longest, rows)), 1)
        if layer.window:
            splits = min(splits, layer.ring_pages)
        split = {
            "spans": rec.long_spans if long else rec.spans,
            "splits": splits,
            "least": (8 if long else 1) * PAGE_TOKENS,
        }
        rec.launch(
            "attention.attend",
            (blocks, layer.kv_heads * splits, spans),
            warps=tile.warps,
            registers=255 if quantised else None,  # left alone, the assembler aims lower and spills
            stages=tile.stages,
            label="attend long" if long else "attend",
            queries=roped,
            tables=rec.page_tables.at(shape.short_spans * length if long else 0),
            table_length=length,
            scale=layer.score_scale / log(2),
            QUERIES=tile.m,
            KEYS=tile.n,
            SKIPS_FIRST=layer.skips_first,
            **(sizes | paging | split | partials),
        )
        if long and layer.window:
            _keep_window(rec, layer, paging)
        groups = min(longest, rows) * layer.heads * size // 32
        batch = rec.tiling.batch(max(32 if long else 1, together), groups, 4096)
        rec.part(
            "attention.merge_splits",
            cdiv(groups, batch) * spans,
            small=rec.tokens.short,
            blocks=cdiv(groups, batch),
            gates=queries.buffer,
            sinks=out.buffer if sinks is None else rec.weights.floats(layer, sinks / log(2)),
            SINKS=sinks is not None,
            WINDOW=paging["WINDOW"],
            out=out.buffer,
            SPLITS=1 if long or rec.tiling.coarse else MAX_SPLITS // together,
            ROTATED=rotated,
            GROUPS=batch,
            SHORT=rec.tokens.short,
            **(sizes | gating | split | partials),
        )
    return out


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
    rates = {"alphas": alpha.buffer, "betas": beta.buffer}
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
    steps = {"spans": rec.spans, "notes": rec.scratch.take("fp32", noted * heads * (3 * size + 32))}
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
