"""When the options do not fit: by how much, and the nearest ones that do."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from pintpot.core.kv_codecs import CODECS
from pintpot.core.units import amount
from pintpot.options.declared import FitOptions
from pintpot.plan.hardware.machine import Machine
from pintpot.plan.search.candidates import Candidates, SearchStage
from pintpot.plan.search.costs import MemoryCosts
from pintpot.plan.search.fitting import Fitter
from pintpot.plan.search.layout import Layout

MOST_SUGGESTIONS = 3
RAM_DRIFT, VRAM_DRIFT = 0.02, 0.005  # a suggestion must still start a minute later

# Flags that a suggestion may change, a group at a time, with the values that free them.
_KV: dict[str, Any] = dict.fromkeys(
    ("cache_type_k", "cache_type_v", "k_cache_hadamard", "v_cache_hadamard")
)
_PLACEMENT: dict[str, Any] = dict.fromkeys(
    ("n_gpu_layers", "n_cpu_moe", "tensor_split", "expert_cache")
)
_BATCH: dict[str, Any] = dict.fromkeys(("parallel", "ubatch_size"))
_GROUPS: tuple[dict[str, Any], ...] = (
    _KV,
    _PLACEMENT,
    {"split_mode": "layer"},
    _BATCH,
    {"mmap": True},
)


def refusal(given: FitOptions, costs: MemoryCosts, machine: Machine, budgets: list[int]) -> str:
    candidates = Candidates(given, costs.profile, machine)
    fitter, ctx_size = Fitter(given, costs, budgets, paging=True), candidates.contexts[0]
    attempts = [
        fitter.spare(fitter.closest(candidate, ctx_size)) for candidate in candidates.smallest()
    ]
    spare = max(attempts, key=_closeness)
    names = ["RAM", *(f"GPU {gpu.index} ({gpu.name})" for gpu in machine.gpus)]
    has = [machine.ram, *(gpu.free_bytes for gpu in machine.gpus)]
    short = [
        f"{name} needs {amount(budget - left)} and has {amount(budget)}: {amount(-left)} short"
        for name, budget, left in zip(names, has, spare, strict=True)
        if left < 0
    ]
    aside = ", not counting mapped weights" if fitter.paging and spare[0] < 0 else ""
    problem = f"Not enough memory for -c {ctx_size}{aside}. {'; '.join(short)}. "
    problem += "".join(f"{warning} " for warning in machine.warnings)  # they may be the cause
    problem += f"{machine.more_ram} " if machine.more_ram and spare[0] < 0 else ""
    if fits := _suggestions(given, costs, machine, ctx_size, paging=False):
        return f"{problem}This would fit: {fits}."
    if gpu_layers := _suggestions(given, costs, machine, ctx_size, paging=True):
        return f"{problem}This would run, slowly, reading weights from disk: {gpu_layers}."
    return f"{problem}Close other programs, or choose a smaller model."


def _closeness(spare: list[int]) -> tuple[int, int]:
    """RAM takes what the GPUs cannot, so they are blamed only if they cannot be spared."""
    return sum(min(0, each) for each in spare[1:]), spare[0]


def paging(
    given: FitOptions,
    costs: MemoryCosts,
    machine: Machine,
    ctx_size: int,
    weights: int,
    short: int,
) -> str:
    fits = _suggestions(given, costs, machine, ctx_size, paging=False)
    fix = f"This would fit: {fits}." if fits else f"A file {amount(short)} smaller would fit."
    return (
        f"The weights in RAM ({amount(weights)}) and a full cache exceed the available memory by "
        f"{amount(short)}. Once memory is full, weights are read from disk again, which is slow. "
        + fix
    )


def _suggestions(
    given: FitOptions, costs: MemoryCosts, machine: Machine, asked: int, paging: bool
) -> str:
    budgets = [int(machine.ram * (1 - RAM_DRIFT))]
    budgets += [int(gpu.free_bytes * (1 - VRAM_DRIFT)) for gpu in machine.gpus]
    step = 1024 if asked > 4096 else 64

    def attempt(freed: dict[str, Any], contexts: list[int]) -> Layout | None:
        changed = replace(given, **freed)
        candidates = Candidates(changed, costs.profile, machine)
        stage = SearchStage(contexts, candidates.compact())
        return Fitter(changed, costs, budgets, paging).best([stage])

    found: list[str] = []
    for freed, shorter in _changes(given):
        layout = attempt(freed, [*range(step, asked, step), asked] if shorter else [asked])
        if layout is None:
            continue
        for key in list(freed):  # keep each flag that is not in the way
            fewer = {name: value for name, value in freed.items() if name != key}
            kept = attempt(fewer, [layout.ctx_size])
            if kept and not (key in _KV and _narrows_the_other_side(kept, layout, fewer)):
                freed, layout = fewer, kept
        flags = _flags(given, replace(given, **freed), layout, asked, costs.depth)
        found += [flags] if flags and flags not in found else []
        if len(found) == MOST_SUGGESTIONS:
            break
    return ", or ".join(found)


def _narrows_the_other_side(kept: Layout, before: Layout, freed: Collection[str]) -> bool:
    """Keeping f16 keys is not worth 4-bit values, if both would fit in 8."""
    sides = zip(("cache_type_k", "cache_type_v"), kept.codecs, before.codecs, strict=True)
    return any(key in freed and CODECS[new].bits < CODECS[old].bits for key, new, old in sides)


def _changes(given: FitOptions) -> Iterator[tuple[dict[str, Any], bool]]:
    """Flags to free, and whether the context may shrink. The smallest changes come first."""
    groups = [group for group in _GROUPS if replace(given, **group) != given]
    yield from ((group, False) for group in groups)
    yield {}, True
    everything = {key: value for group in groups for key, value in group.items()}
    if len(groups) > 1:
        yield everything, False
    yield from ((group, True) for group in groups)
    yield everything | ({"device": "auto"} if given.device in ("cuda", "vulkan") else {}), True


def _flags(given: FitOptions, changed: FitOptions, layout: Layout, asked: int, depth: int) -> str:
    """What to type. Flags that were never given stay the planner's to choose."""
    if (
        not layout.gpu_layers
        and given.device in ("cuda", "vulkan")
        and changed.device != given.device
    ):
        return f"--device cpu -c {layout.ctx_size}"
    offloaded = sum(layout.gpu_layers) + bool(layout.gpu_layers)
    values = {
        "cache_type_k": ("-ctk", layout.codecs[0]),
        "cache_type_v": ("-ctv", layout.codecs[1]),
        "parallel": ("-np", layout.parallel),
        "ubatch_size": ("-ub", layout.ubatch_size),
        "split_mode": ("--split-mode", "layer"),
        "expert_cache": ("--expert-cache", 0),
    }
    if layout.gpu_layers:
        values["n_cpu_moe"] = "--n-cpu-moe", layout.cpu_moe
        values["tensor_split"] = "-ts", ",".join(map(str, layout.gpu_layers))
    flags = [f"-c {layout.ctx_size}"] if layout.ctx_size < asked else []
    for key, (flag, value) in values.items():
        if getattr(given, key) not in (getattr(changed, key), value):
            flags.append(f"{flag} {value}")
    placed = any(getattr(given, key) != getattr(changed, key) for key in _PLACEMENT)
    if (
        placed
        and (not layout.gpu_layers or given.n_gpu_layers)
        and offloaded != min(given.n_gpu_layers or -1, depth + 1)
    ):
        flags.append(f"-ngl {offloaded}")
    if changed.mmap and not given.mmap:
        flags.append("--mmap")
    return " ".join(flags)
