"""The decoder that all families share: an embedding, layers and a head."""

from collections.abc import Sequence

from pintpot.core.ops import Attention, DeltaNet, Ops, Pooling, Rows
from pintpot.core.tensor import size_of
from pintpot.models.layers import DecoderLayer
from pintpot.models.mtp import Mtp
from pintpot.models.pooling import load_pooling
from pintpot.models.rope import load_context_length
from pintpot.models.weights import Weights


class Decoder:
    """Implements `ops.Model`."""

    def __init__(
        self,
        weights: Weights,
        layers: Sequence[DecoderLayer],
        embedding_scale: float = 1,
        logit_cap: float = 0,
    ) -> None:
        self.embedding_scale, self.logit_cap = embedding_scale, logit_cap
        self.hidden_size = weights.size("embedding_length")
        self.context_length = load_context_length(weights)
        self.vocab_size = weights.vocabulary_size
        shape = self.vocab_size, self.hidden_size
        self.embedding = weights.matrix("token_embd", *shape)
        self.layers = layers
        self.norm = weights.norm("output_norm", self.hidden_size)
        self._pooling = load_pooling(weights)
        tied = not (self._pooling or weights.has("output.weight"))
        own_head = not (self._pooling or tied)
        self.head = weights.matrix("output", *shape) if own_head else self.embedding

        self.mixers: Sequence[Attention | DeltaNet] = [layer.core for layer in layers]
        weights.require_all_used(len(layers), ("output.",) if self._pooling else ())
        tensors = weights.used.values()
        self.weight_bytes = size_of(tensors)
        unread = 0.0 if tied else self.embedding.data.nbytes
        if routed := size_of(tensor for tensor in tensors if "_exps." in tensor.name):
            unread += routed * (
                1 - weights.size("expert_used_count") / weights.size("expert_count")
            )
        self.decode_bytes = round(self.weight_bytes - unread)
        self.mtp: Mtp | None = None

    @property
    def pooling(self) -> Pooling | None:
        return Pooling(self._pooling, self.norm) if self._pooling else None

    def add_mtp(self, weights: Weights, mtp: Mtp) -> None:
        self.mtp = mtp
        self.weight_bytes = size_of(weights.used.values())
        self.decode_bytes += size_of(mtp.cache_matrices)

    def forward(self, ops: Ops[Rows]) -> Rows:
        x = self.begin(ops)
        for layer in range(len(self.layers)):
            x = self.advance(ops, x, layer)
        return self.finish(ops, x)

    def begin(self, ops: Ops[Rows]) -> Rows:
        return ops.embed(self.embedding, self.embedding_scale)

    def advance(self, ops: Ops[Rows], x: Rows, layer: int) -> Rows:
        blocks = self.layers[layer]
        blocks.mix(ops, x)
        if blocks is self.layers[-1]:
            if self.mtp:
                outputs = ops.outputs_after(x, lambda rows: blocks.feed(ops, rows))
                self.mtp.fill_cache(ops, ops.previous_hidden(x, self.norm))
                return outputs
            x = ops.outputs(x)  # nothing after the last mixer looks at other tokens
        blocks.feed(ops, x)
        return x

    def finish(self, ops: Ops[Rows], x: Rows) -> Rows:
        if self._pooling:
            return x
        (logits,) = ops.project(ops.norm(x, self.norm), self.head)
        if self.logit_cap:
            ops.soft_cap(logits, self.logit_cap)
        return logits
