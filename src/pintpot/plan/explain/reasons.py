"""One line of reason for each choice in a plan, and a warning for each flag that it cannot keep."""

from collections.abc import Iterator, Mapping
from typing import Any

from pintpot.core.step import SHORT_SPAN
from pintpot.core.units import MIB, amount, counted
from pintpot.options.declared import FitOptions, Options, RopeOptions, SpeculationOptions
from pintpot.plan.fit import Reason
from pintpot.plan.hardware.machine import Machine
from pintpot.plan.search import kv_pairs
from pintpot.plan.search.candidates import PREFERRED_BATCHES
from pintpot.plan.search.costs import MemoryCosts
from pintpot.plan.search.layout import Layout
from pintpot.plan.search.ranking import TOLERANCE
from pintpot.plan.search.repacking import Repacking

_TIGHT = "cut down to leave room for the context and the weights"


def explain(
    options: Options,
    choices: Mapping[str, Any],
    layout: Layout,
    costs: MemoryCosts,
    machine: Machine,
    paging: bool,
    repacking: Repacking,
    head_copy: int,
) -> tuple[Reason, ...]:
    given = options.fit
    return (
        _context(given, options.rope, layout, costs, paging),
        _kv(given, layout, costs),
        *_placement(given, layout, costs, machine),
        *_batches(given, layout, costs),
        Reason(
            "threads",
            str(choices["threads"]),
            "set by -t"
            if given.threads
            else "one for each fast physical core; more add no bandwidth",
        ),
        _prefix_cache(given, choices["cache_ram"], layout, costs),
        _speculation(options.speculation, costs),
        *_images(layout, costs),
        *([Reason("weights", "repacked", repacking.why)] if repacking.growth else []),
        *_head(head_copy),
    )


def _head(copy_bytes: int) -> Iterator[Reason]:
    if copy_bytes:
        why = f"a copy of {amount(copy_bytes)} finds the likely tokens; --no-repack does without"
        yield Reason("output head", "in two stages", why)


def warn(
    options: Options, cache_ram: int, layout: Layout, costs: MemoryCosts, machine: Machine
) -> list[str]:
    given, drafts = options.fit, options.speculation
    warnings = list(kv_pairs.warnings(layout.codecs, costs.inventory.head_sizes))
    if layout.ctx_size < (given.ctx_size or 0):
        reach = "reaches with its RoPE scaled" if options.rope.is_scaled else "was trained for"
        warnings.append(
            f"-c {given.ctx_size} is more than this model {reach}. Using its whole "
            f"context, -c {layout.ctx_size}, which any one request can fill."
        )
    if (
        drafts.spec_type == "mtp"
        and not costs.inventory.draft.mixer
        and drafts.spec_draft_n_max != 0
    ):
        warnings.append(
            "--spec-type mtp: this model's file has no MTP layer, so drafts come from n-grams "
            "when they pay. Files that have one usually say MTP in their name."
        )
    if 0 < (drafts.spec_draft_n_max or 0) < min(drafts.spec_draft_n_min, SHORT_SPAN - 1):
        warnings.append(
            "--spec-draft-n-min is more than --spec-draft-n-max, so no draft is long enough to "
            "be checked. Lower it."
        )
    if (given.threads or 0) > machine.cores:
        warnings.append(
            f"-t {given.threads} is more than the {machine.cores} physical cores available, "
            "which is usually slower."
        )
    if cache_ram < (given.cache_ram or 0):
        warnings.append(
            f"--cache-ram {given.cache_ram} is more than the context leaves free. "
            f"Using {cache_ram}; a smaller -c would leave more."
        )
    if machine.gpus and not layout.gpu_layers:
        gpus = [machine.gpus[given.main_gpu]] if given.split_mode == "none" else machine.gpus
        most = max(gpu.free_bytes for gpu in gpus)
        warnings.append(
            f"Running on the CPU. With {amount(most)} free, the GPU cannot take a layer of this "
            "plan. Close what else is using it, or lower -c."
        )
    if not machine.gpus and (idle := _gpu_flags(options)):
        warnings.append(f"With no GPU in use, these do nothing: {', '.join(idle)}.")
    if layout.gpu_layers and given.n_cpu_moe and not costs.inventory.has_experts:
        warnings.append("--n-cpu-moe does nothing, because this model has no experts.")
    if layout.gpu_layers and given.expert_cache and not any(layout.expert_caches):
        warnings.append("--expert-cache does nothing, because no GPU has experts in RAM.")
    if layout.gpu_layers and given.tensor_split and given.split_mode == "none":
        warnings.append("--tensor-split does nothing with --split-mode none.")
    return warnings


