"""Qwen3: Llama with a norm on each query and key head. `qwen3moe` has routed experts."""

from dataclasses import replace
from typing import Any

from pintpot.formats.hf.config import HfConfig
from pintpot.formats.hf.layout import HfLayout
from pintpot.models.decoder import Decoder
from pintpot.models.families import llama
from pintpot.models.family import Family
from pintpot.models.layers import (
    Block,
    ExpertsBlock,
    Layer,
    load_attention,
    load_dense,
    load_experts,
    load_head_size,
    load_normed_heads,
)
from pintpot.models.rope import load_rope
from pintpot.models.weights import Weights


def _load(weights: Weights) -> Decoder:
    hidden, head_size = weights.size("embedding_length"), load_head_size(weights)
    rope = load_rope(weights, head_size)

    def layer(index: int) -> Layer:
        prefix = f"blk.{index}"
        return Layer(
            weights.norm(f"{prefix}.attn_norm", hidden),
            load_attention(weights, prefix, load_normed_heads(weights, index, head_size, rope)),
            weights.norm(f"{prefix}.ffn_norm", hidden),
            _feed_forward(weights, index),
        )

    return Decoder(weights, [layer(index) for index in range(weights.size("block_count"))])


def _feed_forward(weights: Weights, index: int) -> Block:
    if weights.checkpoint.architecture == QWEN3.architecture:
        return load_dense(weights, index)
    width = weights.size("expert_feed_forward_length")
    return ExpertsBlock(load_experts(weights, f"blk.{index}", width))


def _hyperparameters(config: HfConfig) -> dict[str, Any]:
    if config.values.get("use_sliding_window"):
        raise config.unsupported("a sliding window")
    if config.model_type == QWEN3.model_type:
        return llama.hyperparameters(config)
    require_usual_routing(config, renormalises=False)
    return config.decoder() | expert_sizes(config)


def require_usual_routing(config: HfConfig, renormalises: bool) -> None:
    """`renormalises` is the default of norm_topk_prob."""
    if not config.values.get("norm_topk_prob", renormalises):
        raise config.unsupported("experts whose weights do not add up to 1")
    if config.values.get("mlp_only_layers") or config.size("decoder_sparse_step", 1) != 1:
        raise config.unsupported("experts in only some layers")


def expert_sizes(config: HfConfig) -> dict[str, int]:
    return config.sizes(
        expert_count="num_local_experts" if "num_local_experts" in config.values else "num_experts",
        expert_used_count="num_experts_per_tok",
        expert_feed_forward_length="moe_intermediate_size",
    )


LAYER_ROLES = llama.LAYER_ROLES | {
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    **{f"mlp.experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
}

_ANSWERING = {"temperature": 0.7, "top_p": 0.8}
QWEN3 = Family(
    "qwen3",
    "qwen3",
    _load,
    HfLayout(_hyperparameters, LAYER_ROLES, pre_tokenizer="qwen2"),
    # From Qwen3's model card.
    sampling={"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.0},
    sampling_by_mode={"answering": _ANSWERING, "answering_with_tools": _ANSWERING},
)
QWEN3_MOE = replace(QWEN3, architecture="qwen3moe", model_type="qwen3_moe")
