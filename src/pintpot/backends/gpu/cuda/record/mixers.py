"""Records attention and DeltaNet."""

from fractions import Fraction
from math import log, tau
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.cuda.record.recording import Recording, Value
from pintpot.backends.gpu.executor.batch import table_length
from pintpot.backends.gpu.executor.commands import Buffer
from pintpot.backends.gpu.executor.sizes import blocks_of
from pintpot.backends.gpu.executor.tables import CHUNK
from pintpot.core.kv_codecs import CODECS
from pintpot.core.ops import Attention, DeltaNet, Rope
from pintpot.core.step import PAGE_TOKENS

PARTIAL_ROWS = 2048
"""Rows times splits of the depth, at most: so scratch space does not grow with depth."""

MOST_SPLITS = 128


def _paging(to: Recording, layer: Attention) -> dict[str, Any]:
    return {
        "pages": to.has.state[layer],
        "page_stride": to.has.page_bytes,
        "KV_HEADS": layer.kv_heads,
        "CODECS": (to.has.capacity.key_codec, to.has.capacity.value_codec),
    }


def _is_quantised(to: Recording) -> bool:
    return (to.has.capacity.key_codec, to.has.capacity.value_codec) != ("f16", "f16")


def store(
    to: Recording, keys: Value, values: Value, layer: Attention, queries: Value | None = None
) -> Buffer:
    """Returns the turned queries. With none, the keys stand in for them, which costs little."""
    size, rows = layer.head_size, to.tokens.size
    heads = layer.heads if queries else layer.kv_heads
    turned = to.scratch.take("fp16", rows * heads * size)
    rope = to.store.constant((layer.rope, size), "i64", 3 * size, lambda: _turns(layer.rope, size))
    norms = layer.query_norm, layer.key_norm
    gains = [to.store.floats(norm, norm.weight) if norm else rope for norm in norms]
    batch = to.tiling.batch(max((512 if to.tokens.short else 2048) // size, 1), rows * heads)
    to.launch(
        "attention.place_heads",
        (blocks_of(rows * heads, batch), 3),
        registers=255 if _is_quantised(to) else None,  # as in `attend`
        queries=(queries or keys).buffer,
        keys=keys.buffer,
        values=values.buffer,
        records=to.row_records,
        query_gains=gains[0],
        key_gains=gains[1],
        rope=rope,
        turned_queries=turned,
        rows=rows,
        magnitude=float(layer.rope.magnitude),
        epsilon=layer.query_norm.epsilon if layer.query_norm else 0.0,
        NORMED=layer.query_norm is not None,
        BLOCK=batch,
        stride=keys.stride,
        HEADS=heads,
        SIZE=size,
        GATED=layer.gated and queries is not None,
        **_paging(to, layer),
    )
    return turned


def attend(to: Recording, queries: Value, keys: Value, values: Value, layer: Attention) -> Value:
    size, rows, capacity = layer.head_size, to.tokens.size, to.has.capacity
    turned, paging = store(to, keys, values, layer, queries), _paging(to, layer)
    sizes = {"HEADS": layer.heads, "SIZE": size}
    gating = {"stride": queries.stride, "GATED": layer.gated}
    out, shape = to.operand(to.tokens, layer.heads * size), to.shape
    room = max(min(rows * MOST_SPLITS, PARTIAL_ROWS), rows)
    partials = {
        "partials": to.scratch.take("fp16", room * layer.heads * size),
        "weights": to.scratch.take("fp32", room * layer.heads),
    }
    length, quantised = table_length(capacity), _is_quantised(to)
    narrow = any(CODECS[name].bits < 8 for name in paging["CODECS"])
    rotated = CODECS[capacity.value_codec].rotated
    together = size // 32 if rotated else 1  # groups that one program must merge
    for long, spans, longest in (
        (False, shape.short_spans, shape.longest_short),
        (True, shape.long_spans, rows),
    ):
        if not spans:
            continue
        tile = to.tiling.attention_tile(layer.heads // layer.kv_heads, longest, long, quantised)
        # Unpacking narrow codes beside 32 queries takes more registers than four warps have.
        crowded = narrow and tile.first >= 32 and not (to.tiling.hopper and tile.first >= 64)
        blocks = blocks_of(longest, tile.first * layer.kv_heads // layer.heads)
        splits = to.tiling.attention_programs // (blocks * layer.kv_heads * spans)
        splits = max(min(splits, MOST_SPLITS, room // min(spans * longest, rows)), 1)
        split = {
            "spans": to.long_spans if long else to.spans,
            "splits": splits,
            "least": (8 if long else 1) * PAGE_TOKENS,
        }
        to.launch(
            "attention.attend",
            (blocks, layer.kv_heads * splits, spans),
            warps=8 if crowded else tile.warps,
            registers=255 if quantised else None,  # left alone, the assembler aims lower and spills
            stages=tile.stages,
            label="attend long" if long else "attend",
            queries=turned,
            tables=to.page_tables.at(shape.short_spans * length if long else 0),
            table_length=length,
            scale=layer.score_scale / log(2),
            QUERIES=tile.first,
            KEYS=tile.second,
            SKIPS_FIRST=layer.skips_first,
            **(sizes | paging | split | partials),
        )
        groups = min(longest, rows) * layer.heads * size // 32
        batch = to.tiling.batch(max(32 if long else 1, together), groups, 4096)
        to.launch(
            "attention.merge_splits",
            (blocks_of(groups, batch), spans),
            gates=queries.buffer,
            out=out.buffer,
            SPLITS=1 if long or to.tiling.coarse else MOST_SPLITS // together,
            ROTATED=rotated,
            GROUPS=batch,
            SHORT=to.tokens.short,
            **(sizes | gating | split | partials),
        )
    return out


def _turns(rope: Rope, size: int) -> NDArray[np.int64]:
    """See `kernels.attention._norm_and_turn`. The first of a pair turns the other way."""
    pairs = np.arange(len(rope.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if rope.adjacent else (pairs, pairs + len(pairs))
    table = np.zeros((3, size), np.int64)
    table[0] = np.arange(size)
    table[0, first], table[0, second] = second, first
    table[1, first] = table[1, second] = rope.axes
    turns = [round(Fraction(float(f)) / Fraction(tau) * 2**64) % 2**64 for f in rope.frequencies]
    table[2, second] = np.array(turns, np.uint64).view(np.int64)
    table[2, first] = -table[2, second]
    return table


def delta_net(
    to: Recording, qkv: Value, gate: Value, alpha: Value, beta: Value, layer: DeltaNet
) -> Value:
    heads, size, shape = layer.value_heads, layer.head_size, to.shape
    numbers = layer.convolution, layer.norm.weight, layer.decay_rate, layer.decay_bias
    constants = to.store.constant(
        layer,
        "fp32",
        sum(part.size for part in numbers) + heads,
        lambda: np.concatenate([*numbers, layer.key_head_of], axis=None).astype(np.float32),
    )
    out = to.operand(to.tokens, heads * size)
    state = {
        "slots": to.has.state[layer],
        "slot_stride": to.has.slot_bytes // 4,
        "SHAPE": (layer.key_heads, heads, size, len(layer.convolution)),
    }
    inputs = {"qkv": qkv.buffer, "layer": constants, "stride": qkv.stride, **state}
    inputs["epsilon"] = layer.norm.epsilon
    rates = {"alphas": alpha.buffer, "betas": beta.buffer}
    if shape.long_spans:
        chunks = blocks_of(shape.rows, CHUNK)
        areas = (chunks + shape.long_spans) * heads
        solved = {
            "work": to.scratch.take("fp16", areas * (CHUNK * (4 * size + CHUNK) + size * size)),
            "decays": to.scratch.take("fp32", areas),
            "spans": to.long_spans,
        }
        grid, scan = (chunks, heads, shape.long_spans), to.tiling.delta_scan
        channels, batch = layer.convolution.shape[1], to.tiling.batch(16, shape.rows)
        mixed = to.scratch.take("fp16", shape.rows * channels)
        to.launch(
            "delta_chunks.convolve_span",
            (channels // size, blocks_of(shape.rows, batch), shape.long_spans),
            spans=to.long_spans,
            mixed=mixed,
            TOKENS=batch,
            **inputs,
        )
        to.launch(
            "delta_chunks.prepare_chunks",
            grid,
            warps=to.tiling.delta_prepare_warps,
            mixed=mixed,
            **{key: inputs[key] for key in ("layer", "stride", "SHAPE")},
            **(solved | rates),
        )
        values = to.tiling.batch(min(scan.second, size), size)
        to.launch(
            "delta_chunks.scan_chunks",
            (size // values, *grid[1:]),
            warps=scan.warps,
            stages=scan.stages,
            records=to.row_records,
            VALUES=values,
            **solved,
            **state,
        )
        to.launch(
            "delta_chunks.finish_chunks",
            grid,
            warps=8,
            work=solved["work"],
            gates=gate.buffer,
            spans=to.long_spans,
            records=to.row_records,
            out=out.buffer,
            **inputs,
        )
    to.launch(
        "delta_net.delta_steps",
        (heads, shape.spans),
        warps=to.tiling.delta_step_warps,
        weight_bytes=shape.spans * heads * size * size * 8,
        gates=gate.buffer,
        spans=to.spans,
        out=out.buffer,
        SHORT=to.tokens.short,
        **inputs,
        **rates,
    )
    return out
