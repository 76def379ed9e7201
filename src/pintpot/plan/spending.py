"""What to do with the memory that is left once a layout fits."""

from collections.abc import Sequence

from pintpot.plan.fitting import Fitter
from pintpot.plan.layout import Layout
from pintpot.plan.options import ROOMY_SNAPSHOTS
from pintpot.plan.speed import Predictor
from pintpot.plan.units import MIB
from pintpot.step import pages_for

UNSPENT_BYTES = 192 * MIB  # extras leave this much of each card, for a desktop that grows
RAM_HEADROOM = 0.1  # not given up merely for speed, since experts in RAM are page-locked
SNAPSHOT_TOKENS = 1024  # the engine keeps one snapshot for about this many tokens
MAX_SNAPSHOTS = 32
MAX_SPARE_PAGES = 128
MAX_CACHE_RAM = 8192 * MIB


def spend(fitter: Fitter, layout: Layout, predictor: Predictor, ram: int) -> Layout:
    if not layout.runs:
        return (
            layout
            if fitter.paging
            else _spare_pages(fitter, _snapshots(fitter, layout, ROOMY_SNAPSHOTS))
        )
    layout = fitter.balance(layout)
    choices = [_spend_vram(fitter, layout)]
    first = fitter.costs.depth - sum(layout.runs)
    given = fitter.settings.n_cpu_moe is not None or fitter.settings.expert_cache is not None
    if layout.cpu_moe > first and not given and not fitter.paging:
        # Recently used experts of many layers can be worth more than all the experts of a few.
        cards = [position for position, layers in enumerate(layout.runs) if layers]
        for cpu_moe in range(layout.cpu_moe + 1, fitter.costs.depth + 1):
            moved = fitter.divide(layout._replace(cpu_moe=cpu_moe), cards, sum(layout.runs))
            if moved and fitter.spare(moved)[0] >= ram * RAM_HEADROOM:
                choices.append(_spend_vram(fitter, moved))
    return min(choices, key=lambda choice: predictor.seconds(choice, 0))


def choose_cache_ram(layout: Layout, spare_ram: int, slot_bytes: int) -> int:
    """MiB. On the CPU the pool is in RAM already, so this only holds one context's snapshots."""
    wanted = MAX_CACHE_RAM
    if not layout.runs:
        wanted = min(wanted, layout.ctx_size // SNAPSHOT_TOKENS * slot_bytes)
    return max(0, min(wanted, spare_ram // 2)) // MIB


def _spend_vram(fitter: Fitter, layout: Layout) -> Layout:
    # A snapshot in the middle of a step needs a slot of its own.
    layout = _snapshots(fitter, layout, layout.ubatch_size // SNAPSHOT_TOKENS + 3)
    depth = fitter.costs.depth
    if layout.cpu_moe <= depth - sum(layout.runs):
        layout = _spare_pages(fitter, layout)
        # Half of the rest: older snapshots come back from RAM in milliseconds.
        most = _snapshots(fitter, layout, 2 * MAX_SNAPSHOTS - layout.snapshots).snapshots
        return layout._replace(snapshots=(layout.snapshots + most) // 2)
    if fitter.settings.expert_cache is not None:
        return layout._replace(expert_caches=fitter.given_caches(layout))
    spare, caches = _spare(fitter, layout), [0] * len(layout.runs)
    for position, start, end in layout.spans(depth):
        useful = fitter.costs.routed(start, min(end, layout.cpu_moe))
        caches[position] = (
            0 if fitter.costs.cards[position].unified else min(useful, spare[1 + position])
        )
    return layout._replace(expert_caches=tuple(caches))


def _snapshots(fitter: Fitter, layout: Layout, wanted: int) -> Layout:
    if not fitter.costs.cache_bytes(layout, 0, fitter.costs.depth).slot:
        return layout._replace(snapshots=0)
    more = layout._replace(snapshots=layout.snapshots + 1)
    count = _affordable(fitter, layout, more, wanted - layout.snapshots)
    return layout._replace(snapshots=layout.snapshots + count)


def _spare_pages(fitter: Fitter, layout: Layout) -> Layout:
    """Room for a short request, such as a chat's title, beside a conversation that is full."""
    wanted = min(MAX_SPARE_PAGES, pages_for(layout.ctx_size) // 32)
    more = layout._replace(spare_pages=1)
    return layout._replace(spare_pages=_affordable(fitter, layout, more, wanted))


def _affordable(fitter: Fitter, layout: Layout, one_more: Layout, wanted: int) -> int:
    prices = (a - b for a, b in zip(fitter.spare(layout), fitter.spare(one_more), strict=True))
    spares = zip(_spare(fitter, layout), prices, strict=True)
    return max(0, min([wanted, *(spare // price for spare, price in spares if price)]))


def _spare(fitter: Fitter, layout: Layout) -> Sequence[int]:
    ram, *vram = fitter.spare(layout)
    return [max(0, ram - MIB), *(max(0, spare - UNSPENT_BYTES) for spare in vram)]
