"""Plans for real files: one that is open, one on disk, or one that is still on the hub."""

import os
from dataclasses import replace

from pintpot import backends
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.locate import read_headers
from pintpot.models import load_model
from pintpot.ops import Model
from pintpot.placement import Placement, Usage
from pintpot.plan.costs import Subject
from pintpot.plan.hardware import probe
from pintpot.plan.inventory import take_inventory
from pintpot.plan.machine import Machine
from pintpot.plan.planner import make_plan, this_machine
from pintpot.plan.result import Plan
from pintpot.plan.units import MIB, amount
from pintpot.settings import Settings
from pintpot.step import Capacity

USUAL_TOWER_BYTES = 902_822_528  # Qwen3.6's mmproj-BF16.gguf
PROBE_BYTES = 256 * MIB


def plan_for(settings: Settings) -> Plan:
    """From headers alone, for the machine that --vram, --ram and --gpu describe, or else this."""
    machine = this_machine(settings, imagined=True)
    checkpoint = read_headers(settings.model)
    return plan_model(settings, checkpoint, load_model(checkpoint), machine)


def plan_model(settings: Settings, checkpoint: Checkpoint, model: Model, machine: Machine) -> Plan:
    threads = settings.threads or machine.cores
    subject = describe(settings, checkpoint, model, threads)
    if settings.mmproj and _file_size(settings.mmproj) is None:
        warning = (
            f"--mmproj: there is no file at {settings.mmproj}. Counting "
            f"{amount(USUAL_TOWER_BYTES)}, the size of Qwen3.6's vision tower."
        )
        machine = replace(machine, warnings=(*machine.warnings, warning))
    # A model that fits in the processor's caches is read at their speed, and so is its probe.
    probed = min(PROBE_BYTES, max(4 * MIB, model.decode_bytes), probe().available_ram // 2)
    bandwidth = backends.ram_bandwidth(min(threads, machine.cores), probed)
    return make_plan(settings, subject, machine, bandwidth)


def describe(settings: Settings, checkpoint: Checkpoint, model: Model, threads: int) -> Subject:
    device = "reference" if settings.device == "reference" else "cpu"

    def measure(capacity: Capacity, placement: Placement | None) -> tuple[Usage, ...]:
        return backends.usage(model, capacity, device, threads, placement)

    tower = (_file_size(settings.mmproj) or USUAL_TOWER_BYTES) if settings.mmproj else 0
    return Subject(take_inventory(checkpoint, model), measure, tower)


def _file_size(name: str) -> int | None:
    path = os.path.expanduser(name)
    return os.path.getsize(path) if os.path.isfile(path) else None
