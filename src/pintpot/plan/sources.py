"""Plans for real files: one that is open, one on disk, or one that is still on the hub."""

from dataclasses import replace

from pintpot import backends
from pintpot.core.ops import Model
from pintpot.core.placement import Placement, Usage
from pintpot.core.step import Capacity
from pintpot.errors import ModelError, SettingsError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.hub import read_headers, with_mtp
from pintpot.hub.locate import hub_name
from pintpot.models import has_mtp, load_model
from pintpot.plan import vision_memory, yarn
from pintpot.plan.hardware import rates
from pintpot.plan.hardware.machine import Machine
from pintpot.plan.inventory import take_inventory
from pintpot.plan.planner import make_plan, this_machine
from pintpot.plan.result import Plan
from pintpot.plan.search.costs import ModelProfile
from pintpot.settings import Settings
from pintpot.vision import FoundEncoder


def plan_for(settings: Settings) -> Plan:
    """From headers alone, for the machine that --vram, --ram and --gpu describe, or else this."""
    machine = this_machine(settings, imagined=True)
    checkpoint = with_mtp(settings, read_headers(settings.model), download=False)
    return plan_to_run(settings, checkpoint, load_model(checkpoint), machine)


def plan_to_run(
    given: Settings,
    checkpoint: Checkpoint,
    model: Model,
    machine: Machine,
    outputs: int = 0,
    found: FoundEncoder | None = None,
) -> Plan:
    """As `plan_model`, but a -c past the model's own length yields to that if it does not fit.

    Such a -c is often llama-server's total for all requests. RoPE flags show that it is meant.
    """
    try:
        return plan_model(given, checkpoint, model, machine, outputs, found)
    except SettingsError as refusal:
        own = model.context_length
        if (given.ctx_size or 0) <= own or given.rope_scaling or given.rope_scale:
            raise
        try:
            shorter = replace(given, ctx_size=own)
            plan = plan_model(shorter, checkpoint, model, machine, outputs, found)
        except SettingsError:
            raise refusal from None
        warning = f"Using the model's own length, -c {own}, and no YaRN. {refusal}"
        return replace(plan, warnings=(warning, *plan.warnings))


def plan_model(
    given: Settings,
    checkpoint: Checkpoint,
    model: Model,
    machine: Machine,
    outputs: int = 0,
    found: FoundEncoder | None = None,
) -> Plan:
    """`outputs` is the rows of logits that a step needs, if more than decoding does. Unless the
    vision encoder has been `found`, it is looked for with no download."""
    threads = given.threads or machine.cores
    settings, stretched, longer, longest, notices = yarn.stretch(given, checkpoint, model)
    if found is None:
        room = vision_memory.foresee(settings, checkpoint, model.hidden_size, threads)
    else:
        room = vision_memory.reserve(settings, found, model.hidden_size, threads)
    subject = describe(settings, stretched, longer, threads, longest)
    subject = subject._replace(encoder=room.peak, outputs=outputs)
    measured = rates.measured(min(threads, machine.cores), model.decode_bytes)
    machine = replace(machine, warnings=(*machine.warnings, *room.warnings))
    plan = make_plan(settings, subject, machine, *measured)
    if plan.has_vision and not settings.mmproj:
        plan = replace(plan, settings=replace(plan.settings, mmproj=room.file))
    if plan.has_mtp and (file := checkpoint.mtp_file) and not hub_name(given.model):
        plan = replace(plan, settings=replace(plan.settings, spec_draft_model=str(file)))
    return replace(plan, warnings=(*notices, *plan.warnings))


def describe(
    settings: Settings, checkpoint: Checkpoint, model: Model, threads: int, longest: int = 0
) -> ModelProfile:
    """`model` has no MTP layer. `longest` limits its context."""
    device = "reference" if settings.device == "reference" else "cpu"

    def subject_of(model: Model) -> ModelProfile:
        def measure(capacity: Capacity, placement: Placement | None) -> tuple[Usage, ...]:
            return backends.usage(model, capacity, device, threads, placement)

        inventory = take_inventory(checkpoint, model)
        return ModelProfile(
            replace(inventory, context_length=longest or model.context_length), measure
        )

    plain = subject_of(model)
    problem = checkpoint.mtp_problem
    if not settings.may_use_mtp:
        return plain
    if has_mtp(checkpoint):
        try:
            drafting = subject_of(load_model(checkpoint, mtp=True))
            own = (f"The model's own MTP layer is used. {problem}",) if problem else ()
            return plain._replace(with_mtp=drafting._replace(warnings=own), warnings=own)
        except ModelError as error:
            problem = str(error)
    if problem and settings.spec_type == "mtp":
        raise ModelError(problem)
    return plain._replace(warnings=(f"The MTP layer is not used. {problem}",) if problem else ())
