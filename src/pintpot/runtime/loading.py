"""From settings to a model on a running back end."""

from contextlib import ExitStack
from dataclasses import dataclass, replace

from pintpot import backends, vision
from pintpot.core.ops import Model
from pintpot.core.step import Backend
from pintpot.core.tensor import Tensor, fill
from pintpot.core.units import amount
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import files_under, read_in
from pintpot.formats.mapped_file import Watch
from pintpot.hub import resolve_model, with_mtp
from pintpot.models import has_mtp, load_model, open_checkpoint, open_headers
from pintpot.options.validation import validate
from pintpot.plan import Plan, vision_memory
from pintpot.plan.inventory import size_of, take_inventory
from pintpot.plan.planner import this_machine
from pintpot.plan.sources import plan_to_run
from pintpot.plan.yarn import with_rope
from pintpot.runtime.saved_prompts import plan_keeping_saved
from pintpot.settings import Settings


@dataclass(frozen=True)
class Loaded:
    checkpoint: Checkpoint  # as stored
    model: Model
    plan: Plan
    backend: Backend
    watch: Watch  # of the files that the weights are still read from
    encoder: vision.VisionEncoder | None = None

    @property
    def settings(self) -> Settings:
        """With every choice filled in."""
        return self.plan.settings


def load_backend(settings: Settings, outputs: int = 0) -> Loaded:
    """Find, read and plan the model, and start its back end and its vision encoder.

    The caller must close both. `outputs` is the rows of logits that a step needs room for, if more
    than decoding does.
    """
    validate(settings)  # before a download that may take an hour
    path = resolve_model(settings.model)
    machine = this_machine(settings)
    checkpoint = open_headers(path)  # nothing is copied until it is known to fit
    model = load_model(checkpoint)
    checkpoint = with_mtp(settings, checkpoint, download=True)
    found = vision_memory.find(settings, checkpoint, download=True)

    def plan_with(given: Settings) -> Plan:
        return plan_to_run(given, checkpoint, model, machine, outputs, found)

    plan = plan_keeping_saved(settings, checkpoint, len(model.mixers), plan_with)
    encoder_files = files_under(vision.encoder_tensors(found.model) if found.model else ())
    with ExitStack() as undo:
        with Watch([*checkpoint.files, *encoder_files]).checking():
            loaded = _start(with_rope(plan.settings, checkpoint), plan, found, undo)
        undo.pop_all()
    return loaded


def _start(
    checkpoint: Checkpoint, plan: Plan, found: vision.FoundEncoder, undo: ExitStack
) -> Loaded:
    checkpoint, running = _bring_in(checkpoint, plan)
    model = load_model(running, plan.has_mtp)
    if plan.settings.mlock and (warning := _lock(running, model, plan, found)):
        plan = replace(plan, warnings=(*plan.warnings, warning))
    backend = backends.create_backend(
        model, plan.capacity, plan.settings.device, plan.threads, plan.placement, not plan.paged_out
    )
    undo.callback(backend.close)
    if plan.weights_fit:
        backend.preload()
    if plan.placement is None and backend.recurrent and not plan.paged_out:
        for slot in range(1, plan.capacity.slots):  # now, and not in the middle of an answer
            backend.copy_slot(0, slot)
    in_use = [*running.tensors.values()] if plan.settings.mmap else []
    if started := _start_encoder(found, plan):
        assert found.model
        undo.callback(started.close)
        in_use += vision.encoder_tensors(found.model)
    return Loaded(checkpoint, model, plan, backend, Watch(files_under(in_use)), started)


def _start_encoder(found: vision.FoundEncoder, plan: Plan) -> vision.VisionEncoder | None:
    if not (found.model and plan.has_vision):
        return None
    gpu = plan.placement.shares[-1].gpu if plan.placement and plan.layout.encoder_on_gpu else None
    device = plan.settings.device if gpu or not plan.placement else "cpu"
    tokens = vision_memory.token_range(plan.settings, gpu)
    return vision.start_encoder(found.model, tokens, device, plan.threads, gpu)


def _bring_in(checkpoint: Checkpoint, plan: Plan) -> tuple[Checkpoint, Checkpoint]:
    """Make the copies that RAM is to hold. Returns the weights as stored, and as they are run."""
    if not plan.settings.mmap and _runs_as_stored(checkpoint, plan):
        whole = with_rope(plan.settings, open_checkpoint(checkpoint.path, mmap=False))
        return replace(whole, files=checkpoint.files), whole
    tensors = _in_ram(checkpoint, load_model(checkpoint, plan.has_mtp), plan)
    fill(tensors)  # a GPU's share is copied only while it is uploaded
    copies = _repacked(tensors, plan)
    if not plan.settings.mmap:
        mapped = [t for t in tensors if t.name not in copies and not t.data.flags.owndata]
        copies |= {tensor.name: read_in(tensor) for tensor in mapped}
    return checkpoint, replace(checkpoint, tensors={**checkpoint.tensors, **copies})


def _runs_as_stored(checkpoint: Checkpoint, plan: Plan) -> bool:
    """Whether the CPU runs all of the file, unchanged. A folder may hold a vision encoder too."""
    is_all_used = checkpoint.path.is_file() and plan.has_mtp == has_mtp(checkpoint)
    is_joined = checkpoint.mtp_file or any(each.deferred for each in checkpoint.tensors.values())
    return is_all_used and not (is_joined or plan.placement or plan.repacked)


def _repacked(tensors: list[Tensor], plan: Plan) -> dict[str, Tensor]:
    if plan.settings.device != "cpu" or plan.settings.repack is False or plan.paged_out:
        return {}
    from pintpot.backends.cpu.repacking import narrow_routers, widen

    return narrow_routers(tensors) | (widen(tensors, plan.threads) if plan.repacked else {})


def _lock(
    checkpoint: Checkpoint, model: Model, plan: Plan, found: vision.FoundEncoder
) -> str | None:
    """A warning, if the weights could not be locked."""
    from pintpot.backends import cpu

    if plan.paged_out:
        return "--mlock does nothing, because the weights do not all fit in memory."
    tensors = _in_ram(checkpoint, model, plan)
    if found.model and plan.has_vision and not plan.layout.encoder_on_gpu:
        tensors += vision.encoder_tensors(found.model)
    try:
        cpu.lock(tensor.data for tensor in tensors)
    except OSError as error:
        return (
            f"--mlock could not lock {amount(size_of(tensors))} ({error.strerror or error}), so "
            "the weights may be paged out. Raise the limit: `ulimit -l unlimited`, "
            "LimitMEMLOCK=infinity under systemd, or `--ulimit memlock=-1` under Docker."
        )
    return None


def _in_ram(checkpoint: Checkpoint, model: Model, plan: Plan) -> list[Tensor]:
    inventory = take_inventory(checkpoint, model)
    return inventory.in_ram(len(inventory.layers) - sum(plan.layout.runs), plan.layout.cpu_moe)
