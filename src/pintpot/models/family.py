"""What differs between model families. Each file in families/ ends by defining a `Family`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.hf.layout import HfLayout
from pintpot.models.decoder import Decoder
from pintpot.models.weights import Weights

Indices = NDArray[np.intp]
Mode = Literal["raw", "thinking", "answering", "thinking_with_tools", "answering_with_tools"]
"""What a request is for. "raw" is a prompt with no template."""

_LLAMA_SERVER = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}


class Permutation(NamedTuple):
    """For each place in GGUF, the row or column that goes there. None: they stay as they are."""

    rows: Indices | None = None
    columns: Indices | None = None


@dataclass(frozen=True)
class Family:
    architecture: str  # GGUF's name for it
    model_type: str  # config.json's
    load: Callable[[Weights], Decoder]
    hf: HfLayout
    # How llama.cpp's converter moves a layer's tensor, given its role and shape.
    gguf_order: Callable[[Checkpoint, str, tuple[int, ...]], Permutation] | None = None
    # Gives every form of its files the tensors that llama.cpp's converter writes today.
    standardise: Callable[[Checkpoint], Checkpoint] | None = None
    other_names: tuple[str, ...] = ()  # of the architecture, in files that `standardise` mends
    template_mark: str = ""  # if set, this row is for the models whose chat template has it
    add_mtp: Callable[[Weights, Decoder], None] | None = None
    has_vision: bool = False
    # The right pre-tokenizer, for each that llama.cpp's converter names in its place.
    pre_tokenizers: Mapping[str, str] = field(default_factory=dict)
    sampling: Mapping[str, float] = field(default_factory=dict)  # where the file has no value
    sampling_by_mode: Mapping[Mode, Mapping[str, float]] = field(default_factory=dict)

    def recommended_sampling(self, from_file: Mapping[str, float], mode: Mode) -> dict[str, float]:
        """Values for the fields of the engine's `Sampling`, for when nobody asks for any."""
        values = {**_LLAMA_SERVER, **self.sampling, **from_file}
        values |= self.sampling_by_mode.get(mode, {})
        return values | {"top_k": max(int(values["top_k"]), 0)}