def _gpu_flags(options: Options) -> list[str]:
    given = options.fit
    values = {
        "--n-gpu-layers (-ngl)": given.n_gpu_layers,
        "--n-cpu-moe (--cpu-moe, -ot)": given.n_cpu_moe,
        "--expert-cache": given.expert_cache,
        "--tensor-split (-ts)": given.tensor_split,
        "--split-mode (-sm)": given.split_mode == "none",
        "--main-gpu (-mg)": given.main_gpu,
        "--gpu-memory-utilization": options.hardware.gpu_memory_utilization,
        "--no-mmproj-offload": given.no_mmproj_offload,
    }
    return [flag for flag, value in values.items() if value]


def _context(
    given: FitOptions, rope: RopeOptions, layout: Layout, costs: MemoryCosts, paging: bool
) -> Reason:
    whole, is_dense = costs.inventory.context_length, not costs.inventory.has_experts
    if rope.is_scaled:
        scaling = "YaRN" if rope.rope_scaling == "yarn" else "RoPE scaling"
        why = f"{scaling} by {rope.rope_scale:g} allows {whole:,}"
    elif layout.ctx_size == whole:
        why = "the model's whole context; any one request can fill it"
    elif given.ctx_size:
        why = f"set by -c; the model allows {whole:,}"
    elif paging:
        why = "kept short, because the weights already exceed memory"
    elif given.prefer == "speed" and layout.gpu_layers:
        why = f"--prefer speed: more of the model's {whole:,} would push weights off the GPU"
    elif given.prefer == "auto" and is_dense and layout.route(costs.depth) == "gpus":
        why = f"as much of the model's {whole:,} as fits on the GPU; -c sets more, but is slower"
    else:
        why = f"as much of the model's {whole:,} as fits"
    return Reason("context", f"{layout.ctx_size:,} tokens", why)


def _kv(given: FitOptions, layout: Layout, costs: MemoryCosts) -> Reason:
    def size(codecs: tuple[str, str]) -> int:
        page = costs.cache_bytes(layout._replace(codecs=codecs), 0, costs.depth).page
        return page * layout.capacity.pages

    if given.cache_type_k and given.cache_type_v:
        why = "set by -ctk and -ctv"
    elif layout.codecs == kv_pairs.EXACT:
        why = f"the most exact type, and within {TOLERANCE:.0%} of 8 bits' speed at the start"
        why = "the most exact type, as --prefer quality asks" if given.prefer == "quality" else why
    elif given.cache_type_k or given.cache_type_v:
        why = (
            f"{'keys set by -ctk' if given.cache_type_k else 'values set by -ctv'}, the rest to fit"
        )
    else:
        saved = amount(size(kv_pairs.EXACT) - size(layout.codecs))
        why = f"the best that fits this context, and {saved} smaller than f16"
        if kv_pairs.divergence(layout.codecs) <= kv_pairs.NEARLY_EXACT:
            why = f"nearly as exact as f16, whose {saved} more would cost speed or context"
    return Reason("KV cache", "/".join(dict.fromkeys(layout.codecs)), why)


