"""`pintpot doctor`: what this machine has, what is in the way, and whether the GPU is right."""

import argparse
import json
import math
import platform
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace

from pintpot.backends import cpu
from pintpot.cli.streams import notice, output
from pintpot.errors import PintpotError
from pintpot.hub import resolve_model, with_mtp
from pintpot.models import load_model, open_headers
from pintpot.ops import Model
from pintpot.placement import Card
from pintpot.plan import gpus, probe, rates, wsl
from pintpot.plan.machine import LEAST_CAPABILITY, too_old
from pintpot.plan.planner import this_machine
from pintpot.plan.sources import plan_to_run
from pintpot.plan.units import amount, counted
from pintpot.plan.validation import validate
from pintpot.settings import Settings
from pintpot.step import Capacity


@dataclass
class CardReport:
    card: Card
    checks: list[dict[str, object]] = field(default_factory=list)  # name, error, passed
    failure: str | None = None  # why the checks could not finish


@dataclass
class Report:
    system: str
    cores: int
    instruction_set: str
    available_ram: int
    ram_bandwidth: float | None  # bytes/s
    cards: list[CardReport] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    plan: str | None = None

    @property
    def passed(self) -> bool:
        checks = (check for card in self.cards for check in card.checks)
        return all(check["passed"] for check in checks) and not any(c.failure for c in self.cards)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def run(settings: Settings, args: argparse.Namespace) -> int:
    validate(settings)
    report, checkable = _look(settings)
    model = capacity = None
    if settings.model:  # its own layers are then checked
        checkpoint = with_mtp(settings, open_headers(resolve_model(settings.model)), download=True)
        plan = plan_to_run(settings, checkpoint, load_model(checkpoint), this_machine(settings))
        model = load_model(checkpoint, plan.has_mtp)
        report.plan, capacity = plan.brief(), plan.capacity
        report.advice += [w for w in plan.warnings if not any(a in w for a in report.advice)]
    device = "interpret" if settings.device == "interpret" else "cuda"
    for entry in checkable:
        notice(f"Checking GPU {entry.card.index}. The first run compiles its kernels.")
        _check(entry, device, model, capacity)
    if not report.passed:
        report.advice.append(
            "Do not trust this GPU's answers. Update the NVIDIA driver, reinstall pintpot[gpu], "
            "and report this output if it still fails. Until then, use --device cpu."
        )
    if args.json:
        output(json.dumps(asdict(report) | {"passed": report.passed}, indent=2) + "\n")
    else:
        output("".join(f"{line}\n" for line in _describe(report)))
    return 0 if report.passed else 1


def _look(settings: Settings) -> tuple[Report, list[CardReport]]:
    """The hardware, and which of its cards can be checked."""
    from pintpot.backends import gpu

    hardware = probe()
    rates.forget()
    report = Report(
        system=f"{platform.platform(terse=True)} {platform.machine()}, "
        f"Python {platform.python_version()}",
        cores=hardware.cores,
        instruction_set=cpu.instruction_sets()[0],
        available_ram=hardware.available_ram,
        ram_bandwidth=rates.measured(hardware.cores).bandwidth,
    )
    if settings.device == "interpret":
        cards, obstacle = this_machine(replace(settings, n_gpu_layers=None)).cards, gpu.missing()
    else:
        found = gpus.survey()
        cards, obstacle = found.cards, found.obstacle
    report.cards = [CardReport(card) for card in cards]
    if obstacle:
        report.advice.append(obstacle)
    if hardware.wsl:
        report.advice += [wsl.MEMORY_ADVICE, wsl.DRIVES_ADVICE]
    report.advice += [too_old(card) for card in cards if card.capability < LEAST_CAPABILITY]
    usable = [entry for entry in report.cards if entry.card.capability >= LEAST_CAPABILITY]
    skipped = obstacle or settings.device in ("cpu", "reference")
    return report, [] if skipped else usable


def _check(entry: CardReport, device: str, model: Model | None, capacity: Capacity | None) -> None:
    from pintpot.backends import gpu

    try:
        checks = gpu.check_card(entry.card, device, model, capacity)
    except PintpotError as error:
        entry.failure = str(error)
        return
    entry.checks = [
        {"name": check.name, "error": _finite(check.error), "passed": bool(check.passed)}
        for check in checks
    ]


def _finite(error: float) -> float | None:
    """A broken kernel may give NaN, which JSON cannot hold."""
    return float(error) if math.isfinite(error) else None


def _describe(report: Report) -> Iterator[str]:
    speed = f", reads at {report.ram_bandwidth / 1e9:.0f} GB/s" if report.ram_bandwidth else ""
    yield f"System  {report.system}"
    yield f"CPU     {counted(report.cores, 'physical core')}, {report.instruction_set} kernels"
    yield f"RAM     {amount(report.available_ram)} available{speed}"
    if not report.cards:
        yield "GPU     none that pintpot can use, so models run on the CPU"
    for entry in report.cards:
        card = entry.card
        memory = f"{amount(card.free_bytes)} free of {amount(card.total_bytes)}"
        memory = "memory shared with the CPU" if card.unified else memory
        yield f"GPU {card.index:<3} {card.name}, sm_{card.capability}, {memory}"
        for check in entry.checks:
            error = "not a number" if check["error"] is None else f"{check['error']:.1e}"
            yield f"  {'ok    ' if check['passed'] else 'FAILED'}  {check['name']} (error {error})"
        if entry.failure:
            yield f"  FAILED  {entry.failure}"
        elif entry.checks:
            passed = sum(bool(check["passed"]) for check in entry.checks)
            yield f"  {passed} of {counted(len(entry.checks), 'check')} against the CPU passed."
        else:
            yield "  Its kernels were not checked."
    for paragraph in filter(None, (report.plan, *report.advice)):
        yield f"\n{paragraph}"
