"""Checks a GPU's kernels against the CPU, so that a miscompiled one gives a message."""

import logging
from collections.abc import Sequence, Set
from contextlib import closing, suppress
from dataclasses import dataclass

from pintpot.backends.gpu.commands import Kernel
from pintpot.backends.gpu.executor.platform import Platform
from pintpot.backends.gpu.executor.stage_plan import StagePlan, plan_stages
from pintpot.backends.gpu.selfcheck.cases import CheckCase, MtpCheckCase, model_cases, random_cases
from pintpot.core.ops import Model
from pintpot.core.placement import Gpu, Placement, Share
from pintpot.core.step import Capacity
from pintpot.errors import SettingsError

log = logging.getLogger(__name__)

TOLERANCE = 0.06
"""Both sides round activations to eight bits, each in its own way. A wrong kernel errs by 0.5."""


@dataclass(frozen=True)
class Check:
    name: str
    error: float  # of a typical row in the worst size of step, relative to its length

    @property
    def passed(self) -> bool:
        return self.error < TOLERANCE


def check_gpu(
    gpu: Gpu, platform: Platform, model: Model | None = None, capacity: Capacity | None = None
) -> list[Check]:
    """Each mixer, KV codec and quant type on tiny random weights, or else a model's own layers."""
    if model and capacity:
        whole = Placement((Share(gpu, len(model.mixers)),))
        (plan,) = plan_stages(model, capacity, whole, platform)
        return _run(list(model_cases(plan)), gpu, platform, threads=2)
    return _run(list(random_cases(gpu)), gpu, platform, threads=1)


def check_first_start(plan: StagePlan, platform: Platform, threads: int) -> None:
    """Checks the kernels that will serve, on one layer of each kind. Passing is remembered."""
    gpu, kernels = plan.gpu, plan.kernels()
    stamp = platform.check_stamp(gpu, kernels)
    if stamp.exists():
        return
    cases = list(model_cases(plan))
    checks = _run(cases, gpu, platform, threads, kernels)
    for case, check in zip(cases, checks, strict=True):
        log.info("%s on %s is %.1f%% off the CPU's result", check.name, gpu.name, 100 * check.error)
        if check.passed:
            continue
        off = f"it is {check.error:.0%} off the CPU's result"
        fault = f"{gpu.name} computes {check.name} wrongly: {off}."
        if not isinstance(case, MtpCheckCase):
            remedy = f"{platform.advice}, or use --device cpu. `pintpot doctor` checks each kernel."
            raise SettingsError(f"{fault} {remedy}")
        remedy = "Answers stay right, but its drafts will fail: use --spec-type ngram."
        log.warning("%s %s", fault, remedy)
    if all(check.passed for check in checks):
        with suppress(OSError):
            stamp.parent.mkdir(parents=True, exist_ok=True)
            stamp.touch()


def _run(
    cases: Sequence[CheckCase],
    gpu: Gpu,
    platform: Platform,
    threads: int,
    others: Set[Kernel] = frozenset(),
) -> list[Check]:
    # Held open, or each case would open the GPU anew.
    with platform.explaining_failure(), closing(platform.open(gpu)) as device:
        if not platform.emulated:  # compile all at once, to use every core
            device.load({kernel for case in cases for kernel in case.kernels(platform)} | others)
        return [Check(case.name, case.error(platform, threads)) for case in cases]
