"""What the reader of a Hugging Face folder has to be told about the model's family."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.formats.hf.config import Config

Conversion = Callable[[NDArray[np.float32]], NDArray[np.float32]]


@dataclass(frozen=True)
class HfLayout:
    """A role is GGUF's name for a tensor, less its "blk.N." and ".weight"."""

    hyperparameters: Callable[[Config], dict[str, Any]]  # under GGUF's keys
    layer_roles: Mapping[str, str]  # by the name that follows "layers.N."
    # By role, for small tensors whose values GGUF has otherwise. ValueError means a wrong shape.
    conversions: Mapping[str, Conversion] = field(default_factory=dict)
    suffixes: Mapping[str, str] = field(default_factory=dict)  # by role, where it is not ".weight"
    mtp_roles: Mapping[str, str] = field(default_factory=dict)  # of the tensors outside its layer
    mtp_needs: Collection[str] = ()  # the roles of a whole MTP layer, less the feed-forward block's
    pre_tokenizer: str | None = None  # where the tokenizer's files do not tell