def _placement(
    given: FitOptions, layout: Layout, costs: MemoryCosts, machine: Machine
) -> Iterator[Reason]:
    depth, route = costs.depth, layout.route(costs.depth)
    if route == "cpu":
        why = machine.why_no_gpus.split(". ")[0].removesuffix(".") or "no GPU has room for a layer"
        yield Reason("placement", "on the CPU", why)
        return
    used = [position for position, layers in enumerate(layout.gpu_layers) if layers]
    where = "the GPU" if len(used) == 1 else f"{len(used)} GPUs"
    if route == "layers":
        why = "set by -ngl" if given.n_gpu_layers else "no more fit beside their keys and values"
        yield Reason("placement", f"{sum(layout.gpu_layers)} of {depth} layers on {where}", why)
    else:
        why = (
            "everything fits"
            if route == "gpus"
            else "attention and the dense weights are most of the work"
        )
        yield Reason("placement", f"all {depth} layers on {where}", why)
    if len(layout.gpu_layers) > 1:
        why = "as each GPU has room" if len(used) > 1 else "more GPUs would add no speed"
        why = "set by --tensor-split" if given.tensor_split else why
        why = "set by --split-mode none" if given.split_mode == "none" else why
        yield Reason("split", f"{' + '.join(map(str, layout.gpu_layers))} layers", why)
    first = depth - sum(layout.gpu_layers)
    if layout.cpu_moe > first:
        share = costs.inventory.layers[0].used_share
        why = f"they do not all fit, and a token reads only {share:.0%} of them"
        why = "set by --n-cpu-moe" if given.n_cpu_moe else why
        yield Reason("experts", f"in RAM for {counted(layout.cpu_moe, 'layer')}", why)
        cache = sum(layout.expert_caches)
        empty, full = (costs.cached_share(layout, tokens) for tokens in (0, layout.ctx_size))
        why = f"spare VRAM holds the most used {full:.0%} of them"
        why = why if cache else "no VRAM is left for it"
        why = why if given.expert_cache is None else "set by --expert-cache"
        if round(100 * empty) > round(100 * full):
            why += f"; with the KV cache's unfilled pages, up to {empty:.0%}"
        yield Reason("expert cache", amount(cache), why)


def _batches(given: FitOptions, layout: Layout, costs: MemoryCosts) -> Iterator[Reason]:
    route = layout.route(costs.depth)
    best_ubatch, best_parallel = PREFERRED_BATCHES[route][0]
    if given.ubatch_size or layout.ubatch_size == given.batch_size:
        why = "set by -ub" if layout.ubatch_size == given.ubatch_size else "limited by -b"
    elif layout.ubatch_size < min(best_ubatch, layout.ctx_size):
        why = _TIGHT
    elif route == "experts":
        why = "large, since each step streams the experts from RAM"
    else:
        why = "more would hold up other requests, for little speed"
    yield Reason("prompt step", counted(layout.ubatch_size, "token"), why)
    why = "they share one pool of context" if layout.parallel == best_parallel else _TIGHT
    at_once = counted(layout.parallel, "request")
    why = "set by -np" if given.parallel else why
    if layout.full_contexts > 1:
        why += f"; the pool holds {layout.full_contexts} full contexts"
    yield Reason("concurrency", at_once, why)


def _prefix_cache(given: FitOptions, cache_ram: int, layout: Layout, costs: MemoryCosts) -> Reason:
    recurrent = costs.cache_bytes(layout, 0, costs.depth).slot
    held = [counted(layout.snapshots, "snapshot")] if layout.snapshots else []
    held += [f"{amount(cache_ram * MIB)} of RAM"] if cache_ram else []
    why = "spare memory, so that earlier turns are not read again"
    if given.cache_ram == cache_ram:
        why = "RAM set by --cache-ram"
    elif not held:
        why = "no memory is left for it" if recurrent else "it keeps what the pool has room for"
    return Reason("prefix cache", ", ".join(held) or "the pool only", why)


def _speculation(given: SpeculationOptions, costs: MemoryCosts) -> Reason:
    if given.spec_type == "none" or given.spec_draft_n_max == 0:
        flag = "--spec-type" if given.spec_type == "none" else "--spec-draft-n-max"
        return Reason("speculation", "none", f"set by {flag}")
    if given.spec_type == "ngram":
        return Reason("speculation", "n-grams", "set by --spec-type")
    if costs.inventory.draft.mixer is None:
        why = "the file has no MTP layer"
        if costs.profile.with_mtp:
            why = "the MTP layer needs memory that this plan uses; --spec-type mtp takes it"
        return Reason("speculation", "n-grams", why)
    if given.spec_type == "mtp":
        return Reason("speculation", "MTP", "set by --spec-type")
    return Reason("speculation", "MTP and n-grams", "each drafts only while that pays")


def _images(layout: Layout, costs: MemoryCosts) -> Iterator[Reason]:
    if costs.profile.encoder:
        peak = costs.encoder(layout)
        choice = f"{amount(peak.vram)} on the GPU" if peak.vram else f"{amount(peak.ram)} in RAM"
        why = f"its peak, with an image of {peak.image_tokens:,} tokens"
        yield Reason("vision encoder", choice, why if peak.image_tokens else "its weights")
