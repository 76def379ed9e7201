"""The vision encoder's operations in plain numpy."""

import math

import numpy as np

from pintpot.core.ops import Floats
from pintpot.core.placement import Usage
from pintpot.core.vision_ops import Activation, Activations, Buffer, LayerNorm, Linear, VisionSizes
from pintpot.formats import dequantize

_QUERIES_AT_ONCE = 256
_erf = np.vectorize(math.erf, otypes=[np.float32])


def measure(sizes: VisionSizes, tokens: int) -> Usage:
    """An estimate, with room for numpy's temporaries."""
    largest = max(math.prod(each.weight.shape) for each in sizes.linears)
    values = tokens * (4 * sum(sizes.values.values()) + 3 * _QUERIES_AT_ONCE * sizes.patches)
    return Usage(weights=sizes.stored_bytes, scratch=4 * (values + 2 * largest))


class ReferenceVisionBackend:
    def __init__(self) -> None:
        self._buffers: dict[Buffer, Floats] = {}
        self._cos_sin: Floats = np.empty((0, 2, 0), np.float32)

    def load(self, buffer: Buffer, values: Floats) -> Activations:
        self._buffers[buffer] = values
        return Activations(buffer, *values.shape)

    def read(self, x: Activations) -> Floats:
        return self._buffers[x.buffer].reshape(x.count, x.width).copy()

    def set_rotation(self, cos_sin: Floats) -> None:
        self._cos_sin = cos_sin

    def layer_norm(self, x: Activations, norm: LayerNorm) -> Activations:
        values = self.read(x)
        values -= values.mean(-1, keepdims=True)
        values /= np.sqrt(np.square(values).mean(-1, keepdims=True) + norm.epsilon)
        return self._result(x, values * norm.weight + norm.bias)

    def linear(
        self, x: Activations, linear: Linear, activation: Activation = "none"
    ) -> Activations:
        y = self._affine(x, linear)
        if activation == "gelu_tanh":
            y = y / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))
        elif activation == "gelu_erf":
            y = y / 2 * (1 + _erf(y / math.sqrt(2)))
        return self._result(x, y)

    def add_linear(self, stream: Activations, x: Activations, linear: Linear) -> None:
        self.load(stream.buffer, self.read(stream) + self._affine(x, linear))

    def attention(self, qkv: Activations, heads: int) -> Activations:
        q, k, v = self.read(qkv).reshape(qkv.count, 3, heads, -1).transpose(1, 2, 0, 3)
        q, k = self._rotated(q) / math.sqrt(q.shape[-1]), self._rotated(k)
        out = np.empty((qkv.count, heads, q.shape[-1]), np.float32)
        for head in range(heads):
            for start in range(0, qkv.count, _QUERIES_AT_ONCE):
                rows = slice(start, start + _QUERIES_AT_ONCE)
                scores = q[head, rows] @ k[head].T
                weights = np.exp(scores - scores.max(-1, keepdims=True))
                out[rows, head] = weights @ v[head] / weights.sum(-1, keepdims=True)
        return self._result(qkv, out.reshape(qkv.count, -1))

    def close(self) -> None:
        self._buffers.clear()

    def _rotated(self, x: Floats) -> Floats:
        cos, sin = self._cos_sin.swapaxes(0, 1)
        a, b = np.split(x, 2, -1)
        return np.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def _affine(self, x: Activations, linear: Linear) -> Floats:
        return self.read(x) @ dequantize(linear.weight.data, linear.weight.type).T + linear.bias

    def _result(self, x: Activations, values: Floats) -> Activations:
        return self.load(x.result(values.shape[1]).buffer, values)
