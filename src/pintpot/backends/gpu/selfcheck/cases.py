"""Each case takes the same steps of a one-layer model on a GPU and on the CPU."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from pintpot.backends.cpu import CpuBackend
from pintpot.backends.gpu.commands import Kernel
from pintpot.backends.gpu.executor.backend import GpuBackend
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.platform import Platform
from pintpot.backends.gpu.executor.stage_plan import StagePlan, plan_stages
from pintpot.backends.gpu.selfcheck.models import LayerSlice, RandomWeights, random_models
from pintpot.core.candidates import GUESS, Rules, Selection
from pintpot.core.kv_codecs import CODECS
from pintpot.core.ops import Attention, Floats, Model
from pintpot.core.placement import Gpu, Placement, Share
from pintpot.core.step import Capacity, Span, pages_for
from pintpot.core.tensor import Tensor, materialized, size_of
from pintpot.core.trace import LayerTrace, trace_layers, trace_mtp

MIN_ROWS = 5
"""A near tie may send a token to another expert on each side, so one row proves nothing."""

COARSE_CODEC_ERROR = 1e-4
"""Quantised weights give the two sides slightly different keys, which a codec that errs by more
than this rounds far apart. Such a codec is checked by itself, on weights that are floats."""

_EXACT = "f16", "f16"


@dataclass(frozen=True)
class CheckCase:
    name: str
    model: Model
    placement: Placement
    counts: tuple[int, ...]  # tokens in each size of step
    codecs: tuple[str, str]

    @property
    def capacity(self) -> Capacity:
        pages, most = pages_for(sum(self.counts) + MIN_ROWS * len(self.counts)), max(self.counts)
        return Capacity(pages, 1, most, 1, min(most, 8), *self.codecs)

    def spans(self) -> Iterator[Span]:
        random, start, capacity = np.random.default_rng(0), 0, self.capacity
        vocabulary = min(self.model.vocab_size, 256)
        pages = np.arange(capacity.pages, dtype=np.int32)[::-1].copy()
        for count in self.counts:
            for _ in range(-(-MIN_ROWS // count)):
                tokens = random.integers(vocabulary, size=count, dtype=np.int32)
                yield Span(tokens, start, pages, 0, min(count, capacity.step_outputs))
                start += count

    def shapes(self) -> set[StepShape]:
        return {StepShape.of([span], self.capacity) for span in self.spans()}

    def kernels(self, platform: Platform) -> set[Kernel]:
        (plan,) = plan_stages(self.model, self.capacity, self.placement, platform)
        return plan.kernels(self.shapes())

    def logits(self, backend: GpuBackend | CpuBackend, span: Span) -> Floats:
        return backend.step([span])

    def error(self, platform: Platform, threads: int) -> float:
        errors: dict[int, list[float]] = {count: [] for count in self.counts}
        model, capacity = self.model, self.capacity
        plans = plan_stages(model, capacity, self.placement, platform)
        with (
            materialized(_matrices(model)),
            closing(GpuBackend(model, capacity, plans, platform, threads, pin=False)) as gpu,
            closing(CpuBackend(model, capacity, threads)) as cpu,
        ):
            for span in self.spans():
                found, expected = self.logits(gpu, span), self.logits(cpu, span)
                rows = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
                errors[len(span.tokens)] += np.nan_to_num(rows, nan=np.inf).tolist()
        return max(float(np.median(rows)) for rows in errors.values())


class MtpCheckCase(CheckCase):
    """Steps of one token, each followed by a pass through the MTP layer."""

    def shapes(self) -> set[StepShape]:
        return super().shapes() | {StepShape.of_draft(1, full_vocab=False)}

    def logits(self, backend: GpuBackend | CpuBackend, span: Span) -> Floats:
        backend.step([span])
        again = replace(span, start=span.start + 1)
        previous = backend.last_hidden(span.slot)[None]
        _, logits = backend.mtp_forward([again], previous, full_vocab=False)
        return logits


class SamplingCheckCase(CheckCase):
    """A step that samples, and one that follows it, against the same GPU's whole logits."""

    def kernels(self, platform: Platform) -> set[Kernel]:
        (plan,) = plan_stages(self.model, self.capacity, self.placement, platform)
        return plan.kernels([*self.shapes(), *(plan.sampling.shapes() if plan.sampling else ())])

    def error(self, platform: Platform, threads: int) -> float:
        model, capacity, span = self.model, self.capacity, next(self.spans())
        plans, count = plan_stages(model, capacity, self.placement, platform), 4
        biased, bias = np.array([1], np.int32), np.array([200], np.float32)  # so it is the guess
        rules = Rules(model.vocab_size, biased, bias, 1, 0, 20, count, 1, 1, 0, 1)
        spans = [span, replace(span, tokens=biased, start=1)]
        with (
            materialized(_matrices(model)),
            closing(GpuBackend(model, capacity, plans, platform, threads, pin=False)) as gpu,
        ):
            follows = bool(gpu.enable_overlap())
            steps = [gpu.queue([span], [Selection(rules, [], 1, 0.5)])]
            if follows:
                unknown = replace(span, start=1)
                steps.append(gpu.queue([unknown], [Selection(rules, [GUESS], 1, 0.5)], follows))
            errors, outputs = [], [wait()[0] for wait in steps]
            for penalty, best, each in zip((0, 20), outputs, spans, strict=False):
                (logits,) = gpu.step([each])
                logits[biased] += bias - penalty
                if best.guess != biased[0] or not all(0 <= i < len(logits) for i in best.ids):
                    return np.inf
                spread = np.linalg.norm(np.sort(logits)[-count:-1])
                for expected in np.sort(logits)[::-1][:count], logits[best.ids]:
                    errors.append(np.linalg.norm(best.logits - expected) / spread)
        return float(np.nan_to_num(errors, nan=np.inf).max())


