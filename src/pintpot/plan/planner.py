"""From settings, a model and a machine to a plan, or to a refusal that says what would fit."""

from dataclasses import replace

from pintpot.core.step import Footprint
from pintpot.core.units import MIB
from pintpot.errors import ModelError, SettingsError
from pintpot.options.validation import validate
from pintpot.plan import extras
from pintpot.plan.explain import advice
from pintpot.plan.explain.reasons import explain, warn
from pintpot.plan.hardware import wsl
from pintpot.plan.hardware.host import Hardware, probe
from pintpot.plan.hardware.machine import Machine, find_machine
from pintpot.plan.hardware.rates import ZEN3_MULTIPLY_RATE, Rates
from pintpot.plan.result import MemoryUse, Plan
from pintpot.plan.search import kv_pairs
from pintpot.plan.search.candidates import Candidates
from pintpot.plan.search.choosing import TimedLayout, choose
from pintpot.plan.search.costs import MemoryCosts, ModelProfile, Parts
from pintpot.plan.search.fitting import Fitter
from pintpot.plan.search.layout import Layout
from pintpot.plan.search.spare_memory import choose_cache_ram
from pintpot.plan.search.speed import Predictor
from pintpot.settings import Settings


def this_machine(
    settings: Settings, imagined: bool = False, hardware: Hardware | None = None
) -> Machine:
    validate(settings)
    return find_machine(settings, hardware or probe(), imagined)


def make_plan(
    settings: Settings,
    subject: ModelProfile,
    machine: Machine,
    bandwidth: float | None = None,
    multiply_rate: float = ZEN3_MULTIPLY_RATE,
) -> Plan:
    """Raises SettingsError if nothing fits. Speed is predicted if RAM's `bandwidth` is given."""
    rates = Rates(bandwidth, multiply_rate)
    return extras.choose(settings, subject, lambda each: _plan(settings, each, machine, rates))


def _plan(settings: Settings, subject: ModelProfile, machine: Machine, rates: Rates) -> Plan:
    machine, costs = _costs(settings, subject, machine)
    threads = settings.threads or machine.cores
    (tightest, layout, repacking, *_), priced = _settle(settings, costs, machine, threads)
    repacked = bool(repacking.growth)

    page, slot = costs.cache_bytes(layout, 0, costs.depth)
    transit = costs.disk_transit(settings)
    spare_ram = machine.ram - _used(priced, machine, transit, paging=False)[0]
    weights, paged_out = priced[0]["weights"], max(0, -spare_ram)
    tier = choose_cache_ram(settings.cache_ram, layout, max(0, spare_ram), transit, slot, weights)
    ram = priced[0] | {"prefix_cache": max(transit, tier.counted * MIB)}
    ram["weights"] -= paged_out

    chosen = _resolve(settings, layout, costs, threads, tier.limit)
    chosen = replace(chosen, repack=True) if repacked else chosen
    warnings = [*machine.warnings, *subject.warnings]
    warnings += [*warn(settings, chosen, layout, costs, machine), *repacking.warnings]
    predictor = None
    if paged_out:
        warnings.append(
            advice.paging(settings, costs, machine, layout.ctx_size, weights, paged_out)
        )
    elif rates.bandwidth and chosen.device in ("cpu", "cuda"):
        predictor = Predictor(
            costs, machine, threads, rates.bandwidth, rates.multiply_rate, repacked
        )
    if machine.more_ram and (paged_out or _wants_ram(settings, costs, machine, threads, layout)):
        warnings.append(f"More RAM would give a better plan. {machine.more_ram}")
    warnings += wsl.drive_warnings(costs.inventory.path) if machine.wsl else []
    return Plan(
        settings=chosen,
        layout=layout,
        route=layout.route(costs.depth),
        placement=layout.placement(machine.gpus),
        threads=threads,
        cache_ram=tier.limit,
        cache_growth=max(0, tier.limit * MIB - ram["prefix_cache"]),
        footprint=Footprint(page, slot, sum(parts.get("scratch", 0) for parts in priced)),
        memories=_memories([ram, *priced[1:]], machine),
        reasons=explain(settings, chosen, layout, costs, machine, paging=bool(paged_out))
        + repacking.reasons,
        predictor=predictor,
        warnings=tuple(warnings),
        weights_fit=paged_out <= ram["kv"] + ram["state"] + ram["prefix_cache"],
        paged_out=paged_out,
        cpu_moe_without_cache=tightest.cpu_moe,
        repacked=repacked,
        has_mtp=subject.inventory.draft.mixer is not None,
        has_vision=subject.encoder is not None,
    )


def _costs(
    settings: Settings, subject: ModelProfile, machine: Machine
) -> tuple[Machine, MemoryCosts]:
    """The machine loses its GPUs if their kernels cannot run the model."""
    costs = MemoryCosts(subject, machine.gpus)
    try:
        costs.units(kv_pairs.EXACT, bool(machine.gpus))
    except ModelError as error:
        if settings.device != "auto" or not machine.gpus:
            raise
        return machine.without_gpus(str(error), warn=True), MemoryCosts(subject, ())
    return machine, costs


