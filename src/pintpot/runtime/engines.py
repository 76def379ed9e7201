"""From a loaded model to its engine."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from pintpot.engine import Engine
from pintpot.engine.cache.folder import Folder, open_folder
from pintpot.formats.checkpoint import Checkpoint
from pintpot.plan import Plan
from pintpot.settings import Settings
from pintpot.step import Backend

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
        )
    except BaseException:
        if folder:
            folder.close()
        raise


def fingerprint(checkpoint: Checkpoint) -> str:
    """Changes with the weights, without reading them all.

    Samples of each tensor tell models apart. The files' sizes and times catch an edit in between.
    """
    path = checkpoint.path
    siblings = path.glob("*.safetensors") if path.is_dir() else _shards(path)
    stamps = [(each.stat().st_size, each.stat().st_mtime_ns) for each in sorted(siblings)]
    described = stamps, checkpoint.architecture, sorted(checkpoint.hyperparameters.items())
    digest = hashlib.sha256(repr(described).encode())
    for name, tensor in sorted(checkpoint.tensors.items()):
        digest.update(repr((name, tensor.type, tensor.shape)).encode())
        middle_row = tensor.data[tuple(size // 2 for size in tensor.data.shape[:-1])]
        digest.update(middle_row[:SAMPLE_BYTES].tobytes())
    return digest.hexdigest()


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
    codecs = backend.capacity.key_codec, backend.capacity.value_codec
    owner = " ".join([fingerprint(checkpoint), *codecs, backend.state_format])
    return open_folder(Path(settings.slot_save_path).expanduser(), owner, limit * MIB)
