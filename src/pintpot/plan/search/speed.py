"""Predicts how long a step takes: its bytes at the memory's rate, and its products at the
processor's."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from pintpot.core.kv_codecs import CODECS
from pintpot.core.ops import Attention, DeltaNet
from pintpot.core.placement import Gpu
from pintpot.core.step import PAGE_TOKENS
from pintpot.core.tensor import Tensor, size_of
from pintpot.core.units import GIB, counted
from pintpot.formats.quants import IQ3_S_NIBBLES, QUANT_TYPES
from pintpot.plan.hardware import catalogue
from pintpot.plan.hardware.machine import Machine
from pintpot.plan.hardware.rates import ZEN3_MULTIPLY_RATE
from pintpot.plan.inventory import ModelPart, weights_in
from pintpot.plan.search import routing
from pintpot.plan.search.costs import MemoryCosts
from pintpot.plan.search.kv_pairs import Pair
from pintpot.plan.search.layout import Layout

FIRST_PROMPT_TOKENS = 30_000  # about what a coding agent opens with

# Measured on one Zen 3 core with AVX2, in billions a second. Other cores are scaled from it.
# Weights, for one token, from the core's own cache:
# fmt: off
CORE_RATES = {
    "F32": 10.0, "F16": 17.7, "BF16": 16.7, "Q4_0": 24.5, "Q4_1": 22.9, "Q5_0": 18.8, "Q5_1": 17.3,
    "Q8_0": 27.1, "Q2_K": 24.8, "Q3_K": 21.0, "Q4_K": 28.3, "Q5_K": 22.8, "Q6_K": 22.7,
    "IQ1_S": 8.2, "IQ1_M": 6.1, "IQ2_XXS": 8.8, "IQ2_XS": 8.3, "IQ2_S": 11.2, "IQ3_XXS": 9.9,
    "IQ3_S": 11.1, "IQ4_NL": 21.8, "IQ4_XS": 22.9, "MXFP4": 19.9,
    "TQ4_1S": 27.5, "TQ3_1S": 18.8, "NVFP4": 18.7, "FP8": 11.8, "Q2_0": 20.3,
}
# fmt: on
# Products, for a prompt's tokens:
CORE_FLOAT_RATE, CORE_FLOAT_ATTENTION_RATE, CORE_DELTA_NET_RATE = 40.0, 36.0, 21.0
# The same in integers, for matrices and for attention. AVX-512's were measured on Ice Lake and
# scaled to Zen 3, and the other sets with a dot product borrow them. NEON attends in floats.
CORE_INTEGER_RATES = {
    **dict.fromkeys(("avx512", "avx_vnni"), (86.0, 64.0)),
    **dict.fromkeys(("neon", "neon_i8mm"), (86.0, CORE_FLOAT_ATTENTION_RATE)),
    **dict.fromkeys(("avx2", "portable"), (62.0, 52.0)),
}
# Cached keys and values, however few the queries that share them:
CORE_CACHE_RATE = 5.8
CPU_LAYER_SECONDS = 80e-6
UNPACKING = 2  # a prompt's step unpacks a weight in this many times what decode takes to use it
_FLOAT_TYPES = ("F32", "F16", "BF16")

# The GPU kernels' targets, not measurements.
GPU_EFFICIENCY = 0.7  # of the rated bandwidth
GPU_MATRIX_EFFICIENCY, GPU_ATTENTION_EFFICIENCY = 0.25, 0.5  # of the tensor cores' rate
GPU_LAYER_SECONDS = 25e-6
NEXT_GPU_SECONDS = 30e-6
OFFLOAD_SECONDS = 60e-6  # for a layer's experts to go to the CPU and back
BUS_RATE = 24e9  # PCIe 4.0 with 16 lanes. Most GPUs of 8 GB have half as many
UNPINNED_RATE = 8e9  # the driver first copies such RAM, with one thread


@dataclass(frozen=True)
class Speed:
    """Predicted for one request. Rates are tokens a second."""

    decode_empty: float
    decode_full: float
    prefill: float  # of one step, with the context empty
    first_prompt_tokens: int
    first_prompt_seconds: float
    basis: str


class _CpuSeconds(NamedTuple):
    """Of one layer's matrices."""

    dense: float  # to read them once
    routed: float  # to read every expert once
    prompt_token: float  # to multiply one more token of a prompt


