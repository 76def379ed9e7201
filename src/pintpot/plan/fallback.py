"""What --device auto does when a GPU fails to start: plan anew with less, and say what was lost."""

import gc
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple, TypeVar

from pintpot.errors import GpuFullError, GpuStartError, GpuVisionError, PintpotError, SettingsError
from pintpot.options import Options
from pintpot.plan.hardware import vulkan
from pintpot.plan.hardware.machine import Machine
from pintpot.plan.planner import this_machine
from pintpot.plan.resolve import Plan

log = logging.getLogger(__name__)

T = TypeVar("T")

VRAM_KEPT, VRAM_RETRIES = 0.85, 2


class _Attempt(NamedTuple):
    options: Options
    machine: Machine
    shrunk: int = 0  # how often VRAM has been given up


def start_or_fall_back(
    options: Options,
    machine: Machine,
    plan_on: Callable[[Options, Machine], Plan],
    start: Callable[[Plan], T],
) -> T:
    """`start` must leave nothing behind if it fails. Its plan warns of each earlier failure."""
    attempt, plan = _Attempt(options, machine), plan_on(options, machine)
    losses: list[str] = []
    while True:
        try:
            return start(plan.with_warnings(*losses, *plan.warnings))
        except GpuStartError as error:
            if options.fit.device != "auto":
                raise
            failure = type(error)(error.cause, error.remedy)  # its traceback holds the weights
        gc.collect()
        refusal = ""
        for attempt, loss in _alternatives(attempt, plan, failure):  # noqa: B020
            try:
                plan = plan_on(attempt.options, attempt.machine)
            except PintpotError as error:
                refusal = str(error)
                continue
            if plan.backend.placement or not attempt.machine.gpus:
                losses.append(f"{failure.cause}. {loss}")
                log.info("%s. Planning again.", failure.cause)
                break
        else:
            raise SettingsError(f"{failure} The CPU cannot take over. {refusal}")


def _alternatives(
    failed: _Attempt, plan: Plan, failure: GpuStartError
) -> Iterator[tuple[_Attempt, str]]:
    """Best first, each with what it loses."""
    options, machine, shrunk = failed
    report = "Please report this, with the file from `pintpot doctor --report`."
    if isinstance(failure, GpuVisionError):
        on_cpu = failed._replace(options=options.with_values(no_mmproj_offload=True))
        yield on_cpu, f"Images are encoded on the CPU instead, which is SLOWER. {report}"
    if isinstance(failure, GpuFullError) and shrunk < VRAM_RETRIES:
        gpus = tuple(
            replace(gpu, free_bytes=int(used.peak * VRAM_KEPT)) if used.peak else gpu
            for gpu, used in zip(machine.gpus, plan.fit.memories[1:], strict=True)
        )
        smaller = _Attempt(options, replace(machine, gpus=gpus), shrunk + 1)
        yield smaller, "This plan takes LESS VRAM instead. --vram sets that from the start."
    advice = failure.remedy if isinstance(failure, GpuFullError) else report
    if plan.backend.device == "cuda" and (other := _through_vulkan(options)):
        yield other, f"Running through VULKAN instead of CUDA, which is slower. {advice}"
    on_cpu = _Attempt(options, machine.without_gpus("the GPU failed to start", warn=False))
    yield on_cpu, f"Running on the CPU, WITHOUT THE GPU, which is many times slower. {advice}"


def _through_vulkan(options: Options) -> _Attempt | None:
    if vulkan.detect().obstacle:  # --device vulkan alone would settle for a software device
        return None
    try:
        options = options.with_values(device="vulkan")
        machine = this_machine(options)
    except SettingsError:
        return None
    return _Attempt(options, machine) if machine.gpus else None
