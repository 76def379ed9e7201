"""Which folder under --slot-save-path holds a model's prompts, and a plan that can reuse them."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from pintpot.core.config import BackendConfig, DiskCacheConfig
from pintpot.core.kv_codecs import CODECS
from pintpot.core.step import MTP_FORMAT, Backend, state_format
from pintpot.core.units import GIB
from pintpot.engine.prefix_cache import folder as folders
from pintpot.engine.prefix_cache.labels import Label
from pintpot.errors import SettingsError
from pintpot.formats.checkpoint import MTP_SIZES, Checkpoint
from pintpot.formats.mapped_file import MappedFile
from pintpot.options import Options
from pintpot.options.declared import FitOptions
from pintpot.plan.resolve import Plan, disk_cache_config
from pintpot.plan.search import kv_pairs
from pintpot.plan.search.kv_pairs import Pair
from pintpot.runtime.cache_migration import recognise

log = logging.getLogger(__name__)


class _Saved:
    """One model's folders, the latest first."""

    def __init__(self, config: DiskCacheConfig, checkpoint: Checkpoint) -> None:
        self.root = Path(config.folder).expanduser()
        found = folders.list_folders(self.root)
        known = {k: v for label in found.values() if label for k, v in label.files.items()}
        self._files = {_stamp(file): _identify(file, known) for file in checkpoint.files}
        # A folder serves with any MTP layer or none, since that can only change drafts.
        own = [file.digest for file in checkpoint.files if file.path != checkpoint.mtp_file]
        assert own, "models of the same sizes would share their prompts"
        sizes = sorted(x for x in checkpoint.hyperparameters.items() if x[0] not in MTP_SIZES)
        self._model = hashlib.sha256(repr((own, sizes)).encode()).hexdigest()
        self.flags = config.kv_flags
        if unlabelled := [folder for folder, label in found.items() if not label]:
            for folder, codecs, layout in recognise(unlabelled, checkpoint):
                found[folder] = label = self.label(codecs, layout)
                folders.label_idle(folder, label)
        self.labels = {
            folder: label
            for folder, label in found.items()
            if label and label.model == self._model and folders.cache_files(folder)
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
    config: DiskCacheConfig, checkpoint: Checkpoint, backend: Backend
) -> folders.Folder | None:
    if not config.folder:
        return None
    saved = _Saved(config, checkpoint)
    codecs = backend.capacity.key_codec, backend.capacity.value_codec
    label = saved.label(codecs, backend.state_format.removesuffix(MTP_FORMAT))
    path = next((path for path, each in saved.labels.items() if each.owner == label.owner), None)
    others = [each for each in saved.labels.values() if each.state_format == label.state_format]
    if others and not path:
        log.warning(
            "the prompts in %s were saved with other KV types, so they are not reused, and are "
            "deleted when their room is needed. %s reuses them.",
            saved.root,
            kv_pairs.as_flags(others[0].codecs),
        )
    path = path or saved.root / folders.folder_name(label.owner)
    if folder := folders.open_folder(path, config.limit_bytes):
        folder.label(label)
    return folder


def keep_saved_kv_types(
    given: Options, checkpoint: Checkpoint, layers: int, plan_with: Callable[[Options], Plan]
) -> Plan:
    """With the same flags as before, what happens to be free does not change the KV types."""
    disk = disk_cache_config(given)  # as asked, whatever a plan makes of the flags
    plan = replace(plan_with(given), disk_cache=disk)
    if not disk.folder:
        return plan
    saved = _Saved(disk, checkpoint.with_hyperparameters(plan.weights.hyperparameters))
    label = next((each for each in saved.labels.values() if each.flags == saved.flags), None)
    chosen = plan.fit.layout.codecs
    if not label or label.codecs == chosen or not _may_keep(given.fit, label.codecs, chosen):
        return plan
    try:
        kept = plan_with(given.with_values(**kv_pairs.as_options(label.codecs)))
    except SettingsError:
        return plan
    if (
        kept.fit.ctx_size < plan.fit.ctx_size
        or _state_format(kept.backend, layers) != label.state_format
    ):
        return plan
    is_rotation = all(
        new in (old, f"had_{old}") for old, new in zip(label.codecs, chosen, strict=True)
    )
    better = "-khad -vhad" if is_rotation else kv_pairs.as_flags(chosen)
    warning = (
        f"Keeping the {'/'.join(label.codecs)} KV cache, because the prompts in {saved.root} were "
        f"saved with it. {better} suits this machine better now, but reads them again."
    )
    return replace(kept, disk_cache=disk).with_warnings(*kept.warnings, warning)


def _may_keep(given: FitOptions, saved: Pair, chosen: Pair) -> bool:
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


def _state_format(on: BackendConfig, layers: int) -> str:
    """Of the back end that will start."""
    if on.placement:
        return state_format(on.placement.shares[0].gpu.api, layers - on.placement.gpu_layers)
    return state_format(on.device)


def _stamp(file: MappedFile) -> str:
    return "-".join(map(str, file.stamp))


def _identify(file: MappedFile, known: dict[str, str]) -> str:
    file.digest = file.digest or known.get(_stamp(file))
    if not file.digest and file.stamp.size > GIB:
        log.info("reading %s once, to know which saved prompts are its own", file.path.name)
    return file.identify()
