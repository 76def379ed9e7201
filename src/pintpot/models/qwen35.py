"""Qwen3.5 and 3.6: three gated DeltaNet layers to each gated attention layer.

`qwen35moe` follows every mixer with a mixture of experts, `qwen35` with one dense block.
"""

from dataclasses import dataclass

import numpy as np

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Tensor
from pintpot.models.decoder import Decoder
from pintpot.models.layers import (
    AttentionBlock,
    Block,
    DenseBlock,
    Layer,
    load_attention,
    load_feed_forward,
    load_head_size,
)
from pintpot.models.mtp import load_mtp
from pintpot.models.rope import load_rotation
from pintpot.models.weights import Weights
from pintpot.ops import Attention, DeltaNet, Experts, Ops, Rope, Rows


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


@dataclass(frozen=True)
class ExpertsBlock:
    experts: Experts

    def add(self, ops: Ops[Rows], x: Rows, u: Rows) -> None:
        ops.add_experts(x, u, self.experts)


def load_qwen35(weights: Weights, mtp: bool = False) -> Decoder:
    hidden = weights.size("embedding_length")
    # block_count includes the multi-token prediction layer, which is no part of the trunk.
    draft_layers = weights.size("nextn_predict_layers", 0, least=0)
    depth = weights.size("block_count") - draft_layers
    if draft_layers and not weights.has("blk.0.attn_norm.weight"):
        raise weights.damaged("it holds only the draft (MTP) layer, without the model itself")
    weights.require(depth > 0, "it has no layers")
    sparse = weights.checkpoint.architecture == "qwen35moe"
    rope = _rope(weights)

    def layer(index: int) -> Layer:
        prefix = f"blk.{index}"
        recurrent = index < depth and _is_recurrent(weights, index)
        return Layer(
            weights.norm(f"{prefix}.attn_norm", hidden),
            _delta_net(weights, prefix) if recurrent else _attention(weights, prefix, rope),
            weights.norm(f"{prefix}.post_attention_norm", hidden),
            _experts(weights, prefix) if sparse else _dense(weights, prefix),
        )

    layers = [layer(index) for index in range(depth)]
    share = weights.size("expert_used_count") / weights.size("expert_count") if sparse else 0
    decoder = Decoder(weights, layers, share)
    if mtp:
        try:
            decoder.add_mtp(weights, load_mtp(weights, f"blk.{depth}", layer(depth)))
        except ModelError as error:
            raise ModelError(f"{error} Or leave out its MTP layer: --spec-type ngram.") from None
    return decoder


def _is_recurrent(weights: Weights, index: int) -> bool:
    listed = weights.sizes("attention.recurrent_layers")
    if listed and index < len(listed):
        return bool(listed[index])
    return (index + 1) % weights.size("full_attention_interval", 4) != 0


def _rope(weights: Weights) -> Rope:
    """Pairs take the three position axes in turn, until an axis has had its section."""
    frequencies, magnitude = load_rotation(weights, load_head_size(weights))
    sections = weights.sizes("rope.dimension_sections") or [11, 11, 10]
    weights.require(len(sections) >= 3, "rope.dimension_sections has fewer than three entries")
    turn, axis = np.divmod(np.arange(len(frequencies)), 3)
    axes = np.where(turn < np.array(sections)[axis], axis, 0)
    return Rope(frequencies, axes.astype(np.int32), adjacent=False, magnitude=magnitude)


def _attention(weights: Weights, prefix: str, rope: Rope) -> AttentionBlock:
    head_size = load_head_size(weights)
    # Ollama lists the KV heads of every layer, with 0 for the recurrent ones.
    listed = max(weights.sizes("attention.head_count_kv") or [0])
    core = Attention(
        heads=weights.size("attention.head_count"),
        kv_heads=listed or weights.size("attention.head_count_kv"),
        head_size=head_size,
        rope=rope,
        query_norm=weights.norm(f"{prefix}.attn_q_norm", head_size),
        key_norm=weights.norm(f"{prefix}.attn_k_norm", head_size),
        gated=True,
    )
    return load_attention(weights, prefix, core)


def _delta_net(weights: Weights, prefix: str) -> DeltaNetBlock:
    hidden = weights.size("embedding_length")
    key_heads, value_heads = weights.size("ssm.group_count"), weights.size("ssm.time_step_rank")
    head_size = weights.size("ssm.state_size")
    values = value_heads * head_size
    channels = 2 * key_heads * head_size + values
    weights.require(value_heads % key_heads == 0, "its key heads do not divide its value heads")
    weights.require(weights.size("ssm.inner_size") == values, "its key and value heads differ")

    # The GGUF converter reorders the value heads. The wrong rule gives fluent nonsense.
    head = np.arange(value_heads, dtype=np.int32)
    tiled = weights.checkpoint.row_order == "gguf"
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
        alpha=weights.matrix(f"{prefix}.ssm_alpha", value_heads, hidden),
        beta=weights.matrix(f"{prefix}.ssm_beta", value_heads, hidden),
        output=weights.matrix(f"{prefix}.ssm_out", hidden, values),
    )


def _experts(weights: Weights, prefix: str) -> Block:
    hidden = weights.size("embedding_length")
    count, used = weights.size("expert_count"), weights.size("expert_used_count")
    weights.require(used <= count, f"it uses {used} of its {count} experts")
    width = weights.size("expert_feed_forward_length")
    shared_width = weights.size("expert_shared_feed_forward_length")
    return ExpertsBlock(
        Experts(
            router=weights.matrix(f"{prefix}.ffn_gate_inp", count, hidden),
            used=used,
            routed=load_feed_forward(weights, f"{prefix}.ffn_{{}}_exps", width, count),
            shared_gate=weights.matrix(f"{prefix}.ffn_gate_inp_shexp", 1, hidden),
            shared=load_feed_forward(weights, f"{prefix}.ffn_{{}}_shexp", shared_width),
        )
    )


def _dense(weights: Weights, prefix: str) -> Block:
    width = weights.size("feed_forward_length")
    return DenseBlock(load_feed_forward(weights, f"{prefix}.ffn_{{}}", width))
