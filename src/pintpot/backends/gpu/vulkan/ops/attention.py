"""Records attention."""

from math import log
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.commands import Buffer
from pintpot.backends.gpu.executor.batch import table_length
from pintpot.backends.gpu.executor.recording import View
from pintpot.backends.gpu.rope import rope_table
from pintpot.backends.gpu.sizes import MAX_SPLITS, cdiv, partial_rows, power_of_two
from pintpot.backends.gpu.vulkan.launch import MAX_SECONDS, SLOW_FLOPS, THREADS
from pintpot.backends.gpu.vulkan.ops.recording import Recording
from pintpot.core.kv_codecs import CODECS, codec_for
from pintpot.core.ops import Attention
from pintpot.core.step import PAGE_TOKENS, Capacity

LONGEST_SPLIT = 4096
"""Keys that one workgroup reads in one dispatch. Some drivers end a longer loop silently."""

_KINDS = "f16", "bf16", "fp8", "q", "turbo"  # as in `codecs.glsl`


def page_bytes(layer: Attention, capacity: Capacity) -> int:
    """Of this layer's part of a page. Every scale takes two bytes."""
    size, total = layer.head_size, 0
    for codec in (codec_for(name, size) for name in (capacity.key_codec, capacity.value_codec)):
        total += size * codec.bits // 8 + 2 * (codec.family != "float") * size // codec.group(size)
    return layer.kv_heads * PAGE_TOKENS * total


def _codec_constants(name: str, prefix: str) -> dict[str, Any]:
    codec = CODECS[name]
    levels = int.from_bytes(bytes(codec.levels), "little")
    return {
        f"{prefix}_KIND": _KINDS.index(name if codec.family == "float" else codec.family),
        f"{prefix}_BITS": codec.bits,
        f"{prefix}_ROTATED": codec.rotated,
        f"{prefix}_LEVELS_0": levels & 0xFFFFFFFF,
        f"{prefix}_LEVELS_1": levels >> 32,
        f"{prefix}_REACH": codec.reach,
    }


def _storing(rec: Recording, keys: View, values: View, layer: Attention) -> dict[str, Any]:
    """What `heads.glsl` takes, but for the spans."""
    size, norms = layer.head_size, (layer.query_norm, layer.key_norm, layer.value_norm)
    assert keys.stride == values.stride

    def rope() -> NDArray[np.int32]:
        partners, axes, turns = rope_table(layer.rope, size)
        return np.stack([partners | axes << 32, turns], axis=1).view(np.int32)

    gains = [norm.weight if norm else np.ones(size, np.float32) for norm in norms]
    return {
        "keys": keys.buffer,
        "values": values.buffer,
        "records": rec.row_records,
        "pages": rec.layout.state[layer],
        "page_bytes": rec.layout.slot_bytes if layer.window else rec.layout.page_bytes,
        "table_length": table_length(rec.capacity),
        "rope": rec.weights.constant((layer.rope, size), "i32", 4 * size, rope),
        "gains": rec.weights.floats(layer, np.concatenate(gains)),
        "HEAD_SIZE": size,
        "KV_HEADS": layer.kv_heads,
        "NORMS": layer.query_norm is not None,
        "NORMS_VALUES": layer.value_norm is not None,
        "EPSILON": next((norm.epsilon for norm in norms if norm), 0.0),
        "MAGNITUDE": float(layer.rope.magnitude),
        "STRIDE": keys.stride,
        "TURNED": 2 * len(layer.rope.frequencies),
        "RING_PAGES": layer.ring_pages,
        **_codec_constants(rec.capacity.key_codec, "KEY"),
        **_codec_constants(rec.capacity.value_codec, "VALUE"),
    }


def _spans(rec: Recording, long: bool) -> dict[str, Buffer]:
    first = rec.shape.short_spans * table_length(rec.capacity) if long else 0
    spans = rec.long_spans if long else rec.spans
    return {"spans": spans, "page_tables": rec.page_tables.at(first)}


