"""What the headers of the local models say, for lists of them."""

import functools
import math
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from pintpot.core.tensor import size_of
from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.hub.files import quant_in
from pintpot.hub.local import local_models
from pintpot.hub.stores import LocalModel
from pintpot.loader.local import load_model, open_headers


@dataclass(frozen=True)
class ModelDetails:
    format: Literal["gguf", "safetensors"]
    architecture: str
    parameters: int
    quant: str  # as its name says, or else the type of most of its weights
    context_length: int
    weight_bytes: int
    embeds: bool  # it gives embeddings, and is not for chat


def runnable_models() -> list[tuple[LocalModel, ModelDetails]]:
    """Newest first, without those that are damaged or that we do not run."""
    found = []
    for model in local_models():
        with suppress(ModelError):
            found.append((model, describe(model)))
    return found


def describe(model: LocalModel) -> ModelDetails:
    """Raises ModelError if the model is damaged, or one that we do not run."""
    if isinstance(details := _read(model), str):
        raise ModelError(details)
    return details


@functools.lru_cache(maxsize=1024)  # a file that changes makes another LocalModel
def _read(model: LocalModel) -> ModelDetails | str:
    """The details, or what is wrong."""
    try:
        checkpoint = open_headers(model.path)
        load_model(checkpoint)  # we may run its architecture, and yet not this variant
    except ModelError as error:
        return str(error)
    return details_of(checkpoint, model.name)


def details_of(checkpoint: Checkpoint, name: str) -> ModelDetails:
    weights: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        weights[tensor.type] += math.prod(tensor.shape)
    context = checkpoint.hyperparameters.get("context_length")
    return ModelDetails(
        "safetensors" if checkpoint.path.is_dir() else "gguf",
        checkpoint.architecture,
        weights.total(),
        quant_in(name) or max(weights, key=weights.__getitem__, default=""),
        context if isinstance(context, int) else 0,
        size_of(checkpoint.tensors.values()),
        bool(checkpoint.hyperparameters.get("pooling_type")),
    )
