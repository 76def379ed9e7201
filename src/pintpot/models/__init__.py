"""Each architecture's forward pass, written once over `pintpot.ops`."""

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.models.llama import load_llama
from pintpot.models.qwen35 import load_qwen35
from pintpot.models.weights import Weights
from pintpot.ops import Model

_LOADERS = {"qwen35moe": load_qwen35, "qwen35": load_qwen35, "llama": load_llama}


def load_model(checkpoint: Checkpoint) -> Model:
    """Check every size and tensor against the architecture, or raise ModelError."""
    loader = _LOADERS.get(checkpoint.architecture)
    if loader is None:
        raise ModelError(
            f"{checkpoint.path} has the architecture {checkpoint.architecture[:60]!r}, which "
            f"pintpot does not run. Use a model of one of these: {', '.join(_LOADERS)}."
        )
    return loader(Weights(checkpoint))
