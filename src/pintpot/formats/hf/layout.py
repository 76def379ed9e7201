"""How one family's Hugging Face config and tensors map to GGUF's."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.formats.hf.config import HfConfig

Conversion = Callable[[NDArray[np.float32]], NDArray[np.float32]]


@dataclass(frozen=True)
class HfLayout:
    """A role is GGUF's name for a tensor, without its "blk.N." and ".weight".

    That of a bias or a scale keeps its ".bias" or ".scale".
    """

    hyperparameters: Callable[[HfConfig], dict[str, Any]]  # under GGUF's keys
    layer_roles: Mapping[str, str]  # by the name that follows "layers.N."
    # By role, for small tensors whose values differ in GGUF. ValueError means a wrong shape.
    conversions: Mapping[str, Conversion] = field(default_factory=dict)
    suffixes: Mapping[str, str] = field(default_factory=dict)  # by role, where it is not ".weight"
    mtp_roles: Mapping[str, str] = field(default_factory=dict)  # MTP tensors outside its layer
    mtp_needs: Collection[str] = ()  # roles that an MTP layer needs, besides the feed-forward ones
    alternating_experts: bool = False  # see alternating_experts.py
    pre_tokenizer: str | None = None  # if the tokenizer's files do not identify it
