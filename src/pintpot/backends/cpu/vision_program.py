"""The vision encoder's operations in native code."""

import numpy as np

from pintpot import _native
from pintpot.backends.cpu.errors import model_errors, resource_errors
from pintpot.core.ops import Floats
from pintpot.core.placement import Usage
from pintpot.core.vision_ops import Activation, Activations, Buffer, LayerNorm, Linear, VisionSizes

_NO_CODEBOOK = np.empty(0, np.int8)


def measure(sizes: VisionSizes, tokens: int, threads: int) -> Usage:
    buffers = 4 * tokens * sum(sizes.values.values())
    return Usage(
        sizes.stored_bytes, scratch=buffers + _describe(sizes, tokens, threads).scratch_bytes()
    )


def _describe(
    sizes: VisionSizes, tokens: int, threads: int, instruction_set: str | None = None
) -> _native.VisionProgram:
    name = instruction_set or _native.instruction_sets()[0]
    max_columns = max(each.weight.shape[1] for each in sizes.linears)
    with model_errors():
        return _native.VisionProgram(
            name, tokens * sizes.patches, sizes.heads, sizes.head_size, max_columns, threads
        )


class CpuVisionBackend:
    """Its buffers take no memory until the first image, and then only what that one needs."""

    def __init__(
        self, sizes: VisionSizes, tokens: int, threads: int, instruction_set: str | None = None
    ) -> None:
        self._native = _describe(sizes, tokens, threads, instruction_set)
        with model_errors():
            self._weights = {
                each: self._native.weight(each.weight.type, each.weight.data[None], _NO_CODEBOOK)
                for each in sizes.linears
            }
        with resource_errors(measure(sizes, tokens, threads).scratch, threads):
            self._buffers = {
                name: np.empty(tokens * values, np.float32) for name, values in sizes.values.items()
            }
            self._native.start()
        self._cos_sin: Floats = np.empty(0, np.float32)

    def load(self, buffer: Buffer, values: Floats) -> Activations:
        rows = Activations(buffer, *values.shape)
        self._view(rows)[:] = values
        return rows

    def read(self, x: Activations) -> Floats:
        return self._view(x).copy()

    def set_rotation(self, cos_sin: Floats) -> None:
        self._cos_sin = cos_sin

    def layer_norm(self, x: Activations, norm: LayerNorm) -> Activations:
        out = x.result(x.width)
        self._native.layer_norm(self._view(x), norm, self._view(out))
        return out

    def linear(
        self, x: Activations, linear: Linear, activation: Activation = "none"
    ) -> Activations:
        out, weight = x.result(len(linear.bias)), self._weights[linear]
        self._native.linear(self._view(x), weight, linear.bias, activation, False, self._view(out))
        return out

    def add_linear(self, stream: Activations, x: Activations, linear: Linear) -> None:
        weight = self._weights[linear]
        self._native.linear(self._view(x), weight, linear.bias, "none", True, self._view(stream))

    def attention(self, qkv: Activations, heads: int) -> Activations:
        out = qkv.result(qkv.width // 3)
        self._native.attention(self._view(qkv), self._cos_sin, self._view(out))
        return out

    def close(self) -> None:
        vars(self).clear()

    def _view(self, rows: Activations) -> Floats:
        return self._buffers[rows.buffer][: rows.count * rows.width].reshape(rows.count, rows.width)
