"""Plans for real files: one that is open, one on disk, or one that is still on the hub."""

import sys
from dataclasses import replace

from pintpot import backends
from pintpot.core.ops import Model, output_size
from pintpot.core.placement import Placement, Usage
from pintpot.core.step import Capacity
from pintpot.errors import ModelError, SettingsError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.hub.names import parse_hub_name
from pintpot.loader import load_model, with_mtp
from pintpot.loader.local import has_mtp
from pintpot.loader.resolve import read_headers
from pintpot.options import Options
from pintpot.plan import vision_memory
from pintpot.plan.hardware import rates
from pintpot.plan.hardware.host import Hardware, probe
from pintpot.plan.hardware.machine import Machine, find_machine
from pintpot.plan.inventory import take_inventory
from pintpot.plan.resolve import Plan, resolve
from pintpot.plan.search.costs import ModelProfile
from pintpot.plan.solve import find_fit
from pintpot.plan.yarn import scale_rope
from pintpot.vision import FoundEncoder


def this_machine(
    options: Options, imagined: bool = False, hardware: Hardware | None = None
) -> Machine:
    options.validate()
    return find_machine(options.hardware, options.fit, hardware or probe(), imagined)


def plan_for(options: Options) -> Plan:
    """From headers alone, for the machine that --vram, --ram and --gpu describe, or else this."""
    machine, headers = this_machine(options, imagined=True), read_headers(options.model)
    checkpoint = with_mtp(options.model, options.speculation, headers, download=False)
    return plan_to_run(options, checkpoint, load_model(checkpoint), machine)


def plan_to_run(
    options: Options,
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
        return plan_model(options, checkpoint, model, machine, outputs, found)
    except SettingsError as refusal:
        own = model.context_length
        if (
            (options.fit.ctx_size or 0) <= own
            or options.rope.rope_scaling
            or options.rope.rope_scale
        ):
            raise
        try:
            shorter = options.with_values(ctx_size=own)
            plan = plan_model(shorter, checkpoint, model, machine, outputs, found)
        except SettingsError:
            raise refusal from None
        warning = f"Using the model's own length, -c {own}, and no YaRN. {refusal}"
        return plan.with_warnings(warning, *plan.warnings)


def plan_model(
    options: Options,
    checkpoint: Checkpoint,
    model: Model,
    machine: Machine,
    outputs: int = 0,
    found: FoundEncoder | None = None,
) -> Plan:
    """`outputs` is the rows of logits that a step needs, if more than decoding does. Unless the
    vision encoder has been `found`, it is looked for with no download."""
    threads = options.fit.threads or machine.cores
    scaled = scale_rope(options, checkpoint, model)
    options = replace(options, rope=scaled.rope)
    if found is None:
        room = vision_memory.reserve_from_headers(options, checkpoint, model.hidden_size, threads)
    else:
        room = vision_memory.reserve(options, found, model.hidden_size, threads)
    profile = profile_model(options, scaled.checkpoint, scaled.model, threads, scaled.max_context)
    if model.pooling and model.pooling.kind == "mean":
        outputs = sys.maxsize  # one for each token of a step
    for limit in filter(None, (gpu.pinnable_bytes for gpu in machine.gpus)):
        outputs = min(outputs, limit // 2 // (4 * output_size(model)))  # they land in pinned RAM
    profile = profile._replace(encoder=room.peak, outputs=outputs)
    measured = rates.measured(min(threads, machine.cores), model.decode_bytes)
    machine = replace(machine, warnings=(*machine.warnings, *room.warnings))
    fit = find_fit(options, profile, machine, *measured)
    if fit.has_vision and not options.vision.mmproj:
        options = options.with_values(mmproj=room.file)
    if fit.has_mtp and (file := checkpoint.mtp_file) and not parse_hub_name(options.model):
        options = options.with_values(spec_draft_model=str(file))
    plan = resolve(options, fit, scaled.hyperparameters)
    return plan.with_warnings(*scaled.notices, *plan.warnings)


def profile_model(
    options: Options, checkpoint: Checkpoint, model: Model, threads: int, longest: int = 0
) -> ModelProfile:
    """`model` has no MTP layer. `longest` limits its context."""
    device = "reference" if options.fit.device == "reference" else "cpu"

    def profile_of(model: Model) -> ModelProfile:
        def measure(capacity: Capacity, placement: Placement) -> tuple[Usage, ...]:
            return backends.usage(model, capacity, device, threads, placement)

        inventory = take_inventory(checkpoint, model)
        return ModelProfile(
            replace(inventory, context_length=longest or model.context_length), measure
        )

    plain = profile_of(model)
    problem = checkpoint.mtp_problem
    if not options.speculation.may_use_mtp:
        return plain
    if has_mtp(checkpoint):
        try:
            drafting = profile_of(load_model(checkpoint, mtp=True))
            own = (f"The model's own MTP layer is used. {problem}",) if problem else ()
            return plain._replace(with_mtp=drafting._replace(warnings=own), warnings=own)
        except ModelError as error:
            problem = str(error)
    if problem and options.speculation.spec_type == "mtp":
        raise ModelError(problem)
    return plain._replace(warnings=(f"The MTP layer is not used. {problem}",) if problem else ())
