"""`pintpot doctor`: what this machine has, what is in the way, and whether the GPU is right."""

import argparse
import json
import math
import platform
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pintpot.backends import cpu
from pintpot.cli.bug_report import BugReport
from pintpot.cli.streams import notice, output
from pintpot.core.ops import Model
from pintpot.core.placement import Gpu
from pintpot.core.step import Capacity
from pintpot.core.units import amount, counted
from pintpot.errors import PintpotError
from pintpot.loader import load_model, open_headers, resolve_model, with_mtp
from pintpot.options import Options
from pintpot.plan.hardware import rates, vulkan, wsl
from pintpot.plan.hardware.host import probe
from pintpot.plan.hardware.machine import detect_gpus, is_too_old, too_old
from pintpot.plan.planner import plan_to_run, this_machine

REPORT_FILE = "pintpot-report.json"


@dataclass
class GpuReport:
    gpu: Gpu
    checks: list[dict[str, object]] = field(default_factory=list)  # name, error, passed
    failure: str | None = None  # why the checks could not finish


@dataclass
class DoctorReport:
    system: str
    cores: int
    instruction_set: str
    available_ram: int
    ram_bandwidth: float | None  # bytes/s
    gpus: list[GpuReport] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    plan: str | None = None
    failure: str | None = None  # why the model could not be planned

    @property
    def passed(self) -> bool:
        if self.failure:
            return False
        checks = (check for gpu in self.gpus for check in gpu.checks)
        return all(check["passed"] for check in checks) and not any(g.failure for g in self.gpus)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--report",
        nargs="?",
        const=Path(REPORT_FILE),
        type=Path,
        metavar="FILE",
        help=f"also write a file for a bug report, with no prompts or keys (default {REPORT_FILE})",
    )


def run(options: Options, args: argparse.Namespace) -> int:
    options.validate()
    report, checkable = _inspect(options)
    if not args.report:
        _examine(options, report, checkable)
    else:
        file = BugReport(args.report, options)
        file.write(_as_json(report), finished=False)  # a driver may take the process down
        try:
            with file.listening():
                _examine(options, report, checkable)
        except PintpotError as error:
            report.failure = str(error)
        file.write(_as_json(report), finished=True)
        notice(f"Wrote {file.path}. It holds no prompts or keys: attach it to your bug report.")
    if args.json:
        output(json.dumps(_as_json(report), indent=2) + "\n")
    else:
        output("".join(f"{line}\n" for line in _describe(report)))
    return 0 if report.passed else 1


def _examine(options: Options, report: DoctorReport, checkable: list[GpuReport]) -> None:
    model = capacity = None
    if options.model:  # its own layers are then checked
        headers = open_headers(resolve_model(options.model))
        checkpoint = with_mtp(options.model, options.speculation, headers, download=True)
        plan = plan_to_run(options, checkpoint, load_model(checkpoint), this_machine(options))
        model = load_model(checkpoint, plan.weights.mtp)
        report.plan, capacity = plan.fit.brief(), plan.backend.capacity
        report.advice += [w for w in plan.warnings if not any(a in w for a in report.advice)]
    for entry in checkable:
        notice(f"Checking GPU {entry.gpu.index}. The first run compiles its kernels.")
        _check(entry, options.fit.device, model, capacity)
    if not report.passed:
        report.advice.append(
            "Do not trust this GPU's answers. Update its driver, and install pintpot again. If it "
            "still fails, report it with the file from `pintpot doctor --report`. Until then, use "
            "--device cpu."
        )


def _as_json(report: DoctorReport) -> dict[str, object]:
    fields = asdict(report)
    gpus = [{"card": entry.pop("gpu"), **entry} for entry in fields.pop("gpus")]
    return fields | {"cards": gpus, "passed": report.passed}


def _inspect(options: Options) -> tuple[DoctorReport, list[GpuReport]]:
    """The hardware, and which of its GPUs can be checked."""
    from pintpot.backends import gpu

    hardware = probe()
    rates.forget()
    report = DoctorReport(
        system=f"{platform.platform(terse=True)} {platform.machine()}, "
        f"Python {platform.python_version()}",
        cores=hardware.cores,
        instruction_set=cpu.instruction_sets()[0],
        available_ram=hardware.available_ram,
        ram_bandwidth=rates.measured(hardware.cores).bandwidth,
    )
    if options.fit.device == "interpret":
        gpus, obstacle = this_machine(options.with_values(n_gpu_layers=None)).gpus, gpu.missing()
    else:
        found = detect_gpus(options.fit.device)
        gpus = tuple(map(wsl.limited, found.gpus)) if hardware.wsl else found.gpus
        obstacle = found.obstacle
        limits = (vulkan.memory_advice(each, hardware.available_ram) for each in gpus)
        report.advice += filter(None, (found.note, *limits))
    report.gpus = [GpuReport(gpu) for gpu in gpus]
    if obstacle:
        report.advice.append(obstacle)
    if hardware.wsl:
        report.advice += [wsl.MEMORY_ADVICE, wsl.DRIVES_ADVICE]
    report.advice += [too_old(gpu) for gpu in gpus if is_too_old(gpu)]
    usable = [entry for entry in report.gpus if not is_too_old(entry.gpu)]
    skipped = obstacle or options.fit.device in ("cpu", "reference")
    return report, [] if skipped else usable


def _check(entry: GpuReport, device: str, model: Model | None, capacity: Capacity | None) -> None:
    from pintpot.backends import gpu

    try:
        checks = gpu.check_gpu(entry.gpu, gpu.platform_for(device, entry.gpu), model, capacity)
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


def _describe(report: DoctorReport) -> Iterator[str]:
    speed = f", reads at {report.ram_bandwidth / 1e9:.0f} GB/s" if report.ram_bandwidth else ""
    yield f"System  {report.system}"
    yield f"CPU     {counted(report.cores, 'physical core')}, {report.instruction_set} kernels"
    yield f"RAM     {amount(report.available_ram)} available{speed}"
    if not report.gpus:
        yield "GPU     none that pintpot can use, so models run on the CPU"
    for entry in report.gpus:
        gpu = entry.gpu
        memory = f"{amount(gpu.free_bytes)} free of {amount(gpu.total_bytes)}"
        kind = "Vulkan" if gpu.api == "vulkan" else f"sm_{gpu.capability}"
        memory += ", shared with the CPU" * gpu.unified
        yield f"GPU {gpu.index:<3} {gpu.name}, {kind}, {memory}"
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
    for paragraph in filter(None, (report.plan, report.failure, *report.advice)):
        yield f"\n{paragraph}"