def _settle(
    settings: Settings, costs: MemoryCosts, machine: Machine, threads: int
) -> tuple[TimedLayout, list[Parts]]:
    """The best layout, and its exact price."""
    budgets = [machine.ram, *(gpu.free_bytes for gpu in machine.gpus)]
    withheld = [0] * len(budgets)
    while True:
        left = [budget - less for budget, less in zip(budgets, withheld, strict=True)]
        fitter, layouts = _search(settings, costs, machine, left)
        choice = choose(fitter, layouts, machine, threads)
        priced = costs.price(choice.layout)
        priced[0]["weights"] += choice.repacking.growth
        used = _used(priced, machine, costs.disk_transit(settings), fitter.paging)
        over = [each - budget for each, budget in zip(used, budgets, strict=True)]
        if max(over) <= 0:
            return choice, priced
        # The search multiplied where the allocator rounds. Hold back more, and search again.
        withheld = [2 * w + o if o > 0 else w for w, o in zip(withheld, over, strict=True)]


def _search(
    settings: Settings, costs: MemoryCosts, machine: Machine, budgets: list[int]
) -> tuple[Fitter, list[Layout]]:
    options = Candidates(settings, costs.subject, machine)
    for paging, stages in options.attempts():
        fitter = Fitter(settings, costs, budgets, paging)
        if layouts := list(fitter.rivals(stages)):
            return fitter, layouts[:1] if fitter.paging else layouts  # a disk's speed is unknown
    raise SettingsError(advice.refusal(settings, costs, machine, budgets))


def _wants_ram(
    settings: Settings, costs: MemoryCosts, machine: Machine, threads: int, layout: Layout
) -> bool:
    """Whether twice the RAM would give more context, or spare the cache from going below 8 bits."""
    roomy = _settle(settings, costs, replace(machine, ram=2 * machine.ram), threads)[0].layout
    loss, least = (kv_pairs.divergence(each.codecs) for each in (layout, roomy))
    return roomy.ctx_size > layout.ctx_size or loss > max(least, kv_pairs.NEARLY_EXACT)


def _used(priced: list[Parts], machine: Machine, transit: int, paging: bool) -> list[int]:
    ram, *vram = (sum(parts.values()) for parts in priced)
    ram += transit + (sum(vram) if machine.unified else 0)
    return [ram - (priced[0]["weights"] if paging else 0), *vram]


def _memories(priced: list[Parts], machine: Machine) -> tuple[MemoryUse, ...]:
    def shown(parts: Parts) -> Parts:
        always = dict.fromkeys(("weights", "kv", "state", "scratch"), 0)
        return always | {name: size for name, size in parts.items() if size}

    ram, *vram = map(shown, priced)
    if machine.unified:  # one pool: RAM's figures take in the GPU's
        for parts in vram:
            ram |= {name: ram.get(name, 0) + size for name, size in parts.items()}
    memories = [MemoryUse("RAM (unified)" if machine.unified else "RAM", "ram", machine.ram, ram)]
    for gpu, parts in zip(machine.gpus, vram, strict=True):
        available = min(gpu.free_bytes, machine.ram) if gpu.unified else gpu.free_bytes
        memories.append(MemoryUse(f"GPU {gpu.index} ({gpu.name})", "vram", available, parts))
    return tuple(memories)


def _resolve(
    given: Settings, layout: Layout, costs: MemoryCosts, threads: int, cache_ram: int
) -> Settings:
    chosen = replace(
        given,
        ctx_size=layout.ctx_size,
        threads=threads,
        parallel=layout.parallel,
        ubatch_size=layout.ubatch_size,
        cache_ram=cache_ram,
        **kv_pairs.as_settings(layout.codecs),
    )
    if not layout.runs:
        device = "reference" if given.device == "reference" else "cpu"
        return replace(
            chosen,
            device=device,
            n_gpu_layers=0,
            n_cpu_moe=None,
            tensor_split=None,
            expert_cache=None,
        )
    several = len(layout.runs) > 1 and given.split_mode != "none"
    return replace(
        chosen,
        device="interpret" if given.device == "interpret" else "cuda",
        n_gpu_layers=given.n_gpu_layers or sum(layout.runs) + 1,
        n_cpu_moe=layout.cpu_moe if given.n_cpu_moe is None else given.n_cpu_moe,
        tensor_split=(given.tensor_split or layout.runs) if several else None,
        expert_cache=given.expert_cache or sum(layout.expert_caches) // MIB,
        no_mmproj_offload=given.no_mmproj_offload
        or bool(costs.subject.encoder and not layout.encoder_on_gpu),
    )
