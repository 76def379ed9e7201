"""One line of reason for each choice in a plan."""

from collections.abc import Iterator

from pintpot.plan.costs import Costs
from pintpot.plan.inventory import size_of
from pintpot.plan.layout import Layout
from pintpot.plan.machine import Machine
from pintpot.plan.options import KV_RANKING, ROOMY_BATCHES
from pintpot.plan.result import Reason
from pintpot.plan.units import MIB, amount, counted
from pintpot.settings import Settings

_TIGHT = "cut down to leave room for the context"


def explain(
    given: Settings, chosen: Settings, layout: Layout, costs: Costs, machine: Machine, paging: bool
) -> tuple[Reason, ...]:
    return (
        _context(given, layout, costs, paging),
        _kv(given, layout, costs),
        *_placement(given, layout, costs, machine),
        *_batches(given, layout, costs),
        Reason(
            "threads",
            str(chosen.threads),
            "set by -t" if given.threads else "one for each physical core; more add no bandwidth",
        ),
        _prefix_cache(given, chosen, layout, costs),
        *_reserved(given, layout, costs),
    )


def _context(given: Settings, layout: Layout, costs: Costs, paging: bool) -> Reason:
    whole = costs.inventory.context_length
    if layout.ctx_size == whole:
        why = "the model's whole context, which any one request can fill"
    elif given.ctx_size:
        why = f"set by -c; the model allows {whole:,}"
    elif paging:
        why = "kept short, because the weights already exceed memory"
    elif given.prefer == "speed" and layout.runs:
        why = f"--prefer speed: more of the model's {whole:,} would push weights off the GPU"
    else:
        why = f"as much of the model's {whole:,} as fits"
    return Reason("context", f"{layout.ctx_size:,} tokens", why)


def _kv(given: Settings, layout: Layout, costs: Costs) -> Reason:
    def size(codecs: tuple[str, str]) -> int:
        page = costs.cache_bytes(layout._replace(codecs=codecs), 0, costs.depth).page
        return page * layout.capacity.pages

    if given.cache_type_k and given.cache_type_v:
        why = "set by -ctk and -ctv"
    elif layout.codecs == KV_RANKING[0]:
        why = "the most exact type, and there is room for it"
    elif given.cache_type_k or given.cache_type_v:
        why = (
            f"{'keys set by -ctk' if given.cache_type_k else 'values set by -ctv'}, the rest to fit"
        )
    else:
        gain = "weights" if layout.runs else "context"
        saved = amount(size(KV_RANKING[0]) - size(layout.codecs))
        why = f"nearly as exact as {KV_RANKING[0][0]}, and leaves {saved} more for {gain}"
    return Reason("KV cache", "/".join(dict.fromkeys(layout.codecs)), why)


def _placement(given: Settings, layout: Layout, costs: Costs, machine: Machine) -> Iterator[Reason]:
    depth, route = costs.depth, layout.route(costs.depth)
    if route == "cpu":
        why = (
            machine.why_no_cards.split(". ")[0].removesuffix(".") or "no card has room for a layer"
        )
        yield Reason("placement", "on the CPU", why)
        return
    used = [position for position, layers in enumerate(layout.runs) if layers]
    where = "the GPU" if len(used) == 1 else f"{len(used)} GPUs"
    if route == "layers":
        why = "set by -ngl" if given.n_gpu_layers else "no more fit beside their keys and values"
        yield Reason("placement", f"{sum(layout.runs)} of {depth} layers on {where}", why)
    else:
        why = "everything fits" if route == "cards" else "a token reads all of their dense weights"
        yield Reason("placement", f"all {depth} layers on {where}", why)
    if len(layout.runs) > 1:
        why = (
            "in proportion to free memory" if len(used) > 1 else "a second card would add no speed"
        )
        why = "set by --tensor-split" if given.tensor_split else why
        why = "set by --split-mode none" if given.split_mode == "none" else why
        yield Reason("split", f"{' + '.join(map(str, layout.runs))} layers", why)
    first = depth - sum(layout.runs)
    if layout.cpu_moe > first:
        share = costs.inventory.layers[0].used_share
        why = f"they do not all fit, and a token reads only {share:.0%} of them"
        why = "set by --n-cpu-moe" if given.n_cpu_moe else why
        yield Reason("experts", f"in RAM for {counted(layout.cpu_moe, 'layer')}", why)
        cache = sum(layout.expert_caches)
        held = cache / costs.routed(first, layout.cpu_moe)
        why = f"spare VRAM holds the {held:.0%} of them used most recently"
        why = why if cache else "no VRAM is left for it"
        why = why if given.expert_cache is None else "set by --expert-cache"
        yield Reason("expert cache", amount(cache), why)


def _batches(given: Settings, layout: Layout, costs: Costs) -> Iterator[Reason]:
    route = layout.route(costs.depth)
    best_ubatch, best_parallel = ROOMY_BATCHES[route][0]
    if given.ubatch_size or layout.ubatch_size == given.batch_size:
        why = "set by -ub" if layout.ubatch_size == given.ubatch_size else "limited by -b"
    elif layout.ubatch_size < min(best_ubatch, layout.ctx_size):
        why = _TIGHT
    elif route == "experts":
        why = "each long step streams the experts from RAM once, so steps are large"
    else:
        why = "larger steps would take memory and hold up other requests, for little speed"
    yield Reason("prompt step", counted(layout.ubatch_size, "token"), why)
    why = "they share one pool of context" if layout.parallel == best_parallel else _TIGHT
    at_once = counted(layout.parallel, "request")
    yield Reason("concurrency", at_once, "set by -np" if given.parallel else why)


def _prefix_cache(given: Settings, chosen: Settings, layout: Layout, costs: Costs) -> Reason:
    recurrent = costs.cache_bytes(layout, 0, costs.depth).slot
    held = [counted(layout.snapshots, "snapshot")] if recurrent else []
    held += [f"{amount(chosen.cache_ram * MIB)} of RAM"] if chosen.cache_ram else []
    why = "from memory left over; a conversation's next turn is not read again"
    if given.cache_ram is not None:
        why = "RAM set by --cache-ram"
    elif not held:
        why = "it keeps earlier requests until their pages are needed"
    return Reason("prefix cache", ", ".join(held) or "in the pool", why)


def _reserved(given: Settings, layout: Layout, costs: Costs) -> Iterator[Reason]:
    if costs.subject.tower_bytes:
        where = "on the GPU" if layout.tower_on_card else "in RAM"
        choice = f"{amount(costs.subject.tower_bytes)} {where}"
        yield Reason("vision tower", choice, "room is kept for it; images are not read yet")
    draft = costs.inventory.draft
    if draft.dense:
        choice = f"{amount(size_of([*draft.dense, *draft.routed]))} and its KV"
        yield Reason("draft layer", choice, "room is kept for it; it is not run yet")
