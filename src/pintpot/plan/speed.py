"""Predicts how long one decoded token takes: the bytes that it reads, at the rate of whichever is
slower, the memory or the arithmetic."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from pintpot.formats.checkpoint import Tensor
from pintpot.ops import Attention
from pintpot.placement import Card
from pintpot.plan import catalogue
from pintpot.plan.costs import Costs
from pintpot.plan.inventory import Part, size_of
from pintpot.plan.layout import Layout
from pintpot.plan.machine import Machine
from pintpot.plan.units import counted
from pintpot.step import PAGE_TOKENS

TYPICAL_BANDWIDTH = 50e9
"""Of RAM, for making choices: a measured figure would make plans differ from run to run."""

# Measured on one Zen 3 core with AVX2.
CORE_BYTES_PER_SECOND = {"IQ3_S": 4.5e9, "IQ2_S": 3.5e9, "IQ3_XXS": 4.5e9}
OTHER_CORE_BYTES_PER_SECOND = 12e9
CORE_ATTENTION_FLOPS = 55e9
RAM_EFFICIENCY = 0.85
CPU_LAYER_SECONDS = 20e-6

# The GPU kernels' targets, not measurements.
CARD_EFFICIENCY = 0.7
CARD_LAYER_SECONDS = 25e-6
HAND_OVER_SECONDS = 60e-6  # for a layer's experts to go to the CPU and back

# Others' reports on this model and on real text: the share of experts cached, and of hits.
_CACHED, _HITS = (0, 0.066, 0.11, 0.16, 0.33, 1), (0, 0.41, 0.56, 0.65, 0.81, 1)


@dataclass(frozen=True)
class Speed:
    """Predicted tokens a second, for one request."""

    decode_empty: float
    decode_full: float
    basis: str


class Predictor:
    def __init__(self, costs: Costs, machine: Machine, threads: int, bandwidth: float) -> None:
        self._costs, self._machine, self._bandwidth = costs, machine, bandwidth
        self._cores = min(threads, machine.cores)
        layers = costs.inventory.layers
        self._dense_on_cpu = [self._read(layer.dense) for layer in layers]
        self._routed_on_cpu = [self._read(layer.routed) * layer.used_share for layer in layers]
        self._dense = [size_of(layer.dense) for layer in layers]
        self._card_rates = [self._rated(card) * CARD_EFFICIENCY for card in machine.cards]

    def predict(self, layout: Layout) -> Speed:
        empty, full = (round(1 / self.seconds(layout, n), 1) for n in (0, layout.ctx_size))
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
            hits = float(np.interp(cache / in_ram, _CACHED, _HITS)) if in_ram else 1
            used_share = inventory.layers[start].used_share
            read += used_share * (costs.routed(start, end) - in_ram * (1 - hits))
            total += read / self._card_rates[position] + (end - start) * CARD_LAYER_SECONDS
            total += sum(HAND_OVER_SECONDS + self._routed_on_cpu[i] * (1 - hits) for i in moved)
        return total

    def _on_cpu(self, layout: Layout, index: int, tokens: int) -> float:
        layer: Part = self._costs.inventory.layers[index]
        page, slot = self._costs.cache_bytes(layout, index, index + 1)
        mixing = (page * tokens / PAGE_TOKENS + slot) / (self._bandwidth * RAM_EFFICIENCY)
        if isinstance(layer.mixer, Attention):
            flops = 4 * layer.mixer.heads * layer.mixer.head_size * tokens
            mixing = max(mixing, flops / (self._cores * CORE_ATTENTION_FLOPS))
        return self._dense_on_cpu[index] + self._routed_on_cpu[index] + mixing + CPU_LAYER_SECONDS

    def _read(self, tensors: Iterable[Tensor]) -> float:
        def rate(kind: str) -> float:
            arithmetic = CORE_BYTES_PER_SECOND.get(kind, OTHER_CORE_BYTES_PER_SECOND) * self._cores
            return min(arithmetic, self._bandwidth * RAM_EFFICIENCY)

        return sum(tensor.data.nbytes / rate(tensor.type) for tensor in tensors)

    def _is_known(self, card: Card) -> bool:
        return bool(self._machine.bandwidths.get(card.index) or catalogue.look_up(card.name))

    def _rated(self, card: Card) -> float:
        spec = catalogue.look_up(card.name) or catalogue.typical(card.total_bytes)
        return self._machine.bandwidths.get(card.index) or spec.gb_per_second * 1e9
