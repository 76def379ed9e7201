"""Checks a GPU's kernels against the CPU, and finds which features it must do without."""

import logging
from collections.abc import Iterable, Iterator, Sequence, Set
from contextlib import closing, contextmanager
from dataclasses import dataclass

from pintpot.backends.gpu.commands import Kernel
from pintpot.backends.gpu.device import GRAPHS, MEMORY_OPERATIONS, OVERLAPPED_LAUNCHES
from pintpot.backends.gpu.executor.platform import TUNED_KERNELS, Platform
from pintpot.backends.gpu.executor.stage_plan import StagePlan, plan_stages
from pintpot.backends.gpu.selfcheck.cases import CheckCase, MtpCheckCase, model_cases, random_cases
from pintpot.backends.gpu.selfcheck.stamp import Stamp, Verdict
from pintpot.backends.gpu.waiting import DeviceTimeoutError
from pintpot.core.ops import Model
from pintpot.core.placement import Gpu, Placement, Share
from pintpot.core.step import Capacity
from pintpot.errors import GpuFullError, GpuStartError

log = logging.getLogger(__name__)

TOLERANCE = 0.06
"""Both sides round activations to eight bits, each in its own way. A wrong kernel errs by 0.5."""

_LEAST_MISSED_FIRST = OVERLAPPED_LAUNCHES, MEMORY_OPERATIONS, TUNED_KERNELS, GRAPHS


class _GpuLostError(GpuStartError):
    """This process cannot use the GPU again."""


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
        cases, threads = list(model_cases(plan)), 2
    else:
        cases, threads = list(random_cases(gpu, platform.kernel_set(gpu).samples)), 1
    with _compiled(cases, gpu, platform):
        return [Check(case.name, case.error(platform, threads)) for case in cases]


def check_first_start(plan: StagePlan, platform: Platform, threads: int) -> set[str]:
    """Checks the kernels that will serve, on one layer of each kind, and remembers the verdict.

    Returns the features to turn off. Raises GpuStartError if it fails even without them all.
    """
    kernels = plan.kernels()
    stamp = Stamp(platform.check_stamp(plan.gpu, kernels))
    verdict = stamp.read() or _search(plan, platform, threads, kernels, stamp)
    if verdict.without:
        log.warning(
            "%s. It passes without %s, so it runs that way, and is SLOWER. Please report this, "
            "with the file from `pintpot doctor --report`. To check again, delete %s.",
            verdict.cause,
            " or ".join(verdict.without),
            stamp.path,
        )
    return set(verdict.without)


def _search(
    plan: StagePlan, platform: Platform, threads: int, kernels: Set[Kernel], stamp: Stamp
) -> Verdict:
    """With every feature, then without each in turn, and last without any."""
    features, cases, cause = _features(plan, platform), list(model_cases(plan)), ""
    attempts = list(dict.fromkeys([(), *((each,) for each in features), features]))
    if stamp.crashed:
        attempts, cause = [features], f"The last check of {plan.gpu.name} crashed"
    try:
        for without in attempts:
            reduced = platform.without(set(without))
            if platform.loading_may_crash:  # otherwise, being killed meanwhile costs no feature
                stamp.begin()
            try:
                with _compiled(cases, plan.gpu, reduced, () if without else kernels):
                    stamp.begin()
                    drafts_pass = _check(cases, plan.gpu, reduced, threads)
            except GpuFullError:
                raise
            except GpuStartError as error:
                cause = cause or error.cause
                log.info("turned off: %s. %s", ", ".join(without) or "nothing", error.cause)
                if isinstance(error.__cause__, DeviceTimeoutError) or not _answers(plan, platform):
                    again = f"The next start will try it without {' or '.join(features)}."
                    remedy = again if without != features else platform.remedy
                    raise _GpuLostError(cause, remedy) from None
                continue
            if drafts_pass:
                stamp.write(Verdict(without, cause))
            stamp.end()
            return Verdict(without, cause)
        raise GpuStartError(cause, platform.remedy)
    except BaseException as error:
        if not isinstance(error, _GpuLostError):
            stamp.end()
        raise


def _features(plan: StagePlan, platform: Platform) -> tuple[str, ...]:
    """Those that this plan would use."""
    with platform.explaining_failure(), closing(platform.open(plan.gpu)) as device:
        device.synchronize("compute")
        found = device.features - (set() if plan.layout.offload else {MEMORY_OPERATIONS})
    found |= {TUNED_KERNELS} if platform.plain_kernel_set else set()
    return tuple(each for each in _LEAST_MISSED_FIRST if each in found)


def _answers(plan: StagePlan, platform: Platform) -> bool:
    """After a kernel's fault, a driver may refuse everything until the process ends."""
    try:
        _features(plan, platform)
    except GpuStartError:
        return False
    return True


def _check(cases: Sequence[CheckCase], gpu: Gpu, platform: Platform, threads: int) -> bool:
    """Raises at the first case that would spoil an answer. False if only drafts are wrong."""
    drafts_pass = True
    for case in cases:
        check = Check(case.name, case.error(platform, threads))
        log.info("%s on %s is %.1f%% off the CPU's result", check.name, gpu.name, 100 * check.error)
        if check.passed:
            continue
        off = f"{check.error:.0%}" if check.error < 10 else "far"
        fault = f"{gpu.name} computes {check.name} wrongly: it is {off} off the CPU's result"
        if not isinstance(case, MtpCheckCase):
            raise GpuStartError(fault, platform.remedy)
        log.warning(
            "%s. Answers stay right, but its drafts will fail: use --spec-type ngram.", fault
        )
        drafts_pass = False
    return drafts_pass


@contextmanager
def _compiled(
    cases: Sequence[CheckCase], gpu: Gpu, platform: Platform, others: Iterable[Kernel] = ()
) -> Iterator[None]:
    # Held open, or each case would open the GPU anew.
    with platform.explaining_failure(), closing(platform.open(gpu)) as device:
        if not platform.emulated:  # compile all at once, to use every core
            device.load(
                {kernel for case in cases for kernel in case.kernels(platform)}.union(others)
            )
        yield
