"""The operations that the vision encoder is written in, and the memory that their results take.

Values are matrices with a row for each patch. A back end keeps three buffers: the residual
`stream`, and two that other results alternate between. So a result other than the stream lasts
until it has been an operation's input, and no longer.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from pintpot.core.ops import Floats
from pintpot.core.tensor import Tensor

Activation = Literal["none", "gelu_tanh", "gelu_erf"]
Buffer = Literal["stream", "narrow", "wide"]


@dataclass(frozen=True, eq=False)
class Linear:
    weight: Tensor  # [out, in]
    bias: Floats


@dataclass(frozen=True, eq=False)
class LayerNorm:
    weight: Floats
    bias: Floats
    epsilon: float


@dataclass(frozen=True)
class Activations:
    """A row-major matrix at the start of a buffer."""

    buffer: Buffer
    count: int
    width: int

    def result(self, width: int) -> "Activations":
        """Where an operation on these rows writes."""
        return Activations("wide" if self.buffer == "narrow" else "narrow", self.count, width)

    def joined(self, group: int) -> "Activations":
        """The same values, with each `group` of rows as one."""
        return Activations(self.buffer, self.count // group, self.width * group)


class VisionOps(Protocol):
    """Each runs, or is queued, as it is called."""

    def load(self, buffer: Buffer, values: Floats) -> Activations:
        """Put [rows, width] in a buffer."""

    def set_rotation(self, cos_sin: Floats) -> None:
        """[patches, 2, head size / 2], for `attention`."""

    def layer_norm(self, x: Activations, norm: LayerNorm) -> Activations:
        """(x - mean) / sqrt(variance + epsilon) * weight + bias, in each row."""

    def linear(
        self, x: Activations, linear: Linear, activation: Activation = "none"
    ) -> Activations:
        """activation(weight x + bias)."""

    def add_linear(self, stream: Activations, x: Activations, linear: Linear) -> None:
        """stream += weight x + bias."""

    def attention(self, qkv: Activations, heads: int) -> Activations:
        """A row holds all queries, all keys, then all values. Every row attends to every row.

        Queries and keys are first rotated, in pairs half a head apart.
        """


class VisionBackend(VisionOps, Protocol):
    """Calls come from one thread at a time."""

    def read(self, x: Activations) -> Floats:
        """A copy, which is the caller's."""

    def close(self) -> None:
        """Stop threads and free the buffers."""


class VisionForward(Protocol):
    @property
    def token_side(self) -> int:
        """Pixels along a side of the square that becomes one token."""

    def forward(self, ops: VisionOps, pixels: NDArray[np.uint8]) -> Iterator[Activations]:
        """Yields after each block. The last rows are the embeddings."""


class VisionSizes:
    """A dry run of the encoder, which records the buffer sizes that a back end needs.

    Sizes are for each token of the image, as nothing grows faster than that.
    """

    def __init__(self, model: VisionForward) -> None:
        self.values: dict[Buffer, int] = {"stream": 0, "narrow": 0, "wide": 0}
        self.linears: list[Linear] = []
        self.norms: list[LayerNorm] = []
        self.patches = self.heads = self.head_size = 0
        self.rotation_values = self.loaded_values = 0
        side = model.token_side
        *_, self.output = model.forward(self, np.zeros((side, side, 3), np.uint8))

    def load(self, buffer: Buffer, values: Floats) -> Activations:
        self.loaded_values = max(self.loaded_values, values.size)
        return self._hold(Activations(buffer, *values.shape))

    def set_rotation(self, cos_sin: Floats) -> None:
        self.rotation_values = cos_sin.size

    def layer_norm(self, x: Activations, norm: LayerNorm) -> Activations:
        self.norms.append(norm)
        return self._hold(x.result(x.width))

    def linear(
        self, x: Activations, linear: Linear, activation: Activation = "none"
    ) -> Activations:
        self.linears.append(linear)
        return self._hold(x.result(len(linear.bias)))

    def add_linear(self, stream: Activations, x: Activations, linear: Linear) -> None:
        self.linears.append(linear)

    def attention(self, qkv: Activations, heads: int) -> Activations:
        self.patches, self.heads, self.head_size = qkv.count, heads, qkv.width // 3 // heads
        return self._hold(qkv.result(qkv.width // 3))

    def _hold(self, rows: Activations) -> Activations:
        self.values[rows.buffer] = max(self.values[rows.buffer], rows.count * rows.width)
        return rows

    @property
    def stored_bytes(self) -> int:
        """The size of the matrices in their stored types."""
        return sum(each.weight.data.nbytes for each in self.linears)
