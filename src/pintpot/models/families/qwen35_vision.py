"""The vision encoder of Qwen3.5 and Qwen3.6: pixels in, an embedding for each 2 x 2 patches out."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pintpot.core.ops import Floats
from pintpot.core.tensor import Tensor
from pintpot.core.vision_ops import Activations, LayerNorm, Linear, VisionOps
from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.models.weights import Weights

ROPE_BASE = 10_000.0
MATRIX_TYPES = ("F32", "F16", "BF16", "Q8_0")
MAX_HEAD_SIZE = 128


@dataclass(frozen=True)
class VisionBlock:
    attention_norm: LayerNorm
    qkv: Linear
    out: Linear
    ffn_norm: LayerNorm
    up: Linear
    down: Linear


@dataclass(frozen=True, eq=False)
class VisionModel:
    path: Path  # the mmproj file, or the safetensors folder
    patch: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    heads: int
    mean: Floats  # of red, green and blue, from 0 to 1
    deviation: Floats
    embed: Linear
    positions: Floats  # [side, side, width]
    blocks: tuple[VisionBlock, ...]
    merger_norm: LayerNorm
    merger_up: Linear
    merger_down: Linear

    @property
    def token_side(self) -> int:
        return self.patch * self.merge

    @property
    def output_width(self) -> int:
        return len(self.merger_down.bias)

    @property
    def copied_bytes(self) -> int:
        """The size of the weights that loading has copied, ignoring biases and norms."""
        return self.positions.nbytes + self.embed.weight.data.nbytes

    def forward(self, ops: VisionOps, pixels: NDArray[np.uint8]) -> Iterator[Activations]:
        grid = pixels.shape[0] // self.patch, pixels.shape[1] // self.patch
        ops.set_rotation(self._rotation(*grid))
        x = ops.load("stream", self._sampled_positions(*grid))
        ops.add_linear(x, ops.load("wide", self._patches(pixels)), self.embed)
        for block in self.blocks:
            qkv = ops.linear(ops.layer_norm(x, block.attention_norm), block.qkv)
            ops.add_linear(x, ops.attention(qkv, self.heads), block.out)
            hidden = ops.linear(ops.layer_norm(x, block.ffn_norm), block.up, "gelu_tanh")
            ops.add_linear(x, hidden, block.down)
            yield x
        tokens = ops.layer_norm(x, self.merger_norm).joined(self.merge**2)
        yield ops.linear(ops.linear(tokens, self.merger_up, "gelu_erf"), self.merger_down)

    # Patches are ordered token by token, and row by row inside a token.

    def _patches(self, pixels: NDArray[np.uint8]) -> Floats:
        """[patches, colour x row x column], normalised."""
        side = (-1, self.merge, self.patch)
        cut = pixels.reshape(len(pixels) // self.token_side, *side[1:], *side, 3)
        values = np.ascontiguousarray(cut.transpose(0, 3, 1, 4, 6, 2, 5), np.float32)
        values = values.reshape(-1, 3, self.patch**2)
        values -= 255 * self.mean[:, None]
        values /= 255 * self.deviation[:, None]
        return values.reshape(len(values), -1)

    def _sampled_positions(self, rows: int, columns: int) -> Floats:
        """The learned table, interpolated bilinearly over the grid with aligned corners."""
        side, _, width = self.positions.shape
        merge = self.merge
        out = np.empty((rows // merge, columns // merge, merge, merge, width), np.float32)
        across = np.linspace(0, side - 1, columns)
        for y, down in enumerate(np.linspace(0, side - 1, rows)):
            line = _interpolate(_interpolate(self.positions, np.asarray(down)), across)
            out[y // merge, :, y % merge] = line.reshape(-1, merge, width)
        return out.reshape(-1, width)

    def _rotation(self, rows: int, columns: int) -> Floats:
        """Half of a head's pairs turn with the patch's row, and half with its column."""
        pairs = self.positions.shape[-1] // self.heads // 4
        angles = np.arange(max(rows, columns))[:, None] * ROPE_BASE ** -(np.arange(pairs) / pairs)
        table = np.stack([np.cos(angles), np.sin(angles)], 1).astype(np.float32)
        grid = np.indices((rows, columns)).reshape(
            2, -1, self.merge, columns // self.merge, self.merge
        )
        y, x = grid.swapaxes(2, 3).reshape(2, -1)
        return np.concatenate([table[y], table[x]], -1)


def _interpolate(table: Floats, at: NDArray[np.float64]) -> Floats:
    """The table's rows at fractional indices."""
    low = at.astype(np.intp)
    high = np.minimum(low + 1, len(table) - 1)
    share = (at - low).astype(np.float32)[..., None]
    return table[low] + share * (table[high] - table[low])


