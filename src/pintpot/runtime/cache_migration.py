"""Migration: finds the cache folders of a model that were made before folders had labels.

Their names are digests of the files' sizes and times, so only trying each KV type can tell.
"""

import hashlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path

from pintpot.core.kv_codecs import CODECS
from pintpot.core.tensor import Tensor, materialized
from pintpot.engine.prefix_cache.folder import folder_name
from pintpot.formats.checkpoint import MTP_SIZES, Checkpoint
from pintpot.formats.gguf.reader import open_gguf
from pintpot.plan.search.kv_pairs import Pair

SAMPLE_BYTES = 256


def recognise(
    folders: Collection[Path], checkpoint: Checkpoint
) -> Iterator[tuple[Path, Pair, str]]:
    """Each that is this model's, with its KV codecs and its back end's format."""
    weights, by_name = fingerprint(checkpoint), {folder.name: folder for folder in folders}
    splits = (f"gpu-1+cpu-1x{n + 1}" for n in range(checkpoint.hyperparameters["block_count"]))
    formats = ["cpu-1", "gpu-1", "reference-1", *splits]
    for keys, values, state_format in itertools.product(CODECS, CODECS, formats):
        if folder := by_name.get(folder_name(f"{weights} {keys} {values} {state_format}")):
            yield folder, (keys, values), state_format


def fingerprint(checkpoint: Checkpoint) -> str:
    path = checkpoint.path
    siblings = path.glob("*.safetensors") if path.is_dir() else _shards(path)
    stamps = [(each.stat().st_size, each.stat().st_mtime_ns) for each in sorted(siblings)]
    checkpoint = _without_mtp(checkpoint) if path.is_dir() else _as_stored(checkpoint)
    described = stamps, checkpoint.architecture, sorted(checkpoint.hyperparameters.items())
    digest = hashlib.sha256(repr(described).encode())
    for name, tensor in sorted(checkpoint.tensors.items()):
        digest.update(repr((name, tensor.type, tensor.shape)).encode())
        digest.update(_sample(tensor))
    return digest.hexdigest()


def _sample(tensor: Tensor) -> bytes:
    """The same wherever the tensor went: one that was copied to a GPU is no longer here."""
    if tensor.lazy and tensor.scales:
        return tensor.scales.values.ravel()[:SAMPLE_BYTES].tobytes()
    with materialized([tensor]):
        middle_row = tensor.data[tuple(size // 2 for size in tensor.data.shape[:-1])]
        return bytes(middle_row[:SAMPLE_BYTES].tobytes())


def _as_stored(checkpoint: Checkpoint) -> Checkpoint:
    """A GGUF without any MTP layer that was attached to it. It keeps its RoPE settings."""
    stored = open_gguf(checkpoint.path, mapped=True)
    sizes = {key: x for key, x in checkpoint.hyperparameters.items() if key not in MTP_SIZES}
    sizes |= {key: x for key, x in stored.hyperparameters.items() if key in MTP_SIZES}
    return replace(stored, hyperparameters=sizes)


def _without_mtp(checkpoint: Checkpoint) -> Checkpoint:
    """A safetensors folder's name left that layer out."""
    sizes = dict(checkpoint.hyperparameters)
    if not (extra := sizes.pop("nextn_predict_layers", 0)):
        return checkpoint
    sizes["block_count"] = depth = sizes["block_count"] - extra
    if recurrent := sizes.get("attention.recurrent_layers"):
        sizes["attention.recurrent_layers"] = recurrent[:depth]
    drafts = tuple(f"blk.{layer}." for layer in range(depth, depth + extra))
    tensors = {
        name: each for name, each in checkpoint.tensors.items() if not name.startswith(drafts)
    }
    return replace(checkpoint, hyperparameters=sizes, tensors=tensors)


def _shards(path: Path) -> list[Path]:
    stem, split, rest = path.name.partition("-00001-of-")
    if not split:
        return [path]
    names = path.parent.iterdir()
    return [each for each in names if each.name.startswith(stem) and each.name.endswith(rest)]
