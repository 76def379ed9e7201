"""The pre-norm decoder that both architectures are, and the blocks they have in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from pintpot.formats.checkpoint import Tensor
from pintpot.models.rope import load_context_length
from pintpot.models.weights import Weights
from pintpot.ops import Attention, DeltaNet, FeedForward, Norm, Ops, Rows


class Block(Protocol):
    def add(self, ops: Ops[Rows], x: Rows, u: Rows) -> None:
        """x += block(u)"""


class Mixer(Block, Protocol):
    @property
    def core(self) -> Attention | DeltaNet: ...


@dataclass(frozen=True)
class Layer:
    mixer_norm: Norm
    mixer: Mixer
    feed_forward_norm: Norm
    feed_forward: Block


class Decoder:
    """Implements `ops.Model`."""

    def __init__(self, weights: Weights, layers: Sequence[Layer], routed_share: float = 0) -> None:
        """`routed_share` is the fraction of each stack of experts that one token reads."""
        self.hidden_size = weights.size("embedding_length")
        self.context_length = load_context_length(weights)
        self.vocab_size = weights.stored("token_embd.weight").shape[0]
        shape = self.vocab_size, self.hidden_size
        self.embedding = weights.matrix("token_embd", *shape)
        self.layers = layers
        self.norm = weights.norm("output_norm", self.hidden_size)
        tied = not weights.has("output.weight")
        self.head = self.embedding if tied else weights.matrix("output", *shape)

        self.mixers: Sequence[Attention | DeltaNet] = [layer.mixer.core for layer in layers]
        weights.require_all_used(len(layers))
        tensors = weights.used.values()
        self.weight_bytes = sum(tensor.data.nbytes for tensor in tensors)
        routed = sum(tensor.data.nbytes for tensor in tensors if len(tensor.shape) == 3)
        unread = routed * (1 - routed_share) + (0 if tied else self.embedding.data.nbytes)
        self.decode_bytes = round(self.weight_bytes - unread)

    def forward(self, ops: Ops[Rows]) -> Rows:
        x = self.begin(ops)
        for layer in range(len(self.layers)):
            x = self.advance(ops, x, layer)
        return self.finish(ops, x)

    def begin(self, ops: Ops[Rows]) -> Rows:
        return ops.embed(self.embedding)

    def advance(self, ops: Ops[Rows], x: Rows, layer: int) -> Rows:
        blocks = self.layers[layer]
        blocks.mixer.add(ops, x, ops.norm(x, blocks.mixer_norm))
        if blocks is self.layers[-1]:
            x = ops.outputs(x)  # nothing after the last mixer looks at other tokens
        blocks.feed_forward.add(ops, x, ops.norm(x, blocks.feed_forward_norm))
        return x

    def finish(self, ops: Ops[Rows], x: Rows) -> Rows:
        (logits,) = ops.project(ops.norm(x, self.norm), self.head)
        return logits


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


def load_head_size(weights: Weights) -> int:
    usual = weights.size("embedding_length") // weights.size("attention.head_count")
    return weights.size("attention.key_length", usual)
