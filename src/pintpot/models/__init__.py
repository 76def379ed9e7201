"""Each architecture's forward pass, written once over `pintpot.ops`."""

from collections.abc import Callable
from numbers import Integral

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.models.llama import load_llama
from pintpot.models.qwen35 import load_qwen35
from pintpot.models.weights import Weights
from pintpot.ops import Model

_LOADERS: dict[str, Callable[[Weights], Model]] = {
    "qwen35moe": load_qwen35,
    "qwen35": load_qwen35,
    "llama": load_llama,
}


def has_mtp(checkpoint: Checkpoint) -> bool:
    """Some files announce an MTP layer that they do not hold."""
    announced = checkpoint.hyperparameters.get("nextn_predict_layers")
    held = any(name.endswith(".nextn.eh_proj.weight") for name in checkpoint.tensors)
    runs = _LOADERS.get(checkpoint.architecture) is load_qwen35
    return runs and held and isinstance(announced, Integral) and int(announced) > 0


def load_model(checkpoint: Checkpoint, mtp: bool = False) -> Model:
    """Check every size and tensor against the architecture, or raise ModelError.

    With `mtp`, the model gets the file's multi-token prediction layer, if it has one.
    """
    if mtp and has_mtp(checkpoint):
        return load_qwen35(Weights(checkpoint), mtp=True)
    loader = _LOADERS.get(checkpoint.architecture)
    if loader is None:
        raise ModelError(
            f"{checkpoint.path} has the architecture {checkpoint.architecture[:60]!r}, which "
            f"pintpot does not run. Use a model of one of these: {', '.join(_LOADERS)}."
        )
    return loader(Weights(checkpoint))
