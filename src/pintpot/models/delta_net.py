"""The gated DeltaNet block, and the layers of the hybrids that alternate it with attention."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pintpot.core.ops import DeltaNet, Ops, Rope, Rows
from pintpot.core.tensor import Tensor
from pintpot.formats.hf.config import HfConfig
from pintpot.models.layers import (
    AttentionBlock,
    Block,
    Layer,
    Mixer,
    load_attention,
    load_head_size,
    load_normed_heads,
)
from pintpot.models.weights import Weights


@dataclass(frozen=True)
class DeltaNetBlock:
    core: DeltaNet
    qkv: Tensor
    gate: Tensor
    alpha: Tensor
    beta: Tensor
    output: Tensor

    def add(self, ops: Ops[Rows], x: Rows, u: Rows) -> None:
        qkv, gate, alpha, beta = ops.project(u, self.qkv, self.gate, self.alpha, self.beta)
        ops.add_projection(x, ops.delta_net(qkv, gate, alpha, beta, self.core), self.output)


def is_recurrent(weights: Weights, index: int) -> bool:
    listed = weights.sizes("attention.recurrent_layers")
    if listed and index < len(listed):
        return bool(listed[index])
    return (index + 1) % weights.size("full_attention_interval", 4) != 0


def load_hybrid_layer(weights: Weights, index: int, mixer: Mixer, feed_forward: Block) -> Layer:
    hidden = weights.size("embedding_length")
    first, second = (f"blk.{index}.{name}_norm" for name in ("attn", "post_attention"))
    return Layer(weights.norm(first, hidden), mixer, weights.norm(second, hidden), feed_forward)


def load_gated_attention(weights: Weights, index: int, rope: Rope) -> AttentionBlock:
    core = load_normed_heads(weights, index, load_head_size(weights), rope)
    return load_attention(weights, f"blk.{index}", replace(core, gated=True))


def load_delta_net(
    weights: Weights, prefix: str, alpha: Tensor, beta: Tensor, tiled: bool
) -> DeltaNetBlock:
    """`tiled` value heads take their key heads in turn, and others in groups."""
    hidden = weights.size("embedding_length")
    key_heads, value_heads = weights.size("ssm.group_count"), weights.size("ssm.time_step_rank")
    head_size = weights.size("ssm.state_size")
    values = value_heads * head_size
    channels = 2 * key_heads * head_size + values
    weights.require(value_heads % key_heads == 0, "its key heads do not divide its value heads")
    weights.require(weights.size("ssm.inner_size") == values, "its key and value heads differ")

    head = np.arange(value_heads, dtype=np.int32)
    taps = weights.floats(f"{prefix}.ssm_conv1d.weight", channels, weights.size("ssm.conv_kernel"))
    core = DeltaNet(
        key_heads=key_heads,
        head_size=head_size,
        key_head_of=head % key_heads if tiled else head // (value_heads // key_heads),
        convolution=np.ascontiguousarray(taps.T),
        decay_rate=weights.floats(f"{prefix}.ssm_a", value_heads),
        decay_bias=weights.floats(f"{prefix}.ssm_dt.bias", value_heads),
        norm=weights.norm(f"{prefix}.ssm_norm", head_size),
    )
    return DeltaNetBlock(
        core,
        qkv=weights.matrix(f"{prefix}.attn_qkv", channels, hidden),
        gate=weights.matrix(f"{prefix}.attn_gate", values, hidden),
        alpha=alpha,
        beta=beta,
        output=weights.matrix(f"{prefix}.ssm_out", hidden, values),
    )


def hybrid_hyperparameters(config: HfConfig) -> dict[str, Any]:
    value_heads = config.size("linear_num_value_heads")
    found = config.decoder(rotary_share=0.25) | {
        "ssm.conv_kernel": config.size("linear_conv_kernel_dim"),
        "ssm.state_size": config.size("linear_key_head_dim"),
        "ssm.group_count": config.size("linear_num_key_heads"),
        "ssm.time_step_rank": value_heads,
        "ssm.inner_size": value_heads * config.size("linear_value_head_dim"),
        "full_attention_interval": config.size("full_attention_interval", 4),
    }
    if kinds := config.per_layer("layer_types"):
        found["attention.recurrent_layers"] = [kind == "linear_attention" for kind in kinds]
    return found
