"""The operations that a forward pass is written in, and that every back end supplies.

A model sees activations only as opaque handles to [rows, width] float32, one row for each token of
the step. Which sequence a row belongs to, its position and its pages are the back end's business,
so a back end may run each call at once or record the calls and replay them for every step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from pintpot.core.step import SHORT_SPAN, pages_for
from pintpot.core.tensor import Tensor

Floats = NDArray[np.float32]
Rows = TypeVar("Rows")
PoolingKind = Literal["mean", "cls", "last"]


@dataclass(frozen=True, eq=False)
class Norm:
    """weight * x / sqrt(mean(x^2) + epsilon)"""

    weight: Floats
    epsilon: float


@dataclass(frozen=True, eq=False)
class Rope:
    """Pair i of a head turns by position[axes[i]] * frequencies[i]. The rest stays as it is."""

    frequencies: Floats
    axes: NDArray[np.int32]  # 0, 1 or 2: which of a token's three positions
    adjacent: bool  # pair i is (2i, 2i + 1); otherwise (i, i + pairs)
    magnitude: float = 1.0  # multiplies every turned pair (YaRN)


@dataclass(frozen=True, eq=False)
class Attention:
    """One layer of causal attention. Each instance has its own keys and values in every page.

    With a `window` it has none there. They are in the slot instead, in a ring of `ring_pages`
    pages under the same codecs: the sequence's page p is the ring's page p % ring_pages.
    """

    heads: int
    kv_heads: int  # query head n reads KV head n // (heads // kv_heads)
    head_size: int
    rope: Rope
    query_norm: Norm | None = None  # on each head, before the rope
    key_norm: Norm | None = None
    gated: bool = False  # each head's query is followed by as many gates: out *= sigmoid(gate)
    skips_first: bool = False  # no query sees cache index 0, and none is made there
    scale: float | None = None  # of the scores, if it is not head_size ** -0.5
    value_norm: Norm | None = None  # on each head
    window: int = 0  # above 0, a query sees only this many tokens, its own included
    sinks: Floats | None = None  # [heads]: one more score in each softmax, with a value of zero

    @property
    def in_slot(self) -> bool:
        return self.window > 0

    @property
    def ring_pages(self) -> int:
        """The most pages that the windows of the last SHORT_SPAN tokens touch.

        So a short span is stored straight into the ring, and a rewind has nothing to undo. A long
        span would overwrite what its first rows need. Its pages after the first therefore go to
        scratch space, and the last `ring_pages` of them are copied in once it has attended.
        """
        return pages_for(self.window + SHORT_SPAN - 2) + 1 if self.window else 0

    @property
    def score_scale(self) -> float:
        return self.scale or float(self.head_size**-0.5)


@dataclass(frozen=True, eq=False)
class DeltaNet:
    """One gated DeltaNet layer. Each instance has its own state in every slot."""

    key_heads: int
    head_size: int
    key_head_of: NDArray[np.int32]  # for each value head, the query and key head that it reads
    convolution: Floats  # [taps, channels]; the last tap is the current token
    decay_rate: Floats  # [value heads]: -exp(A_log)
    decay_bias: Floats  # [value heads]
    norm: Norm  # on each head's output; its epsilon also guards the lengths of queries and keys

    @property
    def value_heads(self) -> int:
        return len(self.key_head_of)

    @property
    def in_slot(self) -> bool:
        return True


@dataclass(frozen=True)
class Glu:
    """A gated linear unit: g * sigmoid(g * (slope + cubic * g^2)) * (u + offset)

    g is min(gate, limit), and u is `up` clamped to within the limit of zero.
    """

    slope: float = 1
    cubic: float = 0
    limit: float = math.inf
    offset: float = 0


SWIGLU = Glu()
GEGLU = Glu(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # GELU's tanh form


@dataclass(frozen=True, eq=False)
class FeedForward:
    """down . glu(gate . x, up . x): three matrices, or three stacks of them."""

    gate: Tensor
    up: Tensor
    down: Tensor
    glu: Glu = SWIGLU

    @property
    def matrices(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.gate, self.up, self.down


@dataclass(frozen=True, eq=False)
class SharedExpert:
    """Every token uses it, weighted by the sigmoid of `gate` . x"""

    gate: Tensor  # [1, hidden]
    block: FeedForward


@dataclass(frozen=True, eq=False)
class Experts:
    """The top `used` routed experts, weighted by the softmax of their router logits, plus
    the shared expert, if there is one. Ties go to the lower index."""

    router: Tensor  # [experts, hidden]
    used: int
    routed: FeedForward
    shared: SharedExpert | None = None
    scales: Floats | None = None  # [experts]: multiplies an expert's weight, after the softmax

    @property
    def dense(self) -> tuple[Tensor, ...]:
        """The matrices that every token reads."""
        shared = (self.shared.gate, *self.shared.block.matrices) if self.shared else ()
        return self.router, *shared


@dataclass(frozen=True, eq=False)
class Fusion:
    """matrix . (the first input's norm, then the second's)"""

    first_norm: Norm
    second_norm: Norm
    matrix: Tensor


@dataclass(frozen=True, eq=False)
class Pooling:
    """An embedding model's end. It has no head: in place of logits, a step returns the last
    layer's stream, which the host norms and pools."""

    kind: PoolingKind
    norm: Norm


