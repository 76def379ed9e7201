"""Attaching a separately stored MTP layer, so that the checkpoint loads like any other."""

from collections.abc import Mapping
from dataclasses import replace

from pintpot.core.tensor import Tensor
from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.gguf import ollama_mtp
from pintpot.models.families import family_of
from pintpot.models.weights import Weights, trunk_depth

# The shapes of the layer's tensors check the rest.
_MUST_AGREE = ("embedding_length", "expert_count", "attention.head_count")


def has_mtp_tensors(checkpoint: Checkpoint) -> bool:
    return any(name.endswith(".nextn.eh_proj.weight") for name in checkpoint.tensors)


def is_mtp_only(checkpoint: Checkpoint) -> bool:
    return has_mtp_tensors(checkpoint) and "blk.0.attn_norm.weight" not in checkpoint.tensors


def attach_mtp_file(checkpoint: Checkpoint, draft: Checkpoint) -> Checkpoint:
    """The layer in `draft` replaces the model's own. Raises ModelError if it does not match.

    Such a file usually repeats the embedding and the head. We use the model's, to save memory.
    """
    family, depth = family_of(checkpoint), trunk_depth(checkpoint)
    if not has_mtp_tensors(draft):
        raise ModelError(f"{draft.path} holds no MTP layer. Use an mtp-*.gguf file.")
    if draft.path == checkpoint.path:  # or its whole file would be taken for the layer's
        return checkpoint
    if family.add_mtp is None or _sizes(draft) != _sizes(checkpoint):
        raise ModelError(
            f"{draft.path} is the MTP layer of a model of other sizes than {checkpoint.name}. "
            "Use the one that was published with this model."
        )
    layer = {name: each for name, each in draft.tensors.items() if name.startswith(f"blk.{depth}.")}
    files = (*checkpoint.files, *draft.files)
    joined = replace(_with_layer(checkpoint, layer), files=files, mtp_file=draft.path)
    family.add_mtp(Weights(replace(joined, path=draft.path)), family.load(Weights(checkpoint)))
    return joined


def attach_ollama_mtp(checkpoint: Checkpoint) -> Checkpoint:
    """The model runs without the layer, so one that cannot be read is only a `mtp_problem`."""
    stored = [t for name, t in checkpoint.tensors.items() if name.startswith(ollama_mtp.PREFIX)]
    family = family_of(checkpoint)
    if not stored or family.add_mtp is None or has_mtp_tensors(checkpoint):
        return checkpoint
    try:
        layer = ollama_mtp.convert_mtp(checkpoint.path, stored, family.hf, trunk_depth(checkpoint))
    except ModelError as error:
        return replace(checkpoint, mtp_problem=str(error))
    return _with_layer(checkpoint, layer)


def _with_layer(checkpoint: Checkpoint, layer: Mapping[str, Tensor]) -> Checkpoint:
    depth, sizes = trunk_depth(checkpoint), dict(checkpoint.hyperparameters)
    sizes |= {"block_count": depth + 1, "nextn_predict_layers": 1}
    if recurrent := Weights(checkpoint).sizes("attention.recurrent_layers"):
        sizes["attention.recurrent_layers"] = [*map(bool, recurrent[:depth]), False]
    replaced = (f"blk.{depth}.", ollama_mtp.PREFIX)
    kept = {name: t for name, t in checkpoint.tensors.items() if not name.startswith(replaced)}
    return replace(checkpoint, hyperparameters=sizes, tensors={**kept, **layer}, mtp_problem=None)


def _sizes(checkpoint: Checkpoint) -> list[object]:
    stated = map(checkpoint.hyperparameters.get, _MUST_AGREE)
    return [checkpoint.architecture, trunk_depth(checkpoint), *stated]
