"""The pre-norm decoder layer, and the blocks that the families share."""

from dataclasses import dataclass
from typing import Protocol

from pintpot.core.ops import Attention, DeltaNet, Experts, FeedForward, Norm, Ops, Rows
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


@dataclass(frozen=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: Block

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
        ops.add_projection(x, ops.swiglu(gate, up), self.matrices.down)


@dataclass(frozen=True)
class ExpertsBlock:
    experts: Experts

    def add(self, ops: Ops[Rows], x: Rows, u: Rows) -> None:
        ops.add_experts(x, u, self.experts)


def load_attention(weights: Weights, prefix: str, core: Attention) -> AttentionBlock:
    weights.require(core.heads % core.kv_heads == 0, "its KV heads do not divide its query heads")
    hidden = weights.size("embedding_length")
    queries, keys = core.heads * core.head_size, core.kv_heads * core.head_size
    return AttentionBlock(
        core,
        query=weights.matrix(f"{prefix}.attn_q", queries * (2 if core.gated else 1), hidden),
        key=weights.matrix(f"{prefix}.attn_k", keys, hidden),
        value=weights.matrix(f"{prefix}.attn_v", keys, hidden),
        output=weights.matrix(f"{prefix}.attn_output", hidden, queries),
    )


def load_feed_forward(weights: Weights, pattern: str, width: int, *stack: int) -> FeedForward:
    """`pattern` names the tensors, with {} for gate, up and down."""
    hidden = weights.size("embedding_length")
    return FeedForward(
        gate=weights.matrix(pattern.format("gate"), *stack, width, hidden),
        up=weights.matrix(pattern.format("up"), *stack, width, hidden),
        down=weights.matrix(pattern.format("down"), *stack, hidden, width),
    )


def load_dense(weights: Weights, index: int) -> DenseBlock:
    width = weights.size("feed_forward_length")
    return DenseBlock(load_feed_forward(weights, f"blk.{index}.ffn_{{}}", width))


def load_experts(weights: Weights, prefix: str, width: int) -> Experts:
    """The routed experts, without a shared one."""
    count, used = weights.size("expert_count"), weights.size("expert_used_count")
    weights.require(used <= count, f"it uses {used} of its {count} experts")
    router = weights.matrix(f"{prefix}.ffn_gate_inp", count, weights.size("embedding_length"))
    routed = load_feed_forward(weights, f"{prefix}.ffn_{{}}_exps", width, count)
    return Experts(router, used, routed)


def load_kv_heads(weights: Weights) -> int:
    # Ollama lists the KV heads of every layer, with 0 for the recurrent ones.
    listed = max(weights.sizes("attention.head_count_kv") or [0])
    return listed or weights.size("attention.head_count_kv", weights.size("attention.head_count"))


def load_head_size(weights: Weights) -> int:
    usual = weights.size("embedding_length") // weights.size("attention.head_count")
    return weights.size("attention.key_length", usual)
