"""Predicts how long one decoded token takes: its bytes at the memory's rate, and on the CPU
its arithmetic at the cores' rate too."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pintpot.formats.checkpoint import Tensor
from pintpot.ops import Attention
from pintpot.placement import Card
from pintpot.plan import catalogue, routing
from pintpot.plan.costs import Costs
from pintpot.plan.inventory import Part, size_of
from pintpot.plan.layout import Layout
from pintpot.plan.machine import Machine
from pintpot.plan.units import counted
from pintpot.step import PAGE_TOKENS

TYPICAL_BANDWIDTH = 50e9
"""Of RAM, for making choices: a measured figure would make plans differ from run to run."""

# Measured on one Zen 3 core with AVX2: billions of weights a second, from its own cache.
# fmt: off
CORE_RATES = {
    "F32": 10.0, "F16": 17.7, "BF16": 16.7, "Q4_0": 24.5, "Q4_1": 22.9, "Q5_0": 18.8, "Q5_1": 17.3,
    "Q8_0": 27.1, "Q2_K": 24.8, "Q3_K": 21.0, "Q4_K": 28.3, "Q5_K": 22.8, "Q6_K": 22.7,
    "IQ1_S": 8.2, "IQ1_M": 6.1, "IQ2_XXS": 8.8, "IQ2_XS": 8.3, "IQ2_S": 11.2, "IQ3_XXS": 9.9,
    "IQ3_S": 11.1, "IQ4_NL": 21.8, "IQ4_XS": 22.9, "MXFP4": 13.0,
    "TQ4_1S": 27.5, "TQ3_1S": 18.8, "NVFP4": 18.7, "FP8": 11.8,
}
# fmt: on
CORE_ATTENTION_FLOPS = 60e9
CPU_LAYER_SECONDS = 20e-6

# The GPU kernels' targets, not measurements.
CARD_EFFICIENCY = 0.7
CARD_LAYER_SECONDS = 25e-6
HAND_OVER_SECONDS = 60e-6  # for a layer's experts to go to the CPU and back


@dataclass(frozen=True)
class Speed:
    """Predicted tokens a second, for one request."""

    decode_empty: float
    decode_full: float
    basis: str

    def at(self, filled: float) -> float:
        """With this share of the context in use."""
        return 1 / ((1 - filled) / self.decode_empty + filled / self.decode_full)


class Predictor:
    def __init__(
        self, costs: Costs, machine: Machine, threads: int, bandwidth: float, repacked: bool = False
    ) -> None:
        self._repacked = repacked
        self._costs, self._machine, self._bandwidth = costs, machine, bandwidth
        self._cores = min(threads, machine.cores)
        layers = costs.inventory.layers
        self._dense_on_cpu = [self._read(layer.dense) for layer in layers]
        self._routed_on_cpu = [self._read(layer.routed) * layer.used_share for layer in layers]
        self._dense = [size_of(layer.dense) for layer in layers]
        self._card_rates = [self._rated(card) * CARD_EFFICIENCY for card in machine.cards]

    def predict(self, layout: Layout) -> Speed:
        empty, full = (float(f"{1 / self.seconds(layout, n):.3g}") for n in (0, layout.ctx_size))
        bases = []
        if layout.runs:
            first = next(position for position, *_ in layout.spans(self._costs.depth))
            card = self._machine.cards[first]
            like = "" if self._is_known(card) else f" ({catalogue.typical(card.total_bytes).name})"
            bases.append(
                f"{CARD_EFFICIENCY:.0%} of a rated {self._rated(card) / 1e9:.0f} GB/s{like}"
            )
        if layout.cpu_moe or sum(layout.runs) < self._costs.depth:
            ram = f"RAM that reads at {self._bandwidth / 1e9:.0f} GB/s"
            bases.append(f"this machine's {counted(self._cores, 'core')} and {ram}")
        return Speed(empty, full, ", and ".join(bases))

    def seconds(self, layout: Layout, tokens: int) -> float:
        """For one token, after this many."""
        costs, inventory = self._costs, self._costs.inventory
        total = sum(self._on_cpu(layout, i, tokens) for i in range(costs.depth - sum(layout.runs)))
        if not layout.runs:
            return total + self._read(inventory.head.dense)
        for position, start, end in layout.spans(costs.depth):
            page, slot = costs.cache_bytes(layout, start, end)
            read = sum(self._dense[start:end]) + page * tokens / PAGE_TOKENS + 2 * slot
            read += size_of(inventory.head.dense) if end == costs.depth else 0
            moved = range(start, min(end, layout.cpu_moe))
            cache = layout.expert_caches[position] if layout.expert_caches else 0
            in_ram = costs.routed(start, max(start, moved.stop))
            used_share = inventory.layers[start].used_share
            hits = routing.hit_rate(cache / in_ram, used_share) if in_ram else 1
            read += used_share * (costs.routed(start, end) - in_ram * (1 - hits))
            total += read / self._card_rates[position] + (end - start) * CARD_LAYER_SECONDS
            total += sum(HAND_OVER_SECONDS + self._routed_on_cpu[i] * (1 - hits) for i in moved)
        return total

    def _on_cpu(self, layout: Layout, index: int, tokens: int) -> float:
        layer: Part = self._costs.inventory.layers[index]
        page, slot = self._costs.cache_bytes(layout, index, index + 1)
        flops = 0
        if isinstance(layer.mixer, Attention):
            flops = 4 * layer.mixer.heads * layer.mixer.head_size * tokens
        mixing = self._work(page * tokens / PAGE_TOKENS + slot, flops / CORE_ATTENTION_FLOPS)
        return self._dense_on_cpu[index] + self._routed_on_cpu[index] + mixing + CPU_LAYER_SECONDS

    def _read(self, tensors: Iterable[Tensor]) -> float:
        return sum(
            self._work(tensor.data.nbytes, math.prod(tensor.shape) / self._rate(tensor) / 1e9)
            for tensor in tensors
        )

    def _rate(self, tensor: Tensor) -> float:
        return CORE_RATES["Q4_K" if self._repacked and tensor.type == "IQ3_S" else tensor.type]

    def _work(self, size: float, core_seconds: float) -> float:
        """Reading and arithmetic overlap, but not perfectly."""
        return math.hypot(size / self._bandwidth, core_seconds / self._cores)

    def _is_known(self, card: Card) -> bool:
        return bool(self._machine.bandwidths.get(card.index) or catalogue.look_up(card.name))

    def _rated(self, card: Card) -> float:
        spec = catalogue.look_up(card.name) or catalogue.typical(card.total_bytes)
        return self._machine.bandwidths.get(card.index) or spec.gb_per_second * 1e9
