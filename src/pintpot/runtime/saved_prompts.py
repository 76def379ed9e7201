"""Which folder under --slot-save-path holds a model's prompts."""

import hashlib
import itertools
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pintpot.engine.cache.folder import Folder, holds_cache, open_folder
from pintpot.errors import SettingsError
from pintpot.formats.checkpoint import Checkpoint, Tensor, filled
from pintpot.kv_codecs import CODECS
from pintpot.plan import Plan, kv_pairs
from pintpot.plan.stretching import with_rope
from pintpot.plan.units import MIB
from pintpot.settings import Settings
from pintpot.step import MTP_FORMAT, Backend

log = logging.getLogger(__name__)

DEFAULT_CACHE_DISK = 32768  # MiB: a full context with a snapshot every 1,024 tokens, and to spare
SAMPLE_BYTES = 256

_FORMER_CHOICE = "q8_0", "q8_0"
"""What the first release planned where f16 did not fit."""


def cache_folder(settings: Settings, checkpoint: Checkpoint, backend: Backend) -> Folder | None:
    if not (root := _root(settings)):
        return None
    weights, state_format = fingerprint(checkpoint), backend.state_format.removesuffix(MTP_FORMAT)
    codecs = backend.capacity.key_codec, backend.capacity.value_codec
    pairs = itertools.chain([codecs], itertools.product(CODECS, CODECS))
    saved = next((p for p in pairs if holds_cache(root, _owner(weights, p, state_format))), codecs)
    if saved != codecs:
        log.warning(
            "the prompts in %s were saved with other KV types, so they are not reused, and are "
            "deleted when their room is needed. %s reuses them.",
            root,
            kv_pairs.as_flags(saved),
        )
    limit = settings.cache_disk or DEFAULT_CACHE_DISK
    return open_folder(root, _owner(weights, codecs, state_format), limit * MIB)


def plan_keeping_saved(
    given: Settings, checkpoint: Checkpoint, layers: int, plan_with: Callable[[Settings], Plan]
) -> Plan:
    """Where the plan narrows the cache by itself, prompts saved as q8_0 keep it at that."""
    plan = plan_with(given)
    chosen = given.cache_type_k, given.cache_type_v, given.k_cache_hadamard, given.v_cache_hadamard
    if not (root := _root(given)) or any(chosen) or plan.layout.codecs[0] == "f16":
        return plan
    weights = fingerprint(with_rope(plan.settings, checkpoint))

    def reuses(each: Plan) -> bool:
        return holds_cache(root, _owner(weights, each.layout.codecs, _state_format(each, layers)))

    if reuses(plan):
        return plan
    keys, values = _FORMER_CHOICE
    try:
        former = plan_with(replace(given, cache_type_k=keys, cache_type_v=values))
    except SettingsError:
        return plan
    if not reuses(former):
        return plan
    warning = (
        f"Using a q8_0 cache, because the prompts in {root} were saved with one. "
        f"{kv_pairs.as_flags(plan.layout.codecs)} takes less memory, and reads them again."
    )
    return replace(former, warnings=(*former.warnings, warning))


def _root(settings: Settings) -> Path | None:
    if settings.slot_save_path and settings.cache_disk != 0:
        return Path(settings.slot_save_path).expanduser()
    return None


def _owner(weights: str, codecs: kv_pairs.Pair, state_format: str) -> str:
    return " ".join([weights, *codecs, state_format])


def _state_format(plan: Plan, layers: int) -> str:
    """Of the back end that the plan will start."""
    if not plan.placement:
        return "cpu-1"
    on_cpu = layers - sum(share.layers for share in plan.placement.shares)
    return f"gpu-1+cpu-1x{on_cpu}" if on_cpu else "gpu-1"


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
