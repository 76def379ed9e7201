"""Opening a local GGUF or safetensors folder as a checkpoint, and building its model."""

import os
from dataclasses import replace
from numbers import Integral
from pathlib import Path

from pintpot.core.ops import Model
from pintpot.core.tensor import materialize
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.gguf.reader import open_gguf
from pintpot.formats.hf.reader import open_folder, read_config
from pintpot.loader.attach_mtp import attach_ollama_mtp, has_mtp_tensors
from pintpot.loader.fused_tensors import split_fused
from pintpot.models.families import family_of, family_of_config, find_family
from pintpot.models.weights import Weights


def open_checkpoint(path: Path, mmap: bool = True) -> Checkpoint:
    """Read a GGUF, given any of its shards, or a safetensors folder."""
    checkpoint = open_headers(path, mmap=mmap)
    materialize(checkpoint.tensors.values())
    return checkpoint


def open_headers(path: Path, buffer: memoryview | None = None, mmap: bool = True) -> Checkpoint:
    """Like `open_checkpoint`, but weights that need a copy are left lazy.

    If `buffer` is given, it holds a GGUF, and `path` only names it in messages.
    """
    if buffer is None and os.path.isdir(path):
        family = family_of_config(config := read_config(path))
        checkpoint = open_folder(config, family.architecture, family.hf, mmap)
        return family.standardise(checkpoint) if family.standardise else checkpoint
    return _standardise(open_gguf(path, mmap, buffer))


def has_mtp(checkpoint: Checkpoint) -> bool:
    """Some files announce an MTP layer that they do not hold."""
    announced = checkpoint.hyperparameters.get("nextn_predict_layers")
    held = has_mtp_tensors(checkpoint)
    runs = (family := find_family(checkpoint)) is not None and family.add_mtp is not None
    runs &= not checkpoint.hyperparameters.get("pooling_type")
    return runs and held and isinstance(announced, Integral) and int(announced) > 0


def load_model(checkpoint: Checkpoint, mtp: bool = False) -> Model:
    """Check every size and tensor against the architecture, or raise ModelError.

    With `mtp`, the model gets the file's multi-token prediction layer, if it has one.
    """
    family, weights = family_of(checkpoint), Weights(checkpoint)
    decoder = family.load(weights)
    if mtp and family.add_mtp and has_mtp(checkpoint):
        family.add_mtp(weights, decoder)
    return decoder


def _standardise(checkpoint: Checkpoint) -> Checkpoint:
    if (family := find_family(checkpoint)) is None:
        return checkpoint
    checkpoint, vocabulary = attach_ollama_mtp(split_fused(checkpoint)), checkpoint.vocabulary
    if family.standardise:
        checkpoint = family.standardise(checkpoint)
    if vocabulary and (rule := family.pre_tokenizers.get(vocabulary.pre_tokenizer)):
        return replace(checkpoint, vocabulary=replace(vocabulary, pre_tokenizer=rule))
    return checkpoint