def _store(rec: Recording, layer: Attention, spans: int, storing: dict[str, Any]) -> None:
    longest = rec.shape.rows if rec.shape.long_spans else rec.shape.longest_short
    grid = cdiv(longest * layer.kv_heads * layer.head_size // 8, THREADS), spans
    rec.launch("store", grid, **storing)


def store(rec: Recording, keys: View, values: View, layer: Attention) -> None:
    assert not layer.window
    _store(rec, layer, rec.shape.spans, _storing(rec, keys, values, layer) | _spans(rec, False))


def attend(rec: Recording, queries: View, keys: View, values: View, layer: Attention) -> View:
    shape, rows, width = rec.shape, rec.tokens.size, layer.heads * layer.head_size
    assert queries.stride == keys.stride
    out, storing = rec.floats(rec.tokens, width, width), _storing(rec, keys, values, layer)
    spare = rec.scratch.used
    if shape.short_spans:
        _attend(rec, queries, layer, out, storing | _spans(rec, False), long=False)
    rec.scratch.used = spare
    if shape.long_spans:
        storing, size = storing | _spans(rec, True), page_bytes(layer, rec.capacity)
        if layer.window:
            pages = rows // PAGE_TOKENS + shape.long_spans + 1
            storing["overflow"] = rec.scratch.take("u8", pages * size)
        _store(rec, layer, shape.long_spans, storing)
        _attend(rec, queries, layer, out, storing, long=True)
        rec.launch(
            "keep_window",
            (layer.ring_pages, shape.long_spans),
            spans=rec.long_spans,
            overflow=storing.get("overflow"),
            ring_pages=layer.ring_pages,
            bytes=size,
            slot_bytes=rec.layout.slot_bytes,
            rings=rec.layout.state[layer],
        )
    rec.scratch.used = spare
    return out


def _attend(
    rec: Recording, queries: View, layer: Attention, out: View, storing: dict[str, Any], long: bool
) -> None:
    """A recording serves every depth, so it has the passes that the deepest would need."""
    shape, size, sharing = rec.shape, layer.head_size, layer.heads // layer.kv_heads
    spans = shape.long_spans if long else shape.short_spans
    longest = shape.rows if long else min(shape.longest_short, shape.rows)
    rows = min(spans * longest, shape.rows)
    depth = rec.capacity.pages * PAGE_TOKENS
    depth = min(depth, layer.window + longest + PAGE_TOKENS) if layer.window else depth
    tile = min(max(power_of_two(sharing * longest), 8), 32 if size <= 256 else 16)
    blocks = cdiv(sharing * longest, tile)

    room = partial_rows(shape.rows)
    splits = rec.workgroups // (blocks * layer.kv_heads * spans)
    splits = splits if long else max(splits, cdiv(depth, LONGEST_SPLIT))
    splits = max(min(splits, MAX_SPLITS, room // rows, cdiv(depth, PAGE_TOKENS)), 1)
    flops_a_key = 4 * rows * layer.heads * size
    affordable = int(MAX_SECONDS * SLOW_FLOPS / flops_a_key / splits) // PAGE_TOKENS * PAGE_TOKENS
    most = max(min(affordable, LONGEST_SPLIT), PAGE_TOKENS)
    common = {
        "queries": queries.buffer,
        "partials": rec.scratch.take("fp32", room * layer.heads * size),
        "weights": rec.scratch.take("fp32", room * layer.heads),
        "splits": splits,
        "shortest": min((8 if long else 1) * PAGE_TOKENS, most),
        "longest": most,
        "HEADS": layer.heads,
        "WINDOW": layer.window,
    }
    for number in range(cdiv(depth, splits * most)):
        keys = min(splits * most, depth)
        rec.launch(
            "attention",
            (blocks, layer.kv_heads * splits, spans),
            label="attend long" if long else "attend",
            flops=flops_a_key * keys,
            other_bytes=spans * keys // PAGE_TOKENS * page_bytes(layer, rec.capacity),
            WANTED_QUERIES=tile,
            QUERY_STRIDE=size * (2 if layer.gated else 1),
            SCALE=layer.score_scale / log(2),
            SKIPS_FIRST=layer.skips_first,
            STORES=not long,
            **{"pass": number},
            **common,
            **storing,
        )
    ways = 1 if long else min(THREADS // (size // 8), 8)
    rec.launch(
        "merge_splits",
        (cdiv(longest * layer.heads * ways * size // 8, THREADS), spans),
        spans=storing["spans"],
        stride=queries.stride,
        results=out.buffer,
        sinks=None if layer.sinks is None else rec.weights.floats((layer, "sinks"), layer.sinks),
        WAYS=ways,
        GATED=layer.gated,
        HAS_SINKS=layer.sinks is not None,
        HEAD_SIZE=size,
        VALUE_ROTATED=storing["VALUE_ROTATED"],
        **common,
    )
