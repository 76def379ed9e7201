"""How a model fits a machine: the layout that was chosen, what it takes, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from pintpot.core.placement import Placement
from pintpot.core.step import Footprint
from pintpot.core.units import amount, counted, duration
from pintpot.plan.search.layout import Layout, Route
from pintpot.plan.search.speed import Predictor, Speed


@dataclass(frozen=True)
class MemoryUse:
    """RAM or one GPU, with the context full."""

    name: str
    kind: str  # ram or vram
    available: int
    parts: dict[str, int]  # bytes of weights, kv, state, scratch, and whatever else there is

    @property
    def peak(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Reason:
    setting: str
    choice: str
    why: str


@dataclass(frozen=True)
class Fit:
    choices: Mapping[str, Any]  # the values of the options that it fills in
    layout: Layout
    route: Route
    device: str
    placement: Placement
    threads: int
    cache_ram: int  # MiB, at most, for the prefix cache's tier in RAM
    cache_growth: int  # bytes of that beyond RAM's peak, which other conversations fill
    footprint: Footprint  # over all memories
    memories: tuple[MemoryUse, ...]  # RAM, then each GPU
    reasons: tuple[Reason, ...]
    predictor: Predictor | None = field(compare=False, repr=False)  # if speed can be predicted
    warnings: tuple[str, ...]
    weights_fit: bool  # those in RAM, while the cache is empty at least
    paged_out: int  # bytes of mapped weights that RAM cannot keep beside a full cache
    cpu_moe_without_cache: int  # the least --n-cpu-moe that fits
    repacked: bool = False
    copies_head: bool = False
    has_mtp: bool = False  # whether the model is to be loaded with its MTP layer
    has_vision: bool = False

    @cached_property
    def speed(self) -> Speed | None:
        return self.predictor.predict(self.layout) if self.predictor else None

    @property
    def ctx_size(self) -> int:
        return self.layout.ctx_size

    def headline(self) -> str:
        choices = {reason.setting: reason.choice for reason in self.reasons}
        experts = f", experts {choices['experts']}" if "experts" in choices else ""
        return f"{choices['context']}, {choices['KV cache']} KV, {choices['placement']}{experts}"

    def brief(self) -> str:
        """A few lines, for a server that is starting."""
        memories = [
            f"{memory.name} {amount(memory.peak)} of {amount(memory.available)}"
            for memory in self.memories
            if memory.peak
        ]
        lines = [
            f"Plan: {self.headline()}; {counted(self.layout.parallel, 'request')} at once. "
            "`pintpot plan` says why.",
            f"Memory with the context full: {'; '.join(memories)}.",
        ]
        if self.cache_growth:
            lines[-1] += f" {describe_growth(self.cache_growth)}"
        return "\n".join([*lines, *(describe_speed(self.speed) if self.speed else ())])


def describe_growth(size: int) -> str:
    return f"Other conversations are cached in up to {amount(size)} more of RAM."


def describe_speed(speed: Speed) -> tuple[str, str]:
    empty, full, prefill = (
        f"{rate:,.0f}" if rate >= 10 else f"{rate:.1f}"
        for rate in (speed.decode_empty, speed.decode_full, speed.prefill)
    )
    return (
        f"Predicted decode: {empty} tokens/s with the context empty, {full} with it full.",
        f"Predicted prefill: {prefill} tokens/s at first. A first prompt of "
        f"{speed.first_prompt_tokens:,} tokens takes {duration(speed.first_prompt_seconds)}.",
    )
