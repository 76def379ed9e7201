"""Qwen3.5, 3.6 and 3.8: three gated DeltaNet layers to each gated attention layer.

`qwen35moe` follows every mixer with a mixture of experts, `qwen35` with one dense block.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pintpot.core.ops import Attention, Rope
from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.hf.config import HfConfig
from pintpot.formats.hf.layout import HfLayout
from pintpot.models.decoder import Decoder
from pintpot.models.delta_net import (
    DeltaNetBlock,
    hybrid_hyperparameters,
    is_recurrent,
    load_delta_net,
    load_gated_attention,
    load_hybrid_layer,
)
from pintpot.models.families import qwen3
from pintpot.models.family import Family, Indices, Permutation
from pintpot.models.layers import (
    Layer,
    load_dense,
    load_experts_with_shared,
    load_head_size,
)
from pintpot.models.mtp import load_mtp
from pintpot.models.rope import load_frequencies
from pintpot.models.weights import Weights


def _load(weights: Weights) -> Decoder:
    # block_count includes the multi-token prediction layer, which is no part of the trunk.
    draft_layers = weights.size("nextn_predict_layers", 0, minimum=0)
    depth = weights.size("block_count") - draft_layers
    if draft_layers and not weights.has("blk.0.attn_norm.weight"):
        raise ModelError(
            f"{weights.checkpoint.path} holds only the draft (MTP) layer. Give -m the model "
            "itself: this file is used with it if they are in one folder, or if -md names it."
        )
    weights.require(depth > 0, "it has no layers")
    rope = _rope(weights)
    layers = [_layer(weights, i, None if is_recurrent(weights, i) else rope) for i in range(depth)]
    return Decoder(weights, layers)


def _add_mtp(weights: Weights, decoder: Decoder) -> None:
    depth = len(decoder.layers)
    ropes = (mixer.rope for mixer in decoder.mixers if isinstance(mixer, Attention))
    try:
        layer = _layer(weights, depth, next(ropes, None) or _rope(weights))
        decoder.add_mtp(weights, load_mtp(weights, f"blk.{depth}", layer))
    except ModelError as error:
        raise ModelError(f"{error} Or leave out its MTP layer: --spec-type ngram.") from None


def _layer(weights: Weights, index: int, rope: Rope | None) -> Layer:
    """With no rope, it is a DeltaNet layer."""
    prefix = f"blk.{index}"
    mixer = load_gated_attention(weights, index, rope) if rope else _delta_net(weights, prefix)
    sparse = weights.checkpoint.architecture == QWEN35_MOE.architecture
    block = load_experts_with_shared(weights, prefix) if sparse else load_dense(weights, index)
    return load_hybrid_layer(weights, index, mixer, block)


def _delta_net(weights: Weights, prefix: str) -> DeltaNetBlock:
    shape = weights.size("ssm.time_step_rank"), weights.size("embedding_length")
    alpha, beta = (weights.matrix(f"{prefix}.ssm_{name}", *shape) for name in ("alpha", "beta"))
    # The GGUF converter reorders the value heads. The wrong rule gives fluent nonsense.
    return load_delta_net(weights, prefix, alpha, beta, weights.checkpoint.row_order == "gguf")


def _rope(weights: Weights) -> Rope:
    """Pairs take the three position axes in turn, until an axis has had its section."""
    frequencies, magnitude = load_frequencies(weights, load_head_size(weights))
    sections = weights.sizes("rope.dimension_sections") or [11, 11, 10]
    weights.require(len(sections) >= 3, "rope.dimension_sections has fewer than three entries")
    turn, axis = np.divmod(np.arange(len(frequencies)), 3)
    axes = np.where(turn < np.array(sections)[axis], axis, 0)
    return Rope(frequencies, axes.astype(np.int32), adjacent=False, magnitude=magnitude)


def _hyperparameters(config: HfConfig) -> dict[str, Any]:
    sections = config.rope.get("mrope_section", [11, 11, 10])
    if not isinstance(sections, list) or not all(type(n) is int for n in sections):
        raise config.bad("mrope_section", "a list of whole numbers")
    found = hybrid_hyperparameters(config)
    found["rope.dimension_sections"] = [*sections, 0, 0, 0, 0][:4]
    if config.model_type == QWEN35.model_type:
        return found | config.sizes(feed_forward_length="intermediate_size")
    shared = config.sizes(expert_shared_feed_forward_length="shared_expert_intermediate_size")
    return found | qwen3.expert_sizes(config) | shared


def _tiled_value_heads(checkpoint: Checkpoint, role: str, shape: tuple[int, ...]) -> Permutation:
    sizes = checkpoint.hyperparameters

    def tiled(length: int, head_size: int) -> Indices:
        """The value heads, which end the axis, take their key heads in turn and not in groups."""
        first = length - sizes["ssm.time_step_rank"] * head_size
        grouped = np.arange(first, length).reshape(sizes["ssm.group_count"], -1, head_size)
        return np.concatenate([np.arange(first), grouped.swapaxes(0, 1).ravel()])

    match role:
        case "attn_qkv" | "attn_gate" | "ssm_conv1d":
            return Permutation(rows=tiled(shape[0], sizes["ssm.state_size"]))
        case "ssm_alpha" | "ssm_beta":
            return Permutation(rows=tiled(shape[0], 1))
        case "ssm_a" | "ssm_dt":
            return Permutation(columns=tiled(shape[-1], 1))
        case "ssm_out":
            return Permutation(columns=tiled(shape[-1], sizes["ssm.state_size"]))
    return Permutation()


_LAYER_ROLES = qwen3.LAYER_ROLES | {
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
_MTP_ROLES = {
    "mtp.fc": "nextn.eh_proj",
    "mtp.pre_fc_norm_embedding": "nextn.enorm",
    "mtp.pre_fc_norm_hidden": "nextn.hnorm",
    "mtp.norm": "nextn.shared_head_norm",
    "mtp.embed_tokens": "nextn.embed_tokens",
    "mtp.lm_head": "nextn.shared_head_head",
}
_LAYER_NORMS = ("attn_norm", "attn_q_norm", "attn_k_norm", "post_attention_norm")
_MTP_INPUT_NORMS = ("nextn.enorm", "nextn.hnorm")
# Every norm but the DeltaNet's is stored centred on zero.
_CENTRED = (*_LAYER_NORMS, *_MTP_INPUT_NORMS, "output_norm", "nextn.shared_head_norm")

QWEN35 = Family(
    "qwen35",
    "qwen3_5",
    _load,
    HfLayout(
        _hyperparameters,
        _LAYER_ROLES,
        conversions={
            **dict.fromkeys(_CENTRED, lambda values: values + 1),
            "ssm_a": lambda logarithms: -np.exp(logarithms),
            "ssm_dt": np.asarray,
            "ssm_conv1d": lambda taps: taps.squeeze(axis=1),
        },
        suffixes={"ssm_a": "", "ssm_dt": ".bias"},
        mtp_roles=_MTP_ROLES,
        mtp_needs=(
            *(*_LAYER_NORMS, *_MTP_INPUT_NORMS),
            *("nextn.eh_proj", "attn_q", "attn_k", "attn_v", "attn_output"),
        ),
        pre_tokenizer="qwen35",
    ),
    _tiled_value_heads,
    add_mtp=_add_mtp,
    has_vision=True,
    # From Qwen3.6's model card. Its files record only the first of these, and no penalty.
    sampling={"temperature": 1.0, "top_k": 20, "top_p": 0.95, "min_p": 0.0},
    sampling_by_mode={
        "thinking": {"presence_penalty": 1.5},
        "answering": {"temperature": 0.7, "top_p": 0.8, "presence_penalty": 1.5},
        # The model card's settings for code, which must repeat its own names and brackets.
        "thinking_with_tools": {"temperature": 0.6},
        "answering_with_tools": {"temperature": 0.7, "top_p": 0.8},
    },
)
QWEN35_MOE = replace(QWEN35, architecture="qwen35moe", model_type="qwen3_5_moe")
# Only its template's levels of effort tell it from Qwen3.6-27B. Its card thinks with no penalty.
QWEN38 = replace(
    QWEN35,
    template_mark="xhigh",
    sampling_by_mode={**QWEN35.sampling_by_mode, "thinking": {}, "thinking_with_tools": {}},
)