class Predictor:
    def __init__(
        self,
        costs: MemoryCosts,
        machine: Machine,
        threads: int,
        bandwidth: float,
        multiply_rate: float = ZEN3_MULTIPLY_RATE,
        repacked: bool = False,
        head_copy: int = 0,
    ) -> None:
        self._repacked = repacked
        self._costs, self._machine, self._bandwidth = costs, machine, bandwidth
        self._cores = min(threads, machine.cores)
        self._billion = 1e9 * self._cores * multiply_rate / ZEN3_MULTIPLY_RATE
        self._integer_rate, self._attention_rate = CORE_INTEGER_RATES[machine.instruction_set]
        self._layers = layers = costs.inventory.layers
        self._used_share = max(layer.used_share for layer in layers)
        self._on_cpu = [self._cpu_seconds(layer) for layer in layers]
        self._head_on_cpu = self._read(costs.inventory.head.dense)
        if head_copy:
            products = weights_in(costs.inventory.head.dense)
            self._head_on_cpu = self._work(head_copy, products / CORE_RATES["Q4_K"])
        self._dense = [size_of(layer.dense) for layer in layers]
        self._products = [sum(n for _, n in layer.prompt_products()) for layer in layers]
        self._gpu_rates = [self._rated(gpu) * GPU_EFFICIENCY for gpu in machine.gpus]

    def predict(self, layout: Layout) -> Speed:
        step = min(layout.ubatch_size, layout.ctx_size)
        prompt = min(FIRST_PROMPT_TOKENS, layout.ctx_size)
        return Speed(
            decode_empty=_rounded(1 / self.decode_seconds(layout, 0)),
            decode_full=_rounded(1 / self.decode_seconds(layout, layout.ctx_size)),
            prefill=_rounded(step / self.prefill_seconds(layout, 0, step)),
            first_prompt_tokens=prompt,
            first_prompt_seconds=_rounded(self.prefill_seconds(layout, 0, prompt)),
            basis=self._basis(layout),
        )

    def decode_seconds(self, layout: Layout, depth: int) -> float:
        """For one token, after this many."""
        return self._step(layout, depth, 1)

    def prefill_seconds(self, layout: Layout, depth: int, tokens: int) -> float:
        """A step's time is linear in its depth, so the whole steps cost as their mean does."""
        size = layout.ubatch_size
        steps, rest = divmod(tokens, size)
        total = steps * self._step(layout, depth + (steps - 1) * size / 2, size) if steps else 0
        return total + (self._step(layout, depth + tokens - rest, rest) if rest else 0)

    def cached_share(self, layout: Layout, depth: int) -> float:
        """Of the experts that the GPUs' layers have in RAM."""
        return self._costs.cached_share(layout, depth)

    def _step(self, layout: Layout, depth: float, rows: int) -> float:
        first = self._costs.depth - sum(layout.gpu_layers)
        touched = routing.touched_share(rows, self._used_share) if self._used_share else 0
        total = sum(self._cpu_layer(layout, i, depth, rows, touched) for i in range(first))
        if not layout.gpu_layers:
            return total + self._head_on_cpu
        layer_ranges = list(layout.layer_ranges(self._costs.depth))
        total += (len(layer_ranges) - 1) * NEXT_GPU_SECONDS
        return total + sum(
            self._gpu_layers(layout, span, depth, rows, touched) for span in layer_ranges
        )

    def _cpu_layer(
        self, layout: Layout, index: int, depth: float, rows: int, touched: float
    ) -> float:
        mixer, seconds = self._layers[index].mixer, self._on_cpu[index]
        page, slot = self._costs.cache_bytes(layout, index, index + 1)
        mixing = _mixing_products(mixer, depth, rows) / self._mixing_rate(
            mixer, layout.codecs, rows
        )
        if isinstance(mixer, Attention):
            seen = min(depth, mixer.window or depth)
            mixing = max(mixing, 2 * mixer.kv_heads * mixer.head_size * seen / CORE_CACHE_RATE)
        total = CPU_LAYER_SECONDS + self._work(page * depth / PAGE_TOKENS + slot, mixing)
        if self._layers[index].before_outputs is not None:
            touched = self._used_share
        weights = (seconds.dense + touched * seconds.routed) * (UNPACKING if rows > 1 else 1)
        return total + weights + (rows - 1) * seconds.prompt_token

    def _gpu_layers(
        self, layout: Layout, span: tuple[int, int, int], depth: float, rows: int, touched: float
    ) -> float:
        from pintpot.backends.gpu.moe_offload.buffers import HOST_ROWS

        (position, start, end), costs = span, self._costs
        gpu, moved = self._machine.gpus[position], range(start, min(end, layout.cpu_moe))
        in_ram = costs.routed(start, moved.stop)
        is_streamed = rows > HOST_ROWS
        misses = 0.0
        if in_ram and not is_streamed:
            cached = costs.expert_cache_bytes(layout, span, depth) / in_ram
            misses = 1 - routing.hit_rate(cached, self._used_share)

        page, slot = costs.cache_bytes(layout, start, end)
        read = sum(self._dense[start:end]) + page * depth / PAGE_TOKENS + 2 * slot
        read += size_of(costs.inventory.head.dense) if end == costs.depth else 0
        read += touched * (costs.routed(start, end) - in_ram * misses)
        total = read / self._gpu_rates[position] + (end - start) * GPU_LAYER_SECONDS
        if rows > 1:
            mixing = sum(_mixing_products(x.mixer, depth, rows) for x in self._layers[start:end])
            products = rows * sum(self._products[start:end]) / GPU_MATRIX_EFFICIENCY
            total += (products + mixing / GPU_ATTENTION_EFFICIENCY) / catalogue.tensor_rate(gpu)
        if is_streamed:  # the GPU computes while the bus copies
            bus = BUS_RATE if gpu.total_bytes > 8 * GIB else BUS_RATE / 2
            return max(total, in_ram / (bus if gpu.can_pin(in_ram) else UNPINNED_RATE))
        for index in moved:
            products = (rows - 1) * self._used_share * weights_in(self._layers[index].routed)
            on_cpu = touched * self._on_cpu[index].routed
            on_cpu += products / self._integer_rate / self._billion
            total += OFFLOAD_SECONDS + misses * on_cpu
        return total

    def _cpu_seconds(self, layer: ModelPart) -> _CpuSeconds:
        products = sum(
            count / (CORE_FLOAT_RATE if tensor.type in _FLOAT_TYPES else self._integer_rate)
            for tensor, count in layer.prompt_products()
        )
        return _CpuSeconds(
            self._read(layer.dense), self._read(layer.routed), products / self._billion
        )

    def _read(self, tensors: Iterable[Tensor]) -> float:
        total = 0.0
        for tensor in tensors:
            size, rate = float(tensor.data.nbytes), CORE_RATES[tensor.type]
            if self._repacked and tensor.type == "IQ3_S":
                size *= IQ3_S_NIBBLES.block_bytes / QUANT_TYPES["IQ3_S"].block_bytes
                rate = CORE_RATES["Q4_K"]
            total += self._work(size, math.prod(tensor.shape) / rate)
        return total

    def _mixing_rate(self, mixer: Attention | DeltaNet | None, codecs: Pair, rows: int) -> float:
        if not isinstance(mixer, Attention):
            return CORE_DELTA_NET_RATE
        # A prompt's step rounds an f16 cache to integers.
        integers = sum(CODECS[x].family != "float" or (x == "f16" and rows > 1) for x in codecs)
        return 2 / (integers / self._attention_rate + (2 - integers) / CORE_FLOAT_ATTENTION_RATE)

    def _work(self, size: float, core_nanoseconds: float) -> float:
        """Reading and arithmetic overlap, but not perfectly."""
        return math.cbrt((size / self._bandwidth) ** 3 + (core_nanoseconds / self._billion) ** 3)

    def _basis(self, layout: Layout) -> str:
        bases = []
        if layout.gpu_layers:
            first = next(position for position, *_ in layout.layer_ranges(self._costs.depth))
            gpu = self._machine.gpus[first]
            model = "RAM" if gpu.unified else catalogue.typical(gpu.total_bytes).name
            like = "" if self._is_known(gpu) else f" ({model})"
            bases.append(f"{GPU_EFFICIENCY:.0%} of a rated {self._rated(gpu) / 1e9:.0f} GB/s{like}")
        if layout.cpu_moe or sum(layout.gpu_layers) < self._costs.depth:
            ram = f"RAM that reads at {self._bandwidth / 1e9:.0f} GB/s"
            bases.append(f"this machine's {counted(self._cores, 'core')} and {ram}")
        return ", and ".join(bases)

    def _is_known(self, gpu: Gpu) -> bool:
        return bool(self._machine.bandwidths.get(gpu.index) or catalogue.look_up(gpu.name))

    def _rated(self, gpu: Gpu) -> float:
        if gpu.unified and not self._is_known(gpu):
            return self._bandwidth
        return self._machine.bandwidths.get(gpu.index) or catalogue.spec_of(gpu).gb_per_second * 1e9


def _mixing_products(mixer: Attention | DeltaNet | None, depth: float, rows: int) -> float:
    if isinstance(mixer, Attention):
        seen = min(depth + (rows + 1) / 2, mixer.window or math.inf)
        return 2 * mixer.heads * mixer.head_size * rows * seen
    if isinstance(mixer, DeltaNet):  # the state is written once and read twice
        return 3 * mixer.value_heads * mixer.head_size**2 * rows
    return 0


def _rounded(figure: float) -> float:
    return float(f"{figure:.3g}")
