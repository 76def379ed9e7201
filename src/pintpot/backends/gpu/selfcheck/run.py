"""Checks a GPU's kernels against the CPU, so that a miscompiled one gives a message."""

import hashlib
import logging
from collections.abc import Sequence, Set
from contextlib import closing, suppress
from dataclasses import dataclass

from pintpot.backends.gpu.cuda import driver, open_device
from pintpot.backends.gpu.cuda.compiler import kernel_folder
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.executor.commands import Kernel
from pintpot.backends.gpu.executor.memory_plan import Blueprint, draw
from pintpot.backends.gpu.selfcheck.cases import DraftTrial, Trial, model_trials, specimen_trials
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
    gpu: Gpu, device: str = "cuda", model: Model | None = None, capacity: Capacity | None = None
) -> list[Check]:
    """Each mixer, KV codec and quant type on tiny random weights, or else a model's own layers."""
    if model and capacity:
        whole = Placement((Share(gpu, len(model.mixers)),))
        (blueprint,) = draw(model, capacity, whole, [Tiling.of(gpu)])
        return _run(list(model_trials(gpu, blueprint)), gpu, device, threads=2)
    return _run(list(specimen_trials(gpu)), gpu, device, threads=1)


def check_first_start(gpu: Gpu, blueprint: Blueprint, threads: int) -> None:
    """The very kernels that will serve, on one layer of each kind. Passing is remembered."""
    kernels = blueprint.kernels()
    facts = driver.gpu_uuid(gpu.index), driver.version(driver.load()), sorted(map(repr, kernels))
    stamp = kernel_folder() / f"checked-{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}"
    if stamp.exists():
        return
    trials = list(model_trials(gpu, blueprint))
    checks = _run(trials, gpu, "cuda", threads, kernels)
    for trial, check in zip(trials, checks, strict=True):
        log.info("%s on %s is %.1f%% off the CPU's result", check.name, gpu.name, 100 * check.error)
        if check.passed:
            continue
        fault = (
            f"{gpu.name} computes {check.name} wrongly: it is {check.error:.0%} off the CPU's "
            "result."
        )
        if not isinstance(trial, DraftTrial):
            raise SettingsError(
                f"{fault} Update the NVIDIA driver, or use --device cpu. `pintpot doctor` checks "
                "each kernel."
            )
        log.warning(
            "%s Answers stay right, but its drafts will fail: use --spec-type ngram.", fault
        )
    if all(check.passed for check in checks):
        with suppress(OSError):
            stamp.parent.mkdir(parents=True, exist_ok=True)
            stamp.touch()


def _run(
    trials: Sequence[Trial],
    gpu: Gpu,
    device: str,
    threads: int,
    others: Set[Kernel] = frozenset(),
) -> list[Check]:
    # Held open, or each trial would open the GPU anew.
    with driver.explaining_failure(), closing(open_device(device, gpu)) as opened:
        if device == "cuda":  # all at once, to use every core
            opened.prepare({kernel for trial in trials for kernel in trial.kernels(gpu)} | others)
        return [Check(trial.name, trial.error(device, threads)) for trial in trials]
