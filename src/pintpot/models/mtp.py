"""The multi-token prediction layer: one more decoder layer, which guesses the token after next.

Its input at cache index i joins token i with the model's hidden state at i - 1. So a page depends
only on the tokens up to its end, and index 0, which has no state before it, is never attended to.
"""

from dataclasses import dataclass, replace

from pintpot.core.ops import Attention, Fusion, Norm, Ops, Rows
from pintpot.core.tensor import Tensor
from pintpot.models.layers import AttentionBlock, Layer
from pintpot.models.weights import Weights

SPECIAL_ROWS = 320
"""The special tokens are among this many at the end of the vocabulary."""

ROW_MULTIPLE = 64


@dataclass(frozen=True)
class Mtp:
    """Implements `ops.Drafter`."""

    embedding: Tensor
    fusion: Fusion
    layer: Layer
    mixer: AttentionBlock
    norm: Norm
    head: Tensor
    rare: range

    @property
    def attention(self) -> Attention:
        return self.mixer.core

    @property
    def cache_matrices(self) -> tuple[Tensor, ...]:
        """The matrices that `fill_cache` reads."""
        return self.fusion.matrix, self.mixer.key, self.mixer.value

    def fill_cache(self, ops: Ops[Rows], previous: Rows) -> None:
        """Store the layer's keys and values for these rows, which is all that later tokens need."""
        x = ops.fuse(ops.embed(self.embedding), previous, self.fusion)
        u = ops.norm(x, self.layer.mixer_norm)
        keys, values = ops.project(u, self.mixer.key, self.mixer.value)
        ops.store(keys, values, self.attention)

    def advance(self, ops: Ops[Rows], previous: Rows) -> Rows:
        x = ops.fuse(ops.embed(self.embedding), previous, self.fusion)
        self.layer.mix(ops, x)
        x = ops.outputs(x)
        self.layer.feed(ops, x)
        return ops.norm(x, self.norm)


def load_mtp(weights: Weights, prefix: str, layer: Layer) -> Mtp:
    """`layer` is the attention layer that the file has under `prefix`."""
    assert isinstance(layer.mixer, AttentionBlock)
    hidden, vocabulary = weights.size("embedding_length"), weights.vocabulary_size

    def first_of(*names: str) -> str:
        return next((name for name in names if weights.has(f"{name}.weight")), names[-1])

    own = f"{prefix}.nextn"
    mixer = replace(layer.mixer, core=replace(layer.mixer.core, skips_first=True))
    return Mtp(
        embedding=weights.matrix(first_of(f"{own}.embed_tokens", "token_embd"), vocabulary, hidden),
        fusion=Fusion(
            weights.norm(f"{own}.enorm", hidden),
            weights.norm(f"{own}.hnorm", hidden),
            weights.matrix(f"{own}.eh_proj", hidden, 2 * hidden),
        ),
        layer=replace(layer, mixer=mixer),
        mixer=mixer,
        norm=weights.norm(first_of(f"{own}.shared_head_norm", "output_norm"), hidden),
        head=weights.matrix(
            first_of(f"{own}.shared_head_head", "output", "token_embd"), vocabulary, hidden
        ),
        rare=rare_tokens(vocabulary),
    )


def rare_tokens(vocabulary: int) -> range:
    """A BPE numbers its tokens as it learns them, commonest first. The first quarter is kept."""
    start = -(-vocabulary // (4 * ROW_MULTIPLE)) * ROW_MULTIPLE
    stop = (vocabulary - SPECIAL_ROWS) // ROW_MULTIPLE * ROW_MULTIPLE
    return range(start, stop) if start < stop else range(vocabulary, vocabulary)
