"""What every file format is read into: one named set of tensors, under GGUF's names and keys."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pintpot.formats.deferred import Deferred
from pintpot.formats.mapped_file import MappedFile
from pintpot.formats.quants import dequantize

MTP_SIZES = ("block_count", "nextn_predict_layers", "attention.recurrent_layers")
"""The hyperparameters that attaching an MTP layer changes."""


@dataclass(frozen=True, eq=False)
class Scales:
    """Factors kept apart from the weights, one for each block of `rows` by `columns`.

    A block is the whole matrix, unless the type is FP8.
    """

    values: NDArray[np.float32]  # [*stack, blocks down, blocks across]
    rows: int
    columns: int


@dataclass(frozen=True, eq=False)
class Tensor:
    """Stored weights, usually a view of the mapped file.

    `shape` is row-major, in weights: [out, in], or [experts, out, in]. `data` has the same leading
    axes, and the bytes of one row as its last. Each matrix is contiguous; the experts of a stack
    may lie further apart, as the halves of a fused gate/up tensor do.

    A `deferred` tensor from `open_headers` reads as zeros outside `filled`.
    """

    name: str
    type: str  # ggml's name: "F32", "BF16", "Q8_0", "IQ3_S", ...
    shape: tuple[int, ...]
    data: NDArray[np.uint8]
    scales: Scales | None = None
    deferred: Deferred | None = None  # what `data` lies in, if it is a copy

    def floats(self, *index: Any) -> NDArray[np.float32]:
        """The weights, scales applied. `index` picks from the leading axes: an expert, rows."""
        weights = dequantize(self.data[index], self.type)
        if self.scales:
            stack, rows = index[: len(self.shape) - 2], index[len(self.shape) - 2 :]
            down = np.arange(self.shape[-2])[rows] // self.scales.rows
            factors = self.scales.values[stack].take(down, axis=-2)
            if factors.shape[-1] > 1:
                factors = factors.repeat(self.scales.columns, axis=-1)[..., : self.shape[-1]]
            weights *= factors
        return weights

    def rows(self, first: int, end: int) -> "Tensor":
        """A view of some rows of each matrix."""
        scales, end = self.scales, min(end, self.shape[-2])
        if scales:
            step = math.gcd(scales.rows, first) if scales.values.shape[-2] > 1 else end - first
            blocks = np.arange(first, end, step) // scales.rows
            scales = Scales(scales.values.take(blocks, axis=-2), step, scales.columns)
        shape = *self.shape[:-2], end - first, self.shape[-1]
        return replace(self, shape=shape, data=self.data[..., first:end, :], scales=scales)


def fill(tensors: Iterable[Tensor]) -> None:
    """Make the deferred ones' copies, for good."""
    for tensor in tensors:
        if tensor.deferred:
            tensor.deferred.hold()


@contextmanager
def filled(tensors: Iterable[Tensor]) -> Iterator[None]:
    """Make the deferred ones' copies, and free them afterwards unless they are held elsewhere."""
    with ExitStack() as stack:
        for copy in filter(None, (tensor.deferred for tensor in tensors)):
            copy.hold()
            stack.callback(copy.let_go)
        yield


@dataclass(frozen=True)
class Vocabulary:
    """A byte-level BPE. `tokens` may be shorter than the model's logits, never longer."""

    tokens: Sequence[str]
    kinds: NDArray[np.int32]  # a gguf.TokenType for each token
    merges: Sequence[str]  # "left right", best first
    pre_tokenizer: str  # llama.cpp's name for the splitting rule: "qwen35", "smollm", ...
    bos_id: int | None
    eos_ids: tuple[int, ...]  # as the file names them
    add_bos: bool


@dataclass(frozen=True)
class Checkpoint:
    """A model as stored, whatever the format.

    Values follow GGUF too: norm weights include their +1, `ssm_a` is -exp(A_log), `ssm_conv1d` is
    [channels, taps], `ssm_dt.bias` has its suffix, and gate and up experts are two tensors. Only
    the order of rows is left as stored, since moving them would copy the weights. `row_order` says
    which it is: "gguf" has tiled value heads and, for llama, adjacent rotary pairs; "hf" has
    grouped value heads and rotary pairs half a head apart.
    """

    path: Path
    name: str
    architecture: str  # "qwen35moe", "qwen35", "llama", or whatever else the file says
    hyperparameters: Mapping[str, Any]  # GGUF's keys less the architecture: "block_count", ...
    tensors: Mapping[str, Tensor]
    row_order: Literal["gguf", "hf"]
    vocabulary: Vocabulary | None
    chat_template: str | None
    sampling: Mapping[str, float]  # the makers' temperature, top_k, top_p, min_p, repeat_penalty
    mappable: bool = True  # False if some weights cannot be used where they lie, and need a copy
    files: tuple[MappedFile, ...] = ()  # that hold its weights, if they were mapped
    mtp_file: Path | None = None  # if its MTP layer comes from a file of its own
    mtp_problem: str | None = None  # why a layer that is stored apart could not be attached
