"""Which folder under --slot-save-path holds a model's prompts, and a plan that can reuse them."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pintpot.core.kv_codecs import CODECS
from pintpot.core.step import MTP_FORMAT, Backend
from pintpot.core.units import GIB, MIB
from pintpot.engine.prefix_cache import folder as folders
from pintpot.engine.prefix_cache.labels import Label
from pintpot.errors import SettingsError
from pintpot.formats.checkpoint import MTP_SIZES, Checkpoint
from pintpot.formats.mapped_file import MappedFile
from pintpot.plan import Plan
from pintpot.plan.search import kv_pairs
from pintpot.plan.search.kv_pairs import Pair
from pintpot.plan.yarn import with_rope
from pintpot.runtime.unlabelled_prompts import recognise
from pintpot.settings import Settings

log = logging.getLogger(__name__)

DEFAULT_CACHE_DISK = 32768  # MiB: a full context with a snapshot every 1,024 tokens, and to spare

_CHOOSING_CODECS = ("ctx_size", "prefer", "cache_type_k", "cache_type_v")
_ROTATING = ("k_cache_hadamard", "v_cache_hadamard")


class _Saved:
    """One model's folders, the latest first."""

    def __init__(self, root: Path, given: Settings, checkpoint: Checkpoint) -> None:
        found = folders.list_folders(root)
        known = {k: v for label in found.values() if label for k, v in label.files.items()}
        self._files = {_stamp(file): _identify(file, known) for file in checkpoint.files}
        # A folder serves with any MTP layer or none, since that can only change drafts.
        own = [file.digest for file in checkpoint.files if file.path != checkpoint.mtp_file]
        assert own, "models of the same sizes would share their prompts"
        sizes = sorted(x for x in checkpoint.hyperparameters.items() if x[0] not in MTP_SIZES)
        self._model = hashlib.sha256(repr((own, sizes)).encode()).hexdigest()
        self.flags = repr([getattr(given, name) for name in (*_CHOOSING_CODECS, *_ROTATING)])
        if unlabelled := [folder for folder, label in found.items() if not label]:
            for folder, codecs, state_format in recognise(unlabelled, checkpoint):
                found[folder] = label = self.label(codecs, state_format)
                folders.label_idle(folder, label)
        self.labels = {
            folder: label
            for folder, label in found.items()
            if label and label.model == self._model and folders.holds_cache(folder)
        }

    def label(self, codecs: Pair, state_format: str) -> Label:
        return Label(
            model=self._model,
            codecs=codecs,
            state_format=state_format,
            flags=self.flags,
            files=self._files,
        )


def cache_folder(
    given: Settings, checkpoint: Checkpoint, backend: Backend
) -> folders.Folder | None:
    if not (root := _root(given)):
        return None
    saved = _Saved(root, given, checkpoint)
    codecs = backend.capacity.key_codec, backend.capacity.value_codec
    label = saved.label(codecs, backend.state_format.removesuffix(MTP_FORMAT))
    path = next((path for path, each in saved.labels.items() if each.owner == label.owner), None)
    others = [each for each in saved.labels.values() if each.state_format == label.state_format]
    if others and not path:
        log.warning(
            "the prompts in %s were saved with other KV types, so they are not reused, and are "
            "deleted when their room is needed. %s reuses them.",
            root,
            kv_pairs.as_flags(others[0].codecs),
        )
    limit = (given.cache_disk or DEFAULT_CACHE_DISK) * MIB
    if folder := folders.open_folder(path or root / folders.folder_name(label.owner), limit):
        folder.label(label)
    return folder


def plan_keeping_saved(
    given: Settings, checkpoint: Checkpoint, layers: int, plan_with: Callable[[Settings], Plan]
) -> Plan:
    """With the same flags as before, what happens to be free does not change the KV types."""
    plan = plan_with(given)
    if not (root := _root(given)):
        return plan
    saved = _Saved(root, given, with_rope(plan.settings, checkpoint))
    label = next((each for each in saved.labels.values() if each.flags == saved.flags), None)
    chosen = plan.layout.codecs
    if not label or label.codecs == chosen or not _may_keep(given, label.codecs, chosen):
        return plan
    try:
        kept = plan_with(replace(given, **kv_pairs.as_settings(label.codecs)))
    except SettingsError:
        return plan
    if kept.ctx_size < plan.ctx_size or _state_format(kept, layers) != label.state_format:
        return plan
    is_rotation = all(
        new in (old, f"had_{old}") for old, new in zip(label.codecs, chosen, strict=True)
    )
    better = "-khad -vhad" if is_rotation else kv_pairs.as_flags(chosen)
    warning = (
        f"Keeping the {'/'.join(label.codecs)} KV cache, because the prompts in {root} were saved "
        f"with it. {better} suits this machine better now, but reads them again."
    )
    return replace(kept, warnings=(*kept.warnings, warning))


def _may_keep(given: Settings, saved: Pair, chosen: Pair) -> bool:
    """Not against a flag, nor at a cost in quality that was only ever paid for want of memory."""
    for side, old, new in zip("kv", saved, chosen, strict=True):
        rotate = getattr(given, f"{side}_cache_hadamard")
        if getattr(given, f"cache_type_{side}") not in (None, old, old.removeprefix("had_")):
            return False
        if CODECS[old].family == "q" and rotate not in (None, CODECS[old].rotated):
            return False
        if CODECS[old].bits < min(8, CODECS[new].bits):
            return False
    return True


def _root(settings: Settings) -> Path | None:
    if settings.slot_save_path and settings.cache_disk != 0:
        return Path(settings.slot_save_path).expanduser()
    return None


def _state_format(plan: Plan, layers: int) -> str:
    """Of the back end that the plan will start."""
    if not plan.placement:
        return "reference-1" if plan.settings.device == "reference" else "cpu-1"
    on_cpu = layers - sum(share.layers for share in plan.placement.shares)
    return f"gpu-1+cpu-1x{on_cpu}" if on_cpu else "gpu-1"


def _stamp(file: MappedFile) -> str:
    return "-".join(map(str, file.stamp))


def _identify(file: MappedFile, known: dict[str, str]) -> str:
    file.digest = file.digest or known.get(_stamp(file))
    if not file.digest and file.stamp.size > GIB:
        log.info("reading %s once, to know which saved prompts are its own", file.path.name)
    return file.identify()