class _VisionWeights(Weights):
    def damaged(self, problem: str, advice: str = "Use another mmproj file.") -> ModelError:
        return ModelError(
            f"{self.checkpoint.path} is not a usable vision encoder: {problem}. {advice} "
            "--no-mmproj leaves images out."
        )

    def linear(self, name: str, outputs: int, inputs: int) -> Linear:
        weight = self.matrix(name, outputs, inputs)
        if weight.type not in MATRIX_TYPES:
            raise ModelError(
                f"{self.checkpoint.path} holds {weight.type} weights. Use a vision encoder in one "
                f"of {', '.join(MATRIX_TYPES)}."
            )
        return Linear(weight, self.floats(f"{name}.bias", outputs))

    def layer_norm(self, name: str, width: int) -> LayerNorm:
        weight, bias = (self.floats(f"{name}.{part}", width) for part in ("weight", "bias"))
        return LayerNorm(weight, bias, self.number("attention.layer_norm_epsilon", 1e-6))

    def colours(self, key: str, minimum: float) -> Floats:
        values = self.checkpoint.hyperparameters.get(key, [0.5] * 3)
        listed = isinstance(values, list) and len(values) == 3
        usable = listed and all(isinstance(v, int | float) and minimum <= v <= 1 for v in values)
        self.require(usable, f"{key} is not three numbers from {minimum:g} to 1")
        return np.array(values, np.float32)


def load_vision(checkpoint: Checkpoint) -> VisionModel:
    weights = _VisionWeights(checkpoint)
    width, heads = weights.size("embedding_length"), weights.size("attention.head_count")
    patch, merge = weights.size("patch_size"), weights.size("spatial_merge_size", 2)
    weights.require(width % (4 * heads) == 0, f"{heads} heads do not divide a width of {width}")
    weights.require(width // heads <= MAX_HEAD_SIZE, f"its heads are wider than {MAX_HEAD_SIZE}")
    side = math.isqrt(weights.stored("v.position_embd.weight").shape[0])
    merged = width * merge**2
    model = VisionModel(
        path=checkpoint.path,
        patch=patch,
        merge=merge,
        heads=heads,
        mean=weights.colours("image_mean", 0),
        deviation=weights.colours("image_std", 0.01),
        embed=_patch_embedding(weights, width, patch),
        positions=weights.floats("v.position_embd.weight", side**2, width).reshape(side, side, -1),
        blocks=tuple(
            _block(weights, f"v.blk.{index}", width) for index in range(weights.size("block_count"))
        ),
        merger_norm=weights.layer_norm("v.post_ln", width),
        merger_up=weights.linear("mm.0", merged, merged),
        merger_down=weights.linear("mm.2", weights.size("projection_dim"), merged),
    )
    if unused := sorted(checkpoint.tensors.keys() - weights.used.keys()):
        raise weights.unsupported(f"the tensor {unused[0]:.80}")
    return model


def _patch_embedding(weights: _VisionWeights, width: int, patch: int) -> Linear:
    """There is a kernel for each of two video frames, and a still image fills both."""
    first, second = (
        weights.floats(f"v.patch_embd.weight{frame}", width, 3, patch, patch)
        for frame in ("", ".1")
    )
    weight = Tensor.from_floats("v.patch_embd.weight", (first + second).reshape(width, -1))
    return Linear(weight, weights.floats("v.patch_embd.bias", width))


def _block(weights: _VisionWeights, name: str, width: int) -> VisionBlock:
    hidden = weights.size("feed_forward_length")
    return VisionBlock(
        attention_norm=weights.layer_norm(f"{name}.ln1", width),
        qkv=weights.linear(f"{name}.attn_qkv", 3 * width, width),
        out=weights.linear(f"{name}.attn_out", width, width),
        ffn_norm=weights.layer_norm(f"{name}.ln2", width),
        up=weights.linear(f"{name}.ffn_up", hidden, width),
        down=weights.linear(f"{name}.ffn_down", width, hidden),
    )
