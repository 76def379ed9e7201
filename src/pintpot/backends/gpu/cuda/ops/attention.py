"""Records attention."""

from collections.abc import Callable
from functools import partial
from math import log
from typing import Any

from pintpot.backends.gpu.commands import Buffer
from pintpot.backends.gpu.cuda.ops.recording import Recording
from pintpot.backends.gpu.cuda.sizes import page_bytes
from pintpot.backends.gpu.executor.batch import table_length
from pintpot.backends.gpu.executor.recording import View
from pintpot.backends.gpu.rope import rope_table
from pintpot.backends.gpu.sizes import MAX_SPLITS, cdiv, partial_rows
from pintpot.core.kv_codecs import CODECS
from pintpot.core.ops import Attention
from pintpot.core.step import PAGE_TOKENS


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
    roped = store(rec, keys, values, layer, queries)
    out, merges = rec.operand(rec.tokens, layer.heads * layer.head_size), []
    spare = rec.scratch.used
    for long, spans in enumerate((rec.shape.short_spans, rec.shape.long_spans)):
        if spans:
            merges.append(_attend_splits(rec, queries, roped, out, layer, bool(long)))
        if spans and not rec.tokens.short:  # otherwise both merges join the next launch
            merges.pop()()
            rec.scratch.used = spare
    for merge in merges:
        merge()
    return out


def _attend_splits(
    rec: Recording, queries: View, roped: Buffer, out: View, layer: Attention, long: bool
) -> Callable[[], None]:
    """For the long spans or the short ones. Returns what records the merging of the splits."""
    size, rows, shape, sinks = layer.head_size, rec.tokens.size, rec.shape, layer.sinks
    spans, longest = (shape.long_spans, rows) if long else (shape.short_spans, shape.longest_short)
    paging, length, quantised = _paging(rec, layer), table_length(rec.capacity), _is_quantised(rec)
    tile = rec.tiling.attention_tile(layer, longest, long, quantised)
    blocks = cdiv(longest, tile.m * layer.kv_heads // layer.heads)
    room = partial_rows(rows)
    splits = rec.tiling.attention_programs // (blocks * layer.kv_heads * spans)
    splits = min(splits, layer.ring_pages or splits, room // min(spans * longest, rows))
    splits = max(min(splits, MAX_SPLITS), 1)
    common: dict[str, Any] = {
        "partials": rec.scratch.take("fp16", room * layer.heads * size),
        "weights": rec.scratch.take("fp32", room * layer.heads),
        "spans": rec.long_spans if long else rec.spans,
        "splits": splits,
        "least": (8 if long else 1) * PAGE_TOKENS,
        "HEADS": layer.heads,
        "SIZE": size,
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
        **(paging | common),
    )
    if long and layer.window:
        _keep_window(rec, layer, paging)
    rotated = CODECS[rec.capacity.value_codec].rotated
    together = size // 32 if rotated else 1  # groups that one program must merge
    groups = min(longest, rows) * layer.heads * size // 32
    batch = rec.tiling.batch(max(32 if long else 1, together), groups, 4096)
    return partial(
        rec.part,
        "attention.merge_splits",
        cdiv(groups, batch) * spans,
        small=rec.tokens.short,
        blocks=cdiv(groups, batch),
        gates=queries.buffer,
        sinks=out.buffer if sinks is None else rec.weights.floats(layer, sinks / log(2)),
        out=out.buffer,
        stride=queries.stride,
        GATED=layer.gated,
        SINKS=sinks is not None,
        WINDOW=paging["WINDOW"],
        SPLITS=1 if long or rec.tiling.coarse else MAX_SPLITS // together,
        ROTATED=rotated,
        GROUPS=batch,
        SHORT=rec.tokens.short,
        **common,
    )