def _ram_experts_case(gpu: Gpu) -> CheckCase:
    make = RandomWeights()
    model = make.model(make.attention(1, 1, 32, gated=True), "Q4_0")
    return CheckCase("experts in RAM", model, Placement((Share(gpu, 1),), 1), (1,), _EXACT)


def random_cases(gpu: Gpu, samples: bool = True) -> Iterator[CheckCase]:
    counts, attention = (80, 1), RandomWeights().attention(8, 1, 256, gated=True)
    for codec in CODECS:
        yield _cache_case(gpu, attention, counts, (codec, codec))
    for name, model in random_models():
        yield CheckCase(name, model, Placement((Share(gpu, 1),)), counts, _EXACT)
    yield _ram_experts_case(gpu)
    if samples:
        make = RandomWeights()
        model = make.model(make.attention(1, 1, 32, gated=False), "Q8_0")
        yield SamplingCheckCase("sampling", model, Placement((Share(gpu, 1),)), (1,), _EXACT)


def model_cases(plan: StagePlan) -> Iterator[CheckCase]:
    model, gpu, layout, layers = plan.model, plan.gpu, plan.layout, trace_layers(plan.model)
    sizes = {min(size, layout.capacity.step_tokens) for size in plan.kernel_set.step_sizes}
    counts = tuple(sorted(sizes, reverse=True))
    codecs = layout.capacity.key_codec, layout.capacity.value_codec
    attention = next((mixer for mixer in layout.state if isinstance(mixer, Attention)), None)
    if attention and max(CODECS[codec].error for codec in codecs) > COARSE_CODEC_ERROR:
        yield _cache_case(gpu, attention, counts, codecs)
        codecs = _EXACT
    for layer in plan.distinct_layers:
        in_ram = layout.offload_of(layers[layer].experts) is not None
        cache = size_of(layers[layer].tensors) // 2
        placement = Placement((Share(gpu, 1, cache),), cpu_moe_layers=int(in_ram))
        sliced = LayerSlice(model, layer)
        yield CheckCase(f"layer {layer}", sliced, placement, counts, codecs)
        if sliced.mtp:
            yield MtpCheckCase("the MTP layer", sliced, placement, (1,), codecs)
        if plan.sampling and layer == plan.distinct_layers[-1]:
            yield SamplingCheckCase("sampling", sliced, placement, (1,), codecs)


def _cache_case(
    gpu: Gpu, like: Attention, counts: tuple[int, ...], codecs: tuple[str, str]
) -> CheckCase:
    make = RandomWeights()
    model = make.model(make.attention(like.heads, like.kv_heads, like.head_size, like.gated))
    name = f"attention with the {'/'.join(codecs)} cache"
    return CheckCase(name, model, Placement((Share(gpu, 1),)), counts, codecs)


def _matrices(model: Model) -> list[Tensor]:
    """The CPU's side needs even those that are otherwise only on the GPU."""
    trace, head = LayerTrace(), [model.mtp.head] if model.mtp else []
    model.forward(trace)
    return [*trace.tensors, *trace_mtp(model).tensors, *head]
