"""Granite MoE: Llama's attention, routed experts with no shared one, and four multipliers.

    x = embedding_scale * embed(token)
    x += residual_scale * block(norm(x))    for each block; attention.scale multiplies the scores
    logits = head . norm(x) / logit_scale

The stream here is x / residual_scale, so that each block adds to it as it is. A norm gives the
same result on that, once its epsilon is divided by residual_scale squared.
"""

from dataclasses import replace
from typing import Any

from pintpot.core.ops import Norm
from pintpot.formats.hf.config import HfConfig
from pintpot.formats.hf.layout import HfLayout
from pintpot.models.decoder import Decoder
from pintpot.models.families import llama
from pintpot.models.family import Family
from pintpot.models.layers import ExpertsBlock, Layer, load_experts
from pintpot.models.weights import Weights


def _load(weights: Weights) -> Decoder:
    rope, residual = llama.load_rope(weights), weights.number("residual_scale", 1)
    width, stated = weights.size("feed_forward_length"), weights.checkpoint.hyperparameters
    scale = weights.number("attention.scale") if "attention.scale" in stated else None

    def rescaled(norm: Norm, gain: float = 1) -> Norm:
        return Norm(norm.weight * gain, norm.epsilon / residual**2)

    def layer(index: int) -> Layer:
        experts = ExpertsBlock(load_experts(weights, f"blk.{index}", width))
        plain = llama.load_layer(weights, index, rope, experts, scale)
        return replace(
            plain,
            mixer_norm=rescaled(plain.mixer_norm),
            feed_forward_norm=rescaled(plain.feed_forward_norm),
        )

    layers = [layer(index) for index in range(weights.size("block_count"))]
    decoder = Decoder(weights, layers, weights.number("embedding_scale", 1) / residual)
    decoder.norm = rescaled(decoder.norm, 1 / weights.number("logit_scale", 1))
    return decoder


def _hyperparameters(config: HfConfig) -> dict[str, Any]:
    multipliers = {
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "attention.scale": "attention_multiplier",
        "logit_scale": "logits_scaling",
    }
    return {
        **llama.hyperparameters(config),
        **config.sizes(expert_count="num_local_experts", expert_used_count="num_experts_per_tok"),
        **{key: config.number(name, 1) for key, name in multipliers.items()},
    }


_LAYER_ROLES = llama.LAYER_ROLES | {
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    # As transformers 5 names them.
    "block_sparse_moe.router": "ffn_gate_inp",
    "block_sparse_moe.experts.gate_up_proj": "ffn_gate_up_exps",
    "block_sparse_moe.experts.down_proj": "ffn_down_exps",
}

GRANITE_MOE = Family(
    "granitemoe",
    "granitemoe",
    _load,
    HfLayout(_hyperparameters, _LAYER_ROLES),
    llama.adjacent_pairs,
    # "refact" splits the space from a digit after it, which Granite's own tokenizer does not.
    pre_tokenizers={"refact": "gpt-2"},
)
