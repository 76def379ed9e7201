"""From a loaded model to its engine."""

import hashlib
import itertools
import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pintpot.engine import Engine, Speculation
from pintpot.engine.cache.folder import Folder, holds_cache, open_folder
from pintpot.formats.checkpoint import Checkpoint, Tensor, filled
from pintpot.kv_codecs import CODECS
from pintpot.plan import Plan, kv_pairs
from pintpot.settings import Settings
from pintpot.step import MTP_FORMAT, Backend

log = logging.getLogger(__name__)

MIB = 2**20
DEFAULT_CACHE_DISK = 32768  # MiB: a full context with a snapshot every 1,024 tokens, and to spare
SAMPLE_BYTES = 256


def start_engine(
    settings: Settings,
    checkpoint: Checkpoint,
    plan: Plan,
    backend: Backend,
    banned_tokens: Iterable[int] = (),
) -> Engine:
    """Close the engine before its back end: closing saves the cache."""
    folder = _cache_folder(settings, checkpoint, backend)
    try:
        return Engine(
            backend,
            plan.ctx_size,
            plan.parallel,
            plan.ubatch_size,
            banned_tokens,
            max_queue=settings.max_queue,
            keep=settings.keep if settings.context_shift else None,
            cache_ram_bytes=plan.cache_ram * MIB,
            cache_folder=folder,
            speculation=_speculation(settings, plan),
        )
    except BaseException:
        if folder:
            folder.close()
        raise


def _speculation(settings: Settings, plan: Plan) -> Speculation:
    kind: Any = "auto" if settings.spec_type == "mtp" and not plan.has_mtp else settings.spec_type
    return Speculation(kind, settings.spec_draft_n_max, settings.spec_draft_n_min)


def fingerprint(checkpoint: Checkpoint) -> str:
    """Changes with the weights, without reading them all.

    Samples of each tensor tell models apart. The files' sizes and times catch an edit in between.
    """
    path = checkpoint.path
    siblings = path.glob("*.safetensors") if path.is_dir() else _shards(path)
    stamps = [(each.stat().st_size, each.stat().st_mtime_ns) for each in sorted(siblings)]
    checkpoint = _trunk(checkpoint) if path.is_dir() else checkpoint
    described = stamps, checkpoint.architecture, sorted(checkpoint.hyperparameters.items())
    digest = hashlib.sha256(repr(described).encode())
    for name, tensor in sorted(checkpoint.tensors.items()):
        digest.update(repr((name, tensor.type, tensor.shape)).encode())
        digest.update(_sample(tensor))
    return digest.hexdigest()


def _sample(tensor: Tensor) -> bytes:
    """The same wherever the tensor went: one that was copied to a card is no longer here."""
    if tensor.deferred and tensor.scales:
        return tensor.scales.values.ravel()[:SAMPLE_BYTES].tobytes()
    with filled([tensor]):
        middle_row = tensor.data[tuple(size // 2 for size in tensor.data.shape[:-1])]
        return bytes(middle_row[:SAMPLE_BYTES].tobytes())


def _trunk(checkpoint: Checkpoint) -> Checkpoint:
    """Without the MTP layer, as caches from before safetensors had it were named."""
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


def _cache_folder(settings: Settings, checkpoint: Checkpoint, backend: Backend) -> Folder | None:
    limit = DEFAULT_CACHE_DISK if settings.cache_disk is None else settings.cache_disk
    if not (settings.slot_save_path and limit):
        return None
    root, weights = Path(settings.slot_save_path).expanduser(), fingerprint(checkpoint)
    codecs = backend.capacity.key_codec, backend.capacity.value_codec

    def owner(pair: kv_pairs.Pair) -> str:
        return " ".join([weights, *pair, backend.state_format.removesuffix(MTP_FORMAT)])

    pairs = itertools.chain([codecs], itertools.product(CODECS, CODECS))
    saved = next((pair for pair in pairs if holds_cache(root, owner(pair))), codecs)
    if saved != codecs:
        log.warning(
            "the prompts in %s were saved with other KV types, so they are not reused, and are "
            "deleted when their room is needed. %s reuses them.",
            root,
            kv_pairs.as_flags(saved),
        )
    return open_folder(root, owner(codecs), limit * MIB)
