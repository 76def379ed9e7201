"""What every file format is read into: one named set of tensors, under GGUF's names and keys."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pintpot.core.tensor import Tensor
from pintpot.formats.mapped_file import MappedFile

MTP_SIZES = ("block_count", "nextn_predict_layers", "attention.recurrent_layers")
"""The hyperparameters that attaching an MTP layer changes."""


@dataclass(frozen=True)
class Vocabulary:
    """A BPE. `tokens` may be shorter than the model's logits, never longer."""

    tokens: Sequence[str]
    kinds: NDArray[np.int32]  # a gguf.TokenType for each token
    merges: Sequence[str]  # "left right", best first
    pre_tokenizer: str  # llama.cpp's name for the splitting rule: "qwen35", "smollm", ...
    bos_id: int | None
    eos_ids: tuple[int, ...]  # as the file names them
    add_bos: bool
    add_eos: bool = False  # the first of `eos_ids` ends each text that is embedded

    @property
    def is_byte_level(self) -> bool:
        """Gemma's is over characters instead, with tokens such as <0x0D> for those it lacks."""
        return self.pre_tokenizer != "gemma4"


@dataclass(frozen=True)
class Checkpoint:
    """A model as stored, whatever the format.

    Values follow GGUF too: norm weights include their +1, `ssm_a` is -exp(A_log), `ssm_conv1d` is
    [channels, taps], `ssm_dt.bias` has its suffix, and gate and up experts are two tensors. Only
    the order of rows is left as stored, since moving them would copy the weights. `row_order` says
    which it is: "gguf" has tiled value heads and, for llama, adjacent rotary pairs; "hf" has
    grouped value heads and rotary pairs half a head apart. Some families have one order in both.
    """

    path: Path
    name: str
    architecture: str  # "qwen35moe", "qwen35", "llama", or whatever else the file says
    hyperparameters: Mapping[str, Any]  # GGUF's keys without their prefix: "block_count", ...
    tensors: Mapping[str, Tensor]
    row_order: Literal["gguf", "hf"]
    vocabulary: Vocabulary | None = None
    chat_template: str | None = None
    sampling: Mapping[str, float] = field(default_factory=dict)  # recommended temperature, ...
    mappable: bool = True  # False if some weights must be copied before they can be used
    files: tuple[MappedFile, ...] = ()  # the mapped files that hold its weights
    mtp_file: Path | None = None  # if its MTP layer comes from a file of its own
    mtp_problem: str | None = None  # why a separately stored MTP layer could not be attached

    def with_renamed(self, parts: Mapping[str, str]) -> "Checkpoint":
        """`parts` maps what follows "blk.N." in a name. One whose new name is taken stays."""
        tensors = {}
        for name, tensor in self.tensors.items():
            *layer, part = name.split(".", 2)
            new = ".".join([*layer, parts.get(part, part)])
            if new in self.tensors:
                tensors[name] = tensor
            else:
                tensors[new] = replace(tensor, name=new)
        return replace(self, tensors=tensors)

    def with_hyperparameters(self, changes: Mapping[str, Any]) -> "Checkpoint":
        hyperparameters = {**self.hyperparameters, **changes}
        return replace(self, hyperparameters=hyperparameters) if changes else self
