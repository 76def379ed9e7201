"""Sizes the arenas for some settings, and refuses those that this machine cannot hold."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace

from pintpot.errors import SettingsError
from pintpot.plan.hardware import Hardware, probe
from pintpot.plan.validate import validate
from pintpot.settings import Settings
from pintpot.step import SHORT_SPAN, Capacity, Footprint, pages_for

MIB = 2**20
MAX_SNAPSHOTS = 64
ADVICE_MARGIN = 0.95  # free memory drifts, and a suggested -c must still start a minute later

Measure = Callable[[Capacity, int], Footprint]
"""A back end's arenas, for a capacity and a number of threads."""


@dataclass(frozen=True)
class Plan:
    settings: Settings  # with every choice filled in
    capacity: Capacity
    ctx_size: int
    threads: int
    footprint: Footprint
    warnings: tuple[str, ...] = ()
    weights_fit: bool = True  # while the cache is empty, at least

    @property
    def arena_bytes(self) -> int:
        return self.footprint.total(self.capacity)

    @property
    def parallel(self) -> int:
        return self.settings.parallel

    @property
    def ubatch_size(self) -> int:
        return self.settings.ubatch_size

    @property
    def cache_ram(self) -> int:
        """MiB, at most, for the prefix cache's tier in RAM."""
        return self.settings.cache_ram


def make_plan(
    settings: Settings,
    context_length: int,
    weight_bytes: int,
    measure: Measure,
    hardware: Hardware | None = None,
) -> Plan:
    """Raises SettingsError if a setting is out of range, or the arenas cannot fit."""
    validate(settings)
    hardware = hardware or probe()
    warnings = []
    ctx_size = min(settings.ctx_size or context_length, context_length)
    if ctx_size < (settings.ctx_size or 0):
        warnings.append(
            f"-c {settings.ctx_size} is more than this model was trained for. Using its whole "
            f"context, -c {context_length}, which any one request can fill."
        )
    threads = settings.threads or hardware.cores
    if settings.batch_size:
        settings = replace(settings, ubatch_size=min(settings.ubatch_size, settings.batch_size))
    plan = _size(settings, ctx_size, threads, measure)

    available = hardware.available_ram
    loaded = 0 if settings.mmap else weight_bytes
    if plan.arena_bytes + loaded > available:
        what = "The cache, scratch space and weights" if loaded else "The cache and scratch space"
        needed = plan.arena_bytes + loaded
        raise SettingsError(
            f"Not enough memory. {what} need {_amount(needed)} at -c {ctx_size}, and "
            f"{_amount(available)} is available: {_amount(needed - available)} short. "
            + _advice(settings, plan, measure, available, weight_bytes)
        )

    if (short := plan.arena_bytes + weight_bytes - available) > 0:
        warnings.append(
            f"The weights ({_amount(weight_bytes)}) and a full cache ({_amount(plan.arena_bytes)}) "
            f"exceed the available memory by {_amount(short)}. Once memory is full, weights are "
            "read from disk again, which is slow. A smaller -c or a smaller file avoids that."
        )
    if threads > hardware.cores:
        warnings.append(
            f"-t {threads} is more than the {hardware.cores} physical cores available, "
            "which is usually slower."
        )
    weights_fit = weight_bytes + plan.footprint.scratch_bytes <= available
    return replace(plan, warnings=tuple(warnings), weights_fit=weights_fit)


def _size(settings: Settings, ctx_size: int, threads: int, measure: Measure) -> Plan:
    short_tokens = settings.parallel * SHORT_SPAN
    capacity = Capacity(
        # Each request's last page is part empty, and so is the copy that its snapshot keeps.
        pages=pages_for(ctx_size) + 2 * settings.parallel,
        slots=settings.parallel,
        step_tokens=settings.ubatch_size + short_tokens,
        step_spans=settings.parallel,
        step_outputs=short_tokens,
        key_codec=settings.cache_type_k,
        value_codec=settings.cache_type_v,
    )
    if slot_bytes := measure(capacity, threads).slot_bytes:
        snapshots = min(settings.cache_ram * MIB // slot_bytes, MAX_SNAPSHOTS)
        capacity = replace(capacity, slots=settings.parallel + snapshots)
    chosen = replace(settings, ctx_size=ctx_size, threads=threads)
    return Plan(chosen, capacity, ctx_size, threads, measure(capacity, threads))


def _advice(
    settings: Settings, plan: Plan, measure: Measure, available: int, weight_bytes: int
) -> str:
    budget = int(available * ADVICE_MARGIN) - (0 if settings.mmap else weight_bytes)
    sizes = [*range(1024, plan.ctx_size, 1024), plan.ctx_size]

    def largest(changed: Settings) -> int:
        def arena_bytes(ctx_size: int) -> int:
            return _size(changed, ctx_size, plan.threads, measure).arena_bytes

        fitting = bisect_right(sizes, budget, key=arena_bytes)
        return sizes[fitting - 1] if fitting else 0

    options = []
    if as_set := largest(settings):
        options.append(f"-c {as_set}")
    if (narrow := largest(replace(settings, cache_type_k="q8_0", cache_type_v="q8_0"))) > as_set:
        options.append(f"-c {narrow} -ctk q8_0 -ctv q8_0")
    lean = replace(settings, parallel=1, cache_ram=0, ubatch_size=min(settings.ubatch_size, 128))
    if not options and (ctx_size := largest(lean)):
        options.append(f"-c {ctx_size} -np 1 -ub {lean.ubatch_size} --cache-ram 0")
    if not settings.mmap and plan.arena_bytes <= available:
        options.append("the same settings without --no-mmap")
    if not options:
        drop = "" if settings.mmap else " drop --no-mmap,"
        return f"Close other programs,{drop} or choose a smaller model."
    return f"This would fit: {', or '.join(options)}."


def _amount(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{-(-size // MIB)} MiB"
