"""Checked access to a checkpoint: a model gets the sizes and shapes it expects, or a ModelError."""

import math
from dataclasses import replace
from numbers import Integral, Real

import numpy as np

from pintpot.core.ops import Floats, Norm
from pintpot.core.tensor import Tensor
from pintpot.errors import IF_DAMAGED, ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import unsupported
from pintpot.formats.quants import to_floats

MAX_SIZE = 1 << 24
"""No count or width of a real model comes near this."""

_IF_UNKNOWN = "Its layout may be newer than this pintpot: update that, or use another conversion."


class Weights:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.used: dict[str, Tensor] = {}

    def damaged(self, problem: str, advice: str = _IF_UNKNOWN) -> ModelError:
        return ModelError(
            f"{self.checkpoint.path} is not a usable {self.checkpoint.architecture} model: "
            f"{problem}. {advice}"
        )

    def unsupported(self, feature: str) -> ModelError:
        return unsupported(self.checkpoint.path, feature)

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise self.damaged(problem)

    def size(self, key: str, default: int | None = None, minimum: int = 1) -> int:
        value = self._setting(key, default)
        if not isinstance(value, Integral) or not minimum <= int(value) <= MAX_SIZE:
            raise self.damaged(f"{key} is {value!s:.40}, not a count from {minimum} up")
        return int(value)

    def sizes(self, key: str) -> list[int] | None:
        """A list of counts or flags, or None if the key is absent or holds a single value."""
        values = self.checkpoint.hyperparameters.get(key)
        if not isinstance(values, list | tuple | np.ndarray):
            return None
        whole = all(isinstance(v, Integral | np.bool_) and 0 <= int(v) <= MAX_SIZE for v in values)
        self.require(whole, f"{key} is not a list of counts")
        return [int(value) for value in values]

    def number(self, key: str, default: float | None = None) -> float:
        value = self._setting(key, default)
        if not isinstance(value, Real) or not 0 < float(value) < 1e30:
            raise self.damaged(f"{key} is {value!s:.40}, not a positive number")
        return float(value)

    def _setting(self, key: str, default: object) -> object:
        value = self.checkpoint.hyperparameters.get(key, default)
        self.require(value is not None, f"it does not state {key}")
        return value

    @property
    def vocabulary_size(self) -> int:
        return self.stored("token_embd.weight").shape[0]

    def has(self, name: str) -> bool:
        return name in self.checkpoint.tensors

    def stored(self, name: str) -> Tensor:
        self.require(self.has(name), f"it has no tensor {name}")
        return self.checkpoint.tensors[name]

    def tensor(self, name: str, *shape: int) -> Tensor:
        """Axes of length one may come and go: quantisers drop them."""
        tensor = self.stored(name)
        same = tensor.shape[-1:] == shape[-1:] and _squeezed(tensor.shape) == _squeezed(shape)
        self.require(same, f"{name} has the shape {list(tensor.shape)}, not {list(shape)}")
        if tensor.shape != shape:
            tensor = replace(tensor, shape=shape, data=tensor.data.reshape(*shape[:-1], -1))
            if scales := tensor.scales:
                values = scales.values.reshape(*shape[:-2], *scales.values.shape[-2:])
                tensor = replace(tensor, scales=replace(scales, values=values))
        self.used[name] = tensor
        return tensor

    def matrix(self, name: str, *shape: int, biased: bool = False) -> Tensor:
        matrix = self.tensor(f"{name}.weight", *shape)
        if not biased:
            return matrix
        bias = self.tensor(f"{name}.bias", *shape[:-1])
        if matrix.bias is not None:  # it was copied with its matrix
            return matrix
        # A large model's experts have over 100 MB of biases, so they are used in place.
        in_place = bias.type == "F32" and not bias.scales
        return replace(matrix, bias=bias.data.view(np.float32) if in_place else to_floats(bias))

    def floats(self, name: str, *shape: int) -> Floats:
        tensor = self.tensor(name, *shape)
        with np.errstate(all="ignore"):
            values = to_floats(tensor)
        if not math.isfinite(np.abs(values).max()):
            raise self.damaged(f"{name} holds NaN or infinity", IF_DAMAGED)
        return values

    def require_all_used(self, layers: int, unread: tuple[str, ...] = ()) -> None:
        """A tensor left over, such as a bias or a scale, means some other model's arithmetic."""
        unread += tuple(f"blk.{i}." for i in range(layers, self.size("block_count"))[:16])
        for name in self.checkpoint.tensors:
            of_trunk = name.startswith(("blk.", "output", "token_embd"))
            if of_trunk and name not in self.used and not name.startswith(unread):
                raise self.unsupported(f"the tensor {name:.80}")

    def norm(self, name: str, width: int) -> Norm:
        epsilon = self.number("attention.layer_norm_rms_epsilon")
        return Norm(self.floats(f"{name}.weight", width), epsilon)


def trunk_depth(checkpoint: Checkpoint) -> int:
    """The model's own layers. GGUF's block_count includes any MTP layer too."""
    weights = Weights(checkpoint)
    return weights.size("block_count") - weights.size("nextn_predict_layers", 0, minimum=0)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