class Ops(Protocol[Rows]):
    """Methods named add_* change `total` in place, as `soft_cap` does its rows. No other method
    changes its arguments. Wherever a matrix has a `bias`, matrix . x includes it."""

    def embed(self, table: Tensor, scale: float = 1) -> Rows:
        """Each token's row of the table times `scale`, or the embedding that stands in for it."""

    def norm(self, x: Rows, norm: Norm) -> Rows:
        """Normalise each row."""

    def project(self, x: Rows, *matrices: Tensor) -> Sequence[Rows]:
        """matrix . x for each matrix, in one pass."""

    def add_projection(self, total: Rows, x: Rows, matrix: Tensor) -> None:
        """total += matrix . x"""

    def zeros(self, like: Rows) -> Rows:
        """A total that starts from nothing. It lasts until the end of its layer."""

    def add_norm(self, total: Rows, x: Rows, norm: Norm, scale: float = 1) -> None:
        """total = (total + norm(x)) * scale"""

    def glu(self, gate: Rows, up: Rows, glu: Glu) -> Rows:
        """The gated linear unit, element by element."""

    def soft_cap(self, logits: Rows, cap: float) -> None:
        """logits = cap * tanh(logits / cap)"""

    def attend(self, queries: Rows, keys: Rows, values: Rows, layer: Attention) -> Rows:
        """Norm and rope, store keys and values, attend up to each row's cache index, then gate.

        `keys` and `values` may be the same rows. Returns [rows, heads * head_size].
        """

    def delta_net(self, qkv: Rows, gate: Rows, alpha: Rows, beta: Rows, layer: DeltaNet) -> Rows:
        """Convolve, advance the slot's state by the gated delta rule, then norm and gate.

        `qkv` holds all query heads, all key heads, then all value heads; `alpha` and `beta` hold
        one number for each value head. Returns [rows, value heads * head_size].
        """

    def add_experts(
        self, total: Rows, x: Rows, experts: Experts, router_input: Rows | None = None
    ) -> None:
        """total += the mixture of experts on x. Given a `router_input`, the router reads that."""

    def outputs(self, x: Rows) -> Rows:
        """Only the rows whose logits were asked for. No attention or DeltaNet may follow."""

    def outputs_after(self, x: Rows, block: Callable[[Rows], None]) -> Rows:
        """Change all of `x` by a block that treats each row alone, and return the outputs' rows.

        Those are as if only they had gone through the block, which may take it two calls.
        """

    def previous_hidden(self, x: Rows, norm: Norm) -> Rows:
        """For each row, the norm of the one before it in its sequence, or zeros.

        The slot keeps what the next span will need. A model has at most one of these.
        """

    def fuse(self, first: Rows, second: Rows, fusion: Fusion) -> Rows:
        """Project both inputs' norms, concatenated, into a new residual stream (MTP's eh_proj)."""

    def store(self, keys: Rows, values: Rows, layer: Attention) -> None:
        """Write keys and values to the KV cache as `attend` does, without attending."""


class Drafter(Protocol):
    """A multi-token prediction layer. The model's last layer fills its cache and its slots."""

    @property
    def attention(self) -> Attention: ...

    @property
    def embedding(self) -> Tensor: ...

    @property
    def head(self) -> Tensor: ...

    @property
    def rare(self) -> range:
        """The rows of the head that are seldom worth reading for a draft."""

    def advance(self, ops: Ops[Rows], previous: Rows) -> Rows:
        """The outputs' hidden states, given that of the token before each row's.

        `head` turns them into logits, and they are the next draft's `previous`.
        """


class Model(Protocol):
    """A forward pass over checked weights."""

    vocab_size: int
    hidden_size: int
    context_length: int
    mixers: Sequence[Attention | DeltaNet]  # one for each layer
    weight_bytes: int
    decode_bytes: int  # of the weights, what one decoded token reads

    @property
    def mtp(self) -> Drafter | None: ...

    @property
    def pooling(self) -> Pooling | None: ...

    def forward(self, ops: Ops[Rows]) -> Rows:
        """The step's logits, [outputs, vocab_size]: the three parts below, in turn."""

    def begin(self, ops: Ops[Rows]) -> Rows:
        """The residual stream, [tokens, hidden_size], which is all that passes between parts."""

    def advance(self, ops: Ops[Rows], x: Rows, layer: int) -> Rows:
        """The stream after one more layer. The last layer keeps only the outputs' rows."""

    def finish(self, ops: Ops[Rows], x: Rows) -> Rows:
        """The logits of the last layer's stream, or with a `pooling` the stream itself."""


def keeps_slots(model: Model) -> bool:
    """Whether a sequence has any state besides its pages."""
    return bool(model.mtp) or any(mixer.in_slot for mixer in model.mixers)


def output_size(model: Model) -> int:
    """The width of the rows that a step returns."""
    return model.hidden_size if model.pooling else model.vocab_size
