"""Llama, as SmolLM2 uses it: attention and a dense feed-forward block in every layer."""

import numpy as np

from pintpot.models.decoder import Decoder
from pintpot.models.layers import (
    DenseBlock,
    Layer,
    load_attention,
    load_feed_forward,
    load_head_size,
)
from pintpot.models.rope import load_rotation
from pintpot.models.weights import Weights
from pintpot.ops import Attention, Rope


def load_llama(weights: Weights) -> Decoder:
    if weights.size("expert_count", 0, least=0):
        raise weights.unsupported("experts in the llama architecture")
    hidden = weights.size("embedding_length")
    heads = weights.size("attention.head_count")
    kv_heads = weights.size("attention.head_count_kv", heads)
    width = weights.size("feed_forward_length")
    frequencies, magnitude = load_rotation(weights, load_head_size(weights))
    # The GGUF converter reorders the rows of each query and key head to make the pairs adjacent.
    adjacent = weights.checkpoint.row_order == "gguf"
    rope = Rope(frequencies, np.zeros(len(frequencies), np.int32), adjacent, magnitude)

    def layer(prefix: str) -> Layer:
        core = Attention(heads, kv_heads, load_head_size(weights), rope)
        return Layer(
            weights.norm(f"{prefix}.attn_norm", hidden),
            load_attention(weights, prefix, core),
            weights.norm(f"{prefix}.ffn_norm", hidden),
            DenseBlock(load_feed_forward(weights, f"{prefix}.ffn_{{}}", width)),
        )

    return Decoder(weights, [layer(f"blk.{i}") for i in range(weights.size("block_count"))])
