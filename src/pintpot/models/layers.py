"""The pre-norm decoder layer, and the blocks that the families share."""

from dataclasses import dataclass, replace
from typing import Protocol

from pintpot.core.ops import (
    Attention,
    DeltaNet,
    Experts,
    FeedForward,
    Norm,
    Ops,
    Rope,
    Rows,
    SharedExpert,
)
from pintpot.core.tensor import Tensor
from pintpot.models.weights import Weights


class Block(Protocol):
    """A residual branch. `x` is the residual stream, and `u` is its norm."""

    def add(self, ops: Ops[Rows], x: Rows, u: Rows) -> None:
        """x += block(u)"""


class Mixer(Block, Protocol):
    """A token mixer: the block that looks at other tokens, by attention or DeltaNet."""

    @property
    def core(self) -> Attention | DeltaNet: ...


class DecoderLayer(Protocol):
    """Both halves change the residual stream in place. Only `mix` looks at other tokens."""

    @property
    def core(self) -> Attention | DeltaNet: ...

    def mix(self, ops: Ops[Rows], x: Rows) -> None: ...

    def feed(self, ops: Ops[Rows], x: Rows) -> None: ...


@dataclass(frozen=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: Block

    @property
    def core(self) -> Attention | DeltaNet:
        return self.mixer.core

    def mix(self, ops: Ops[Rows], x: Rows) -> None:
        self.mixer.add(ops, x, ops.norm(x, self.mixer_norm))

    def feed(self, ops: Ops[Rows], x: Rows) -> None:
        self.feed_forward.add(ops, x, ops.norm(x, self.feed_forward_norm))


@dataclass(frozen=True)
class AttentionBlock:
    core: Attention
    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor

    def add(self, ops: Ops[Rows], x: Rows, u: Rows) -> None:
        queries, keys, values = ops.project(u, self.query, self.key, self.value)
        ops.add_projection(x, ops.attend(queries, keys, values, self.core), self.output)


@dataclass(frozen=True)
class DenseBlock:
    matrices: FeedForward

    def add(self, ops: Ops[Rows], x: Rows, u: Rows) -> None:
        gate, up = ops.project(u, self.matrices.gate, self.matrices.up)
        ops.add_projection(x, ops.glu(gate, up, self.matrices.glu), self.matrices.down)


@dataclass(frozen=True)
class ExpertsBlock:
    experts: Experts

    def add(self, ops: Ops[Rows], x: Rows, u: Rows) -> None:
        ops.add_experts(x, u, self.experts)


def load_attention(
    weights: Weights, prefix: str, core: Attention, biased: bool = False
) -> AttentionBlock:
    weights.require(core.heads % core.kv_heads == 0, "its KV heads do not divide its query heads")
    hidden = weights.size("embedding_length")
    queries, keys = core.heads * core.head_size, core.kv_heads * core.head_size
    return AttentionBlock(
        core,
        query=weights.matrix(
            f"{prefix}.attn_q", queries * (2 if core.gated else 1), hidden, biased=biased
        ),
        key=weights.matrix(f"{prefix}.attn_k", keys, hidden, biased=biased),
        value=weights.matrix(f"{prefix}.attn_v", keys, hidden, biased=biased),
        output=weights.matrix(f"{prefix}.attn_output", hidden, queries, biased=biased),
    )


def load_feed_forward(
    weights: Weights, pattern: str, width: int, *stack: int, biased: bool = False
) -> FeedForward:
    """`pattern` names the tensors, with {} for gate, up and down."""
    hidden = weights.size("embedding_length")
    return FeedForward(
        gate=weights.matrix(pattern.format("gate"), *stack, width, hidden, biased=biased),
        up=weights.matrix(pattern.format("up"), *stack, width, hidden, biased=biased),
        down=weights.matrix(pattern.format("down"), *stack, hidden, width, biased=biased),
    )


def load_dense(weights: Weights, index: int) -> DenseBlock:
    width = weights.size("feed_forward_length")
    return DenseBlock(load_feed_forward(weights, f"blk.{index}.ffn_{{}}", width))


def load_experts(weights: Weights, prefix: str, width: int, biased: bool = False) -> Experts:
    """The routed experts, without a shared one."""
    count, used = weights.size("expert_count"), weights.size("expert_used_count")
    weights.require(used <= count, f"it uses {used} of its {count} experts")
    hidden = weights.size("embedding_length")
    router = weights.matrix(f"{prefix}.ffn_gate_inp", count, hidden, biased=biased)
    routed = load_feed_forward(weights, f"{prefix}.ffn_{{}}_exps", width, count, biased=biased)
    return Experts(router, used, routed)


def load_experts_with_shared(weights: Weights, prefix: str) -> ExpertsBlock:
    routed = load_experts(weights, prefix, weights.size("expert_feed_forward_length"))
    width = weights.size("expert_shared_feed_forward_length")
    shared = SharedExpert(
        weights.matrix(f"{prefix}.ffn_gate_inp_shexp", 1, weights.size("embedding_length")),
        load_feed_forward(weights, f"{prefix}.ffn_{{}}_shexp", width),
    )
    return ExpertsBlock(replace(routed, shared=shared))


def load_normed_heads(weights: Weights, index: int, head_size: int, rope: Rope) -> Attention:
    """Attention with a norm on each query and key head."""
    return Attention(
        heads=weights.size("attention.head_count"),
        kv_heads=load_kv_heads(weights, index),
        head_size=head_size,
        rope=rope,
        query_norm=weights.norm(f"blk.{index}.attn_q_norm", head_size),
        key_norm=weights.norm(f"blk.{index}.attn_k_norm", head_size),
    )


def load_kv_heads(weights: Weights, index: int) -> int:
    # Ollama lists them with 0 for the recurrent layers, and leaves out an MTP layer.
    listed = weights.sizes("attention.head_count_kv") or [0]
    stated = (listed[index] if index < len(listed) else 0) or max(listed)
    return stated or weights.size("attention.head_count_kv", weights.size("attention.head_count"))


def load_head_size(weights: Weights) -> int:
    usual = weights.size("embedding_length") // weights.size("attention.head_count")
    return weights.size("attention.key_length", usual)
