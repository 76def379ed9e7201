"""gpt-oss: attention with sinks, then routed experts, with a bias on every matrix of a layer.

Even layers see only a window. An expert computes, with g = min(gate, 7):

    down . ((clamp(up, -7, 7) + 1) * g * sigmoid(1.702 g))
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pintpot.core.ops import Attention, Glu
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.hf.config import HfConfig
from pintpot.formats.hf.layout import HfLayout
from pintpot.models.decoder import Decoder
from pintpot.models.family import Family
from pintpot.models.layers import (
    ExpertsBlock,
    Layer,
    load_attention,
    load_experts,
    load_head_size,
    load_kv_heads,
)
from pintpot.models.rope import load_rope
from pintpot.models.weights import Weights

GLU = Glu(slope=1.702, limit=7, offset=1)  # GGUF has no keys for these


def _load(weights: Weights) -> Decoder:
    hidden, heads = weights.size("embedding_length"), weights.size("attention.head_count")
    head_size, width = load_head_size(weights), weights.size("expert_feed_forward_length")
    rope = load_rope(weights, head_size, rounded_ramp=False)

    def layer(index: int) -> Layer:
        prefix = f"blk.{index}"
        core = Attention(
            heads,
            load_kv_heads(weights, index),
            head_size,
            rope,
            window=weights.size("attention.sliding_window") if _slides(index) else 0,
            sinks=weights.floats(f"{prefix}.attn_sinks.weight", heads),
        )
        experts = load_experts(weights, prefix, width, biased=True)
        return Layer(
            weights.norm(f"{prefix}.attn_norm", hidden),
            load_attention(weights, prefix, core, biased=True),
            weights.norm(f"{prefix}.post_attention_norm", hidden),
            ExpertsBlock(replace(experts, routed=replace(experts.routed, glu=GLU))),
        )

    return Decoder(weights, [layer(index) for index in range(weights.size("block_count"))])


def _slides(layer: int) -> bool:
    return layer % 2 == 0


_OLLAMAS_NAMES = {
    "attn_out.weight": "attn_output.weight",
    "attn_out.bias": "attn_output.bias",
    "attn_sinks": "attn_sinks.weight",
    "ffn_norm.weight": "post_attention_norm.weight",
}


def _from_ollama(checkpoint: Checkpoint) -> Checkpoint:
    """Its files do not say that their rope's factor is YaRN's, nor how wide an expert is."""
    if checkpoint.architecture == GPT_OSS.architecture:
        return checkpoint
    implied: dict[str, Any] = {"rope.scaling.type": "yarn"}
    if down := checkpoint.tensors.get("blk.0.ffn_down_exps.weight"):
        implied["expert_feed_forward_length"] = down.shape[-1]
    return replace(
        checkpoint.with_renamed(_OLLAMAS_NAMES),
        architecture=GPT_OSS.architecture,
        hyperparameters={**implied, **checkpoint.hyperparameters},
    )


def _hyperparameters(config: HfConfig) -> dict[str, Any]:
    kinds = config.per_layer("layer_types") or []
    if any((kind == "sliding_attention") != _slides(index) for index, kind in enumerate(kinds)):
        raise config.unsupported("a window in other layers than gpt-oss has it")
    slope, limit = (
        config.number("swiglu_alpha", GLU.slope),
        config.number("swiglu_limit", GLU.limit),
    )
    if (slope, limit) != (GLU.slope, GLU.limit):
        raise config.unsupported("another activation than gpt-oss has")
    return {
        **config.decoder(rounded_ramp=False),
        **config.sizes(
            expert_count="num_local_experts",
            expert_used_count="num_experts_per_tok",
            expert_feed_forward_length="intermediate_size",
            feed_forward_length="intermediate_size",
        ),
        "attention.sliding_window": config.size("sliding_window"),
    }


_MATRICES = {
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    "self_attn.o_proj": "attn_output",
    "mlp.router": "ffn_gate_inp",
}
_STACKS = {f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")}
_LAYER_ROLES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "self_attn.sinks": "attn_sinks",
    **_MATRICES,
    **{f"{name}.bias": f"{role}.bias" for name, role in _MATRICES.items()},
    **_STACKS,
    **{f"{name}_bias": f"{role}.bias" for name, role in _STACKS.items()},
}

GPT_OSS = Family(
    "gpt-oss",
    "gpt_oss",
    _load,
    HfLayout(
        _hyperparameters,
        _LAYER_ROLES,
        conversions={"attn_sinks": np.asarray},
        alternating_experts=True,
        pre_tokenizer="gpt-4o",
    ),
    standardise=_from_ollama,
    other_names=("gptoss",),
    pre_tokenizers=dict.fromkeys(("default", "gpt-2"), "gpt-4o"),
    # OpenAI's advice is to sample from the whole distribution.
    sampling={"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0},
)
