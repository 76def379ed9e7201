"""From a loaded model to its engine."""

from collections.abc import Iterable
from typing import Any

from pintpot.core.step import Backend
from pintpot.core.units import MIB
from pintpot.engine import Engine, Speculation
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.mapped_file import Watch
from pintpot.plan import Plan
from pintpot.runtime.saved_prompts import cache_folder
from pintpot.settings import Settings


def start_engine(
    settings: Settings,
    checkpoint: Checkpoint,
    plan: Plan,
    backend: Backend,
    banned_tokens: Iterable[int] = (),
    watch: Watch | None = None,
) -> Engine:
    """`settings` are as given. Close the engine before its back end: closing saves the cache."""
    folder = cache_folder(settings, checkpoint, backend)
    settings = plan.settings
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
            watch=watch,
        )
    except BaseException:
        if folder:
            folder.close()
        raise


def _speculation(settings: Settings, plan: Plan) -> Speculation:
    kind: Any = "auto" if settings.spec_type == "mtp" and not plan.has_mtp else settings.spec_type
    return Speculation(kind, settings.spec_draft_n_max, settings.spec_draft_n_min)
