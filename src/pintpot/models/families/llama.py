"""Llama, as SmolLM2 uses it: attention and a dense feed-forward block in every layer.

Other families differ from it in a few places, and take the rest from here.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pintpot.core.ops import Attention, Rope
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.hf.config import HfConfig
from pintpot.formats.hf.layout import HfLayout
from pintpot.models import rope as ropes
from pintpot.models.decoder import Decoder
from pintpot.models.family import Family, Permutation
from pintpot.models.layers import Block, Layer, load_attention, load_dense, load_head_size
from pintpot.models.weights import Weights


def _load(weights: Weights) -> Decoder:
    if weights.size("expert_count", 0, minimum=0):
        raise weights.unsupported("experts in the llama architecture")
    rope, depth = load_rope(weights), weights.size("block_count")
    layers = [load_layer(weights, i, rope, load_dense(weights, i)) for i in range(depth)]
    return Decoder(weights, layers)


def load_rope(weights: Weights) -> Rope:
    adjacent = weights.checkpoint.row_order == "gguf"  # see `adjacent_pairs`
    return replace(ropes.load_rope(weights, load_head_size(weights)), adjacent=adjacent)


def load_layer(
    weights: Weights, index: int, rope: Rope, feed_forward: Block, scale: float | None = None
) -> Layer:
    hidden, heads = weights.size("embedding_length"), weights.size("attention.head_count")
    kv_heads = weights.size("attention.head_count_kv", heads)
    core = Attention(heads, kv_heads, load_head_size(weights), rope, scale=scale)
    return Layer(
        weights.norm(f"blk.{index}.attn_norm", hidden),
        load_attention(weights, f"blk.{index}", core),
        weights.norm(f"blk.{index}.ffn_norm", hidden),
        feed_forward,
    )


def hyperparameters(config: HfConfig) -> dict[str, Any]:
    sizes = config.sizes(feed_forward_length="intermediate_size", vocab_size="vocab_size")
    return config.decoder() | sizes


def adjacent_pairs(checkpoint: Checkpoint, role: str, shape: tuple[int, ...]) -> Permutation:
    """In each query and key head, rows i and i + half become rows 2i and 2i + 1."""
    if role not in ("attn_q", "attn_k"):
        return Permutation()
    half = checkpoint.hyperparameters["attention.key_length"] // 2
    return Permutation(rows=np.arange(shape[0]).reshape(-1, 2, half).swapaxes(1, 2).ravel())


LAYER_ROLES = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}

LLAMA = Family("llama", "llama", _load, HfLayout(hyperparameters, LAYER_ROLES), adjacent_pairs)
