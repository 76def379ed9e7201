"""What to do with the memory that is left once a layout fits."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pintpot.core.step import pages_for
from pintpot.core.units import MIB
from pintpot.plan.search.candidates import PREFERRED_SNAPSHOTS
from pintpot.plan.search.fitting import Fitter
from pintpot.plan.search.layout import Layout
from pintpot.plan.search.speed import Predictor

VRAM_MARGIN_BYTES = 192 * MIB  # extras leave this much of each GPU, for a desktop that grows
SNAPSHOT_TOKENS = 1024  # the engine keeps one snapshot for about this many tokens
MESSAGE_END_SNAPSHOTS = 4
MAX_SNAPSHOTS = 32
MAX_RAM_SLOT_BYTES = 768 * MIB
MAX_SPARE_PAGES = 128
MAX_CACHE_RAM = 8192 * MIB
SIDE_TASK_SHARE = 0.02  # of the weights' size: cache for other requests, beside one full context


class RamTier(NamedTuple):
    """Of the prefix cache, in MiB. It takes RAM only as it fills."""

    limit: int
    counted: int  # in the plan's peak, which is that of one full context


def use_spare_memory(
    fitter: Fitter, layout: Layout, predictor: Predictor, headroom: float
) -> Layout:
    """No more experts are moved to RAM than leave it `headroom` bytes."""
    if fitter.paging and not layout.gpu_layers:
        return _snapshots(fitter, layout, 0)
    if not layout.gpu_layers:
        return _use_spare_ram(fitter, layout)
    choices = list(_with_more_offloaded(fitter, layout, headroom)) or [fitter.balance(layout)]
    filled = (_use_spare_vram(fitter, choice) for choice in choices)
    return min(filled, key=lambda choice: predictor.decode_seconds(choice, 0))


def with_lent_pages(fitter: Fitter, layout: Layout) -> Layout:
    """This comes after every other choice, because those must suit a full context too."""
    wanted = fitter.given.expert_cache != 0 and not any(gpu.unified for gpu in fitter.costs.gpus)
    return layout._replace(lends_pages=wanted and any(fitter.cacheable(layout)))


def _with_more_offloaded(fitter: Fitter, layout: Layout, headroom: float) -> Iterator[Layout]:
    """Ways to make room for snapshots and an expert cache, by moving more experts to RAM.

    The recently used experts of many layers can be worth more than all the experts of a few.
    """
    depth, layers = fitter.costs.depth, sum(layout.gpu_layers)
    if layout.cpu_moe <= depth - layers or fitter.paging:
        return
    given = fitter.given.n_cpu_moe is not None or fitter.given.expert_cache is not None
    headroom = max(headroom, (fitter.given.cache_ram or 0) * MIB)
    gpus = [position for position, run in enumerate(layout.gpu_layers) if run]
    for cpu_moe in range(layout.cpu_moe, (layout.cpu_moe if given else depth) + 1):
        larger = layout._replace(cpu_moe=cpu_moe, snapshots=_snapshots_for_a_step(layout))
        moved = fitter.divide(larger, gpus, layers)
        if moved and fitter.spare(moved)[0] >= headroom:
            yield moved


def _snapshots_for_a_step(layout: Layout) -> int:
    """On a GPU, snapshots are taken in the middle of a step, and each needs a slot."""
    return layout.ubatch_size // SNAPSHOT_TOKENS + 3


def choose_cache_ram(
    given: int | None,
    layout: Layout,
    spare_ram: int,
    write_buffer: int,
    slot_bytes: int,
    weights: int,
) -> RamTier:
    """It is a ceiling on a cache, so a given one yields to the context, not the reverse."""
    if given is not None:
        limit = min(given, (spare_ram + write_buffer) // MIB)
        return RamTier(limit, limit)
    filled = room = min(MAX_CACHE_RAM, spare_ram // 2)
    if (
        not layout.gpu_layers
    ):  # the pool and the slots are in RAM already, so it holds their overflow
        idle_slots = layout.capacity.slots - 1
        snapshots = max(0, layout.ctx_size // SNAPSHOT_TOKENS - idle_slots)
        filled = min(room, snapshots * slot_bytes + max(MIB, int(weights * SIDE_TASK_SHARE)))
    return RamTier((write_buffer + room) // MIB, (write_buffer + filled) // MIB)


def reserved_for_prefix_cache(fitter: Fitter, layout: Layout) -> int:
    """RAM that faster weights may not take: reading a prompt again costs more than they save."""
    given = fitter.given
    tier = (given.cache_ram or 0) * MIB
    if given.cache_ram == 0 or given.repack:
        return tier
    slot = fitter.costs.cache_bytes(layout, 0, fitter.costs.depth).slot
    slots = min(MAX_RAM_SLOT_BYTES, slot * _snapshots_for_a_context(layout))
    return max(tier, slots - slot * layout.snapshots)


def wanted_contexts(fitter: Fitter, layout: Layout, gpus: int) -> int:
    """For the pool to hold: without -np, as many as one server on each GPU would run at once.

    Whoever shortens the context, and asks for no more requests, wants the memory left free.
    """
    given = fitter.given
    is_shortened = given.ctx_size and given.ctx_size < fitter.costs.inventory.context_length
    is_interpreted = given.device == "interpret"  # its GPUs are really RAM
    return given.parallel or (1 if is_shortened or is_interpreted else layout.parallel * gpus)


def _snapshots_for_a_context(layout: Layout) -> int:
    return layout.ctx_size // SNAPSHOT_TOKENS + MESSAGE_END_SNAPSHOTS


def _use_spare_ram(fitter: Fitter, layout: Layout) -> Layout:
    layout = _spare_pages(fitter, _snapshots(fitter, layout, PREFERRED_SNAPSHOTS))
    slot = fitter.costs.cache_bytes(layout, 0, fitter.costs.depth).slot
    given = fitter.given.cache_ram
    if not slot or given == 0:
        return layout
    # Slots are claimed at start, so there are few: half of what is left, at most.
    affordable = max(0, _spare(fitter, layout)[0] - (given or 0) * MIB) // 2 // slot
    wanted = _snapshots_for_a_context(layout)
    most = min(wanted, MAX_SNAPSHOTS, MAX_RAM_SLOT_BYTES // slot, layout.snapshots + affordable)
    return layout._replace(snapshots=max(layout.snapshots, most))


def _use_spare_vram(fitter: Fitter, layout: Layout) -> Layout:
    layout = _snapshots(fitter, layout, _snapshots_for_a_step(layout))
    depth = fitter.costs.depth
    if layout.cpu_moe <= depth - sum(layout.gpu_layers):
        contexts = wanted_contexts(fitter, layout, sum(map(bool, layout.gpu_layers)))
        if not fitter.given.parallel:  # part of a context is not worth the snapshots' room
            contexts = _spare_pages(fitter, layout, contexts - 1).full_contexts
        layout = _spare_pages(fitter, layout, contexts - 1)
        # Half of the rest: older snapshots come back from RAM in milliseconds.
        most = _snapshots(fitter, layout, 2 * MAX_SNAPSHOTS - layout.snapshots).snapshots
        return layout._replace(snapshots=(layout.snapshots + most) // 2)
    if fitter.given.expert_cache is not None:
        return layout._replace(expert_caches=fitter.given_caches(layout))
    if any(gpu.unified for gpu in fitter.costs.gpus):
        return layout  # a cache would hold the same bytes twice
    caches = map(min, fitter.cacheable(layout), _spare(fitter, layout)[1:])
    return layout._replace(expert_caches=tuple(caches))


def _snapshots(fitter: Fitter, layout: Layout, wanted: int) -> Layout:
    if not fitter.costs.cache_bytes(layout, 0, fitter.costs.depth).slot:
        return layout._replace(snapshots=0)
    more = layout._replace(snapshots=layout.snapshots + 1)
    count = _affordable(fitter, layout, more, wanted - layout.snapshots)
    return layout._replace(snapshots=layout.snapshots + count)


def _spare_pages(fitter: Fitter, layout: Layout, contexts: int = 0) -> Layout:
    """Room for these further contexts, and for a short request, such as a chat's title."""
    pages = pages_for(layout.ctx_size)
    wanted = contexts * (pages + 2) + min(MAX_SPARE_PAGES, pages // 32)
    more = layout._replace(spare_pages=1)
    return layout._replace(spare_pages=_affordable(fitter, layout, more, wanted))


def _affordable(fitter: Fitter, layout: Layout, one_more: Layout, wanted: int) -> int:
    costs = (a - b for a, b in zip(fitter.spare(layout), fitter.spare(one_more), strict=True))
    spares = zip(_spare(fitter, layout), costs, strict=True)
    return max(0, min([wanted, *(spare // cost for spare, cost in spares if cost)]))


def _spare(fitter: Fitter, layout: Layout) -> Sequence[int]:
    ram, *vram = fitter.spare(layout)
    return [max(0, ram - MIB), *(max(0, spare - VRAM_MARGIN_BYTES) for spare in vram)]
