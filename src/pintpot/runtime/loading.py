"""From settings to a model on a running back end."""

from dataclasses import dataclass

from pintpot import backends
from pintpot.formats import open_checkpoint, resolve_model
from pintpot.formats.checkpoint import Checkpoint
from pintpot.models import load_model
from pintpot.ops import Model
from pintpot.plan import Plan, make_plan, validate
from pintpot.settings import Settings
from pintpot.step import Backend


@dataclass(frozen=True)
class Loaded:
    checkpoint: Checkpoint
    model: Model
    plan: Plan
    backend: Backend

    @property
    def settings(self) -> Settings:
        """With every choice filled in."""
        return self.plan.settings


def load_backend(settings: Settings) -> Loaded:
    """Find, read and plan the model, and start its back end, which the caller must close."""
    validate(settings)  # before a download that may take an hour
    path = resolve_model(settings.model)
    checkpoint = open_checkpoint(path)  # mapped even with --no-mmap, until it is known to fit
    model = load_model(checkpoint)
    plan = make_plan(
        settings,
        model.context_length,
        model.weight_bytes,
        lambda capacity, threads: backends.measure(model, capacity, settings.device, threads),
    )
    if not settings.mmap:
        checkpoint = open_checkpoint(path, mmap=False)
        model = load_model(checkpoint)
    backend = backends.create_backend(model, plan.capacity, settings.device, plan.threads)
    if plan.weights_fit:
        backend.preload()
    return Loaded(checkpoint, model, plan, backend)
