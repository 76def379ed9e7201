"""Qwen3-Next: Qwen3.5's layers, with one position for a token and value heads always in groups.

Its DeltaNet inputs are merged, one key head after another. For each, `ssm_ba` has its value heads'
betas and then their alphas, and `ssm_in` its query, its key, their values and their gates.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from pintpot.core.tensor import Tensor
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.hf.config import HfConfig
from pintpot.formats.interleaved import deinterleave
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
from pintpot.models.families.qwen35 import QWEN35
from pintpot.models.family import Family
from pintpot.models.layers import Layer, load_experts_with_shared, load_head_size
from pintpot.models.rope import load_rope
from pintpot.models.weights import Weights, trunk_depth


def _load(weights: Weights) -> Decoder:
    rope, depth = load_rope(weights, load_head_size(weights)), trunk_depth(weights.checkpoint)
    weights.require(depth > 0, "it has no layers")

    def layer(index: int) -> Layer:
        prefix, attends = f"blk.{index}", not is_recurrent(weights, index)
        mixer = (
            load_gated_attention(weights, index, rope) if attends else _delta_net(weights, prefix)
        )
        return load_hybrid_layer(weights, index, mixer, load_experts_with_shared(weights, prefix))

    return Decoder(weights, [layer(index) for index in range(depth)])


def _delta_net(weights: Weights, prefix: str) -> DeltaNetBlock:
    key_heads, group = _heads(weights)
    shape = 2 * key_heads * group, weights.size("embedding_length")
    merged = weights.floats(f"{prefix}.ssm_ba.weight", *shape).view(np.uint8)
    parts = merged.reshape(key_heads, 2, group, -1).swapaxes(0, 1)
    beta, alpha = (
        Tensor(
            f"{prefix}.ssm_{name}.weight", "F32", (shape[0] // 2, shape[1]), np.vstack(list(part))
        )
        for name, part in zip(("beta", "alpha"), parts, strict=True)
    )
    return load_delta_net(weights, prefix, alpha, beta, tiled=False)


def _heads(weights: Weights) -> tuple[int, int]:
    """The key heads, and the value heads that each has."""
    key_heads = weights.size("ssm.group_count")
    group, left = divmod(weights.size("ssm.time_step_rank"), key_heads)
    weights.require(not left, "its key heads do not divide its value heads")
    return key_heads, group


def _split_inputs(checkpoint: Checkpoint) -> Checkpoint:
    """Safetensors and older GGUF files have `ssm_in`. It is copied into attn_qkv and attn_gate."""
    weights, tensors = Weights(checkpoint), dict(checkpoint.tensors)
    for name in [name for name in tensors if name.endswith(".ssm_in.weight")]:
        (key_heads, group), size = _heads(weights), weights.size("ssm.state_size")
        height, gates = key_heads * (2 + 2 * group) * size, key_heads * group * size
        merged = weights.tensor(tensors.pop(name).name, height, weights.size("embedding_length"))
        parts = deinterleave(merged, [size, size, group * size, group * size])
        for role, rows in (
            ("attn_qkv", (0, height - gates)),
            ("attn_gate", (height - gates, height)),
        ):
            part = replace(parts.rows(*rows), name=name.replace("ssm_in", role))
            tensors[part.name] = part
        checkpoint = replace(checkpoint, mappable=False)
    return replace(checkpoint, tensors=tensors)


def _hyperparameters(config: HfConfig) -> dict[str, Any]:
    qwen3.require_usual_routing(config, renormalises=True)
    shared = config.sizes(expert_shared_feed_forward_length="shared_expert_intermediate_size")
    return hybrid_hyperparameters(config) | qwen3.expert_sizes(config) | shared


_MERGED_ROLES = {"linear_attn.in_proj_qkvz": "ssm_in", "linear_attn.in_proj_ba": "ssm_ba"}

QWEN3_NEXT = Family(
    "qwen3next",
    "qwen3_next",
    _load,
    replace(
        QWEN35.hf,
        hyperparameters=_hyperparameters,
        layer_roles={**QWEN35.hf.layer_roles, **_MERGED_ROLES},
        conversions={**QWEN35.hf.conversions, "ssm_ba": np.asarray},
        mtp_needs=(),  # so an MTP layer is left out
        pre_tokenizer="qwen2",
    ),
    standardise=_split_inputs,
    # From Qwen3-Coder-Next's model card.
    sampling={"temperature": 1.0, "top_k": 40, "top_p": 0.95, "min_p": 0.0},
)
