"""From a loaded model to its engine."""

from collections.abc import Iterable

from pintpot.engine import Engine
from pintpot.formats.checkpoint import Checkpoint
from pintpot.plan import Plan
from pintpot.settings import Settings
from pintpot.step import Backend


def start_engine(
    settings: Settings,
    checkpoint: Checkpoint,
    plan: Plan,
    backend: Backend,
    banned_tokens: Iterable[int] = (),
) -> Engine:
    """Close the engine before its back end: closing saves the cache."""
    return Engine(backend, plan.ctx_size, settings.parallel, settings.ubatch_size, banned_tokens)
