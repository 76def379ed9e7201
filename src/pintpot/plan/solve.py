"""Finds how a model best fits a machine, or refuses and says what would fit."""

from dataclasses import replace
from typing import Any

from pintpot.backends.cpu.coarse_head import coarse_head_bytes
from pintpot.core.placement import Gpu
from pintpot.core.step import Footprint
from pintpot.core.units import MIB
from pintpot.errors import ModelError, SettingsError
from pintpot.options.declared import FitOptions, Options
from pintpot.plan import extras
from pintpot.plan.explain import advice
from pintpot.plan.explain.reasons import explain, warn
from pintpot.plan.fit import Fit, MemoryUse
from pintpot.plan.hardware import vulkan, wsl
from pintpot.plan.hardware.machine import Machine
from pintpot.plan.hardware.rates import ZEN3_MULTIPLY_RATE, Rates
from pintpot.plan.search import kv_pairs
from pintpot.plan.search.candidates import Candidates
from pintpot.plan.search.costs import MemoryCosts, ModelProfile, Parts
from pintpot.plan.search.fitting import Fitter
from pintpot.plan.search.layout import Layout
from pintpot.plan.search.ranking import TimedLayout, choose
from pintpot.plan.search.repacking import NOTHING_TO_REPACK
from pintpot.plan.search.spare_memory import choose_cache_ram, with_lent_pages
from pintpot.plan.search.speed import Predictor


def find_fit(
    options: Options,
    profile: ModelProfile,
    machine: Machine,
    bandwidth: float | None = None,
    multiply_rate: float = ZEN3_MULTIPLY_RATE,
) -> Fit:
    """Raises SettingsError if nothing fits. Speed is predicted if RAM's `bandwidth` is given."""
    rates = Rates(bandwidth, multiply_rate)
    return extras.choose(options, profile, lambda each: _fit(options, each, machine, rates))


def _fit(options: Options, profile: ModelProfile, machine: Machine, rates: Rates) -> Fit:
    machine, costs = _costs(options, profile, machine)
    given = options.fit
    threads = given.threads or machine.cores
    (minimal, layout, repacking, *_), measured = _best_layout(given, costs, machine, threads)
    repacked = bool(repacking.growth)

    page, slot = costs.cache_bytes(layout, 0, costs.depth)
    write_buffer = costs.disk_write_buffer
    spare_ram = machine.ram - _used(measured, machine, write_buffer, paging=False)[0]
    weights, paged_out = measured[0]["weights"], max(0, -spare_ram)
    tier = choose_cache_ram(given.cache_ram, layout, max(0, spare_ram), write_buffer, slot, weights)
    unwanted_ram = spare_ram - max(0, tier.limit * MIB - write_buffer)
    head_copy = _head_copy(given, layout, costs, unwanted_ram)
    measured[0]["weights"] += head_copy
    ram = measured[0] | {"prefix_cache": max(write_buffer, tier.counted * MIB)}
    ram["weights"] -= paged_out

    choices = _choices(given, layout, costs)
    choices |= {"threads": threads, "cache_ram": tier.limit}
    choices |= {"repack": True} if repacked else {}
    warnings = [*machine.warnings, *profile.warnings]
    warnings += [*warn(options, tier.limit, layout, costs, machine), *repacking.warnings]
    if given.repack and not (repacked or head_copy or repacking.warnings):
        warnings.append(NOTHING_TO_REPACK)
    predictor = None
    if paged_out:
        warnings.append(advice.paging(given, costs, machine, layout.ctx_size, weights, paged_out))
    elif rates.bandwidth and choices["device"] in ("cpu", "cuda", "vulkan"):
        predictor = Predictor(
            costs, machine, threads, rates.bandwidth, rates.multiply_rate, repacked, head_copy
        )
    if machine.more_ram and (paged_out or _wants_ram(given, costs, machine, threads, layout)):
        warnings.append(f"More RAM would give a better plan. {machine.more_ram}")
    for gpu, parts in zip(machine.gpus, measured[1:], strict=True):
        is_bound = layout.route(costs.depth) != "gpus" or sum(parts.values()) > 0.9 * gpu.free_bytes
        if is_bound and (more := vulkan.memory_advice(gpu, machine.ram)):
            warnings.append(f"More GPU memory would give a better plan. {more}")
    warnings += wsl.drive_warnings(costs.inventory.path) if machine.wsl else []
    offloaded = costs.routed(costs.depth - sum(layout.gpu_layers), layout.cpu_moe)
    if not all(gpu.can_pin(offloaded) for gpu in machine.gpus):
        warnings.append(wsl.PINNING_WARNING)
    return Fit(
        choices=choices,
        layout=layout,
        route=layout.route(costs.depth),
        device=choices["device"],
        placement=layout.placement(machine.gpus),
        threads=threads,
        cache_ram=tier.limit,
        cache_growth=max(0, tier.limit * MIB - ram["prefix_cache"]),
        footprint=Footprint(page, slot, sum(parts.get("scratch", 0) for parts in measured)),
        memories=_memories([ram, *measured[1:]], machine),
        reasons=explain(
            options, choices, layout, costs, machine, bool(paged_out), repacking, head_copy
        ),
        predictor=predictor,
        warnings=tuple(warnings),
        weights_fit=paged_out <= ram["kv"] + ram["state"] + ram["prefix_cache"],
        paged_out=paged_out,
        cpu_moe_without_cache=minimal.cpu_moe,
        repacked=repacked,
        copies_head=bool(head_copy),
        has_mtp=profile.inventory.draft.mixer is not None,
        has_vision=profile.encoder is not None,
    )


def _head_copy(given: FitOptions, layout: Layout, costs: MemoryCosts, spare_ram: int) -> int:
    """Its size. It gains a tenth at most, so it gets only RAM that nothing else has wanted."""
    if layout.gpu_layers or given.device == "reference" or given.repack is False:
        return 0
    size = sum(map(coarse_head_bytes, costs.inventory.head.dense))
    return size if size <= spare_ram else 0


def _costs(
    options: Options, profile: ModelProfile, machine: Machine
) -> tuple[Machine, MemoryCosts]:
    """The machine loses its GPUs if their kernels cannot run the model."""
    saves = options.disk_cache.enabled
    costs = MemoryCosts(profile, machine.gpus, saves)
    try:
        costs.units(kv_pairs.EXACT, bool(machine.gpus))
    except ModelError as error:
        if options.fit.device != "auto" or not machine.gpus:
            raise
        return machine.without_gpus(str(error), warn=True), MemoryCosts(profile, (), saves)
    return machine, costs


def _best_layout(
    given: FitOptions, costs: MemoryCosts, machine: Machine, threads: int
) -> tuple[TimedLayout, list[Parts]]:
    """The best layout, and exactly what it takes of each memory."""
    budgets = [machine.ram, *(gpu.free_bytes for gpu in machine.gpus)]
    withheld = [0] * len(budgets)
    while True:
        left = [budget - less for budget, less in zip(budgets, withheld, strict=True)]
        fitter, layouts = _search(given, costs, machine, left)
        choice = choose(fitter, layouts, machine, threads)
        choice = choice._replace(layout=with_lent_pages(fitter, choice.layout))
        measured = costs.measure(choice.layout)
        measured[0]["weights"] += choice.repacking.growth
        used = _used(measured, machine, costs.disk_write_buffer, fitter.paging)
        over = [each - budget for each, budget in zip(used, budgets, strict=True)]
        if max(over) <= 0:
            return choice, measured
        # The search multiplied where the allocator rounds. Hold back more, and search again.
        withheld = [2 * w + o if o > 0 else w for w, o in zip(withheld, over, strict=True)]


def _search(
    given: FitOptions, costs: MemoryCosts, machine: Machine, budgets: list[int]
) -> tuple[Fitter, list[Layout]]:
    candidates = Candidates(given, costs.profile, machine)
    for paging, stages in candidates.attempts():
        fitter = Fitter(given, costs, budgets, paging)
        if layouts := list(fitter.best_layouts(stages)):
            return fitter, layouts[:1] if fitter.paging else layouts  # a disk's speed is unknown
    raise SettingsError(advice.refusal(given, costs, machine, budgets))


def _wants_ram(
    given: FitOptions, costs: MemoryCosts, machine: Machine, threads: int, layout: Layout
) -> bool:
    """Whether twice the RAM would give more context, or spare the cache from going below 8 bits."""
    larger = _best_layout(given, costs, replace(machine, ram=2 * machine.ram), threads)[0].layout
    loss, least = (kv_pairs.divergence(each.codecs) for each in (layout, larger))
    return larger.ctx_size > layout.ctx_size or loss > max(least, kv_pairs.NEARLY_EXACT)


def _used(measured: list[Parts], machine: Machine, write_buffer: int, paging: bool) -> list[int]:
    ram, *vram = (sum(parts.values()) for parts in measured)
    ram += write_buffer + sum(map(Gpu.from_ram, machine.gpus, vram))
    return [ram - (measured[0]["weights"] if paging else 0), *vram]


def _memories(measured: list[Parts], machine: Machine) -> tuple[MemoryUse, ...]:
    def shown(parts: Parts) -> Parts:
        always = dict.fromkeys(("weights", "kv", "state", "scratch"), 0)
        return always | {name: size for name, size in parts.items() if size}

    ram, *vram = map(shown, measured)
    if machine.unified:  # one pool: RAM's figures take in the GPU's
        for parts in vram:
            ram |= {name: ram.get(name, 0) + size for name, size in parts.items()}
    pool = machine.ram + sum(gpu.reserved_bytes for gpu in machine.gpus)
    memories = [MemoryUse("RAM (unified)" if machine.unified else "RAM", "ram", pool, ram)]
    for gpu, parts in zip(machine.gpus, vram, strict=True):
        available = min(gpu.free_bytes, pool) if gpu.unified else gpu.free_bytes
        memories.append(MemoryUse(f"GPU {gpu.index} ({gpu.name})", "vram", available, parts))
    return tuple(memories)


def _choices(given: FitOptions, layout: Layout, costs: MemoryCosts) -> dict[str, Any]:
    choices = kv_pairs.as_options(layout.codecs) | {
        "ctx_size": layout.ctx_size,
        "parallel": layout.parallel,
        "ubatch_size": layout.ubatch_size,
    }
    if not layout.gpu_layers:
        choices |= dict.fromkeys(("n_cpu_moe", "tensor_split", "expert_cache"))
        device = "reference" if given.device == "reference" else "cpu"
        return choices | {"device": device, "n_gpu_layers": 0}
    several = len(layout.gpu_layers) > 1 and given.split_mode != "none"
    encoder_stays = bool(costs.profile.encoder and not layout.encoder_on_gpu)
    expert_cache = given.expert_cache or sum(layout.expert_caches) // MIB
    return choices | {
        "device": "interpret" if given.device == "interpret" else costs.gpus[0].api,
        "n_gpu_layers": given.n_gpu_layers or sum(layout.gpu_layers) + 1,
        "n_cpu_moe": layout.cpu_moe if given.n_cpu_moe is None else given.n_cpu_moe,
        "tensor_split": (given.tensor_split or layout.gpu_layers) if several else None,
        "expert_cache": expert_cache or (None if layout.lends_pages else 0),  # 0 turns lending off
        "no_mmproj_offload": given.no_mmproj_offload or encoder_stays,
    }
