"""A trial takes the same steps of a one-layer model on a GPU and on the CPU."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np

from pintpot.backends.cpu import CpuBackend
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.executor.backend import GpuBackend
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.commands import Kernel
from pintpot.backends.gpu.executor.memory_plan import Blueprint, draw
from pintpot.backends.gpu.executor.survey import LayerSurvey, survey, survey_drafter
from pintpot.backends.gpu.selfcheck.test_models import Excerpt, Maker, specimens
from pintpot.core.kv_codecs import CODECS
from pintpot.core.ops import Attention, Floats, Model
from pintpot.core.placement import Gpu, Placement, Share
from pintpot.core.step import Capacity, Span, pages_for
from pintpot.core.tensor import Tensor, filled

LEAST_ROWS = 5
"""A near tie may send a token to another expert on each side, so one row proves nothing."""

COARSE_CODEC_ERROR = 1e-4
"""Quantised weights give the two sides slightly different keys, which a codec that errs by more
than this rounds far apart. Such a codec is tried by itself, on weights that are floats."""

_EXACT = "f16", "f16"


@dataclass(frozen=True)
class Trial:
    name: str
    model: Model
    placement: Placement
    counts: tuple[int, ...]  # tokens in each size of step
    codecs: tuple[str, str]

    @property
    def capacity(self) -> Capacity:
        pages, most = pages_for(sum(self.counts) + LEAST_ROWS * len(self.counts)), max(self.counts)
        return Capacity(pages, 1, most, 1, min(most, 8), *self.codecs)

    def spans(self) -> Iterator[Span]:
        random, start, capacity = np.random.default_rng(0), 0, self.capacity
        pages = np.arange(capacity.pages, dtype=np.int32)[::-1].copy()
        for count in self.counts:
            for _ in range(-(-LEAST_ROWS // count)):
                tokens = random.integers(
                    min(self.model.vocab_size, 256), size=count, dtype=np.int32
                )
                yield Span(tokens, start, pages, 0, min(count, capacity.step_outputs))
                start += count

    def shapes(self) -> set[StepShape]:
        return {StepShape.of([span], self.capacity) for span in self.spans()}

    def kernels(self, gpu: Gpu) -> set[Kernel]:
        (blueprint,) = draw(self.model, self.capacity, self.placement, [Tiling.of(gpu)])
        return blueprint.kernels(self.shapes())

    def logits(self, backend: GpuBackend | CpuBackend, span: Span) -> Floats:
        return backend.step([span])

    def error(self, device: str, threads: int) -> float:
        errors: dict[int, list[float]] = {count: [] for count in self.counts}
        model, capacity = self.model, self.capacity
        with (
            filled(_matrices(model)),
            closing(
                GpuBackend(
                    model, capacity, self.placement, threads, device, pin=False, checked=False
                )
            ) as gpu,
            closing(CpuBackend(model, capacity, threads)) as cpu,
        ):
            for span in self.spans():
                found, expected = self.logits(gpu, span), self.logits(cpu, span)
                rows = np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)
                errors[len(span.tokens)] += np.nan_to_num(rows, nan=np.inf).tolist()
        return max(float(np.median(rows)) for rows in errors.values())


class DraftTrial(Trial):
    """Steps of one token, each followed by the MTP layer's guess."""

    def shapes(self) -> set[StepShape]:
        return super().shapes() | {StepShape.of_draft(1, wide=False)}

    def logits(self, backend: GpuBackend | CpuBackend, span: Span) -> Floats:
        backend.step([span])
        again = replace(span, start=span.start + 1)
        _, logits = backend.guess([again], backend.carried(span.slot)[None], wide=False)
        return logits


def specimen_trials(gpu: Gpu) -> Iterator[Trial]:
    counts, attention = (80, 1), Maker().attention(8, 1, 256, gated=True)
    for codec in CODECS:
        yield _cache_trial(gpu, attention, counts, (codec, codec))
    for name, specimen in specimens():
        yield Trial(name, specimen, Placement((Share(gpu, 1),)), counts, _EXACT)


def model_trials(gpu: Gpu, blueprint: Blueprint) -> Iterator[Trial]:
    model, has, layers = blueprint.model, blueprint.resources, survey(blueprint.model)
    sizes = has.tiling.lift_from + 8, 100, 20, 8, 4, 2, 1
    counts = tuple(sorted({min(size, has.capacity.step_tokens) for size in sizes}, reverse=True))
    codecs = has.capacity.key_codec, has.capacity.value_codec
    attention = next((mixer for mixer in has.state if isinstance(mixer, Attention)), None)
    if attention and max(CODECS[codec].error for codec in codecs) > COARSE_CODEC_ERROR:
        yield _cache_trial(gpu, attention, counts, codecs)
        codecs = _EXACT
    for layer in blueprint.distinct_layers:
        in_ram = has.offload is not None and layers[layer].experts in has.offload.numbers
        cache = sum(tensor.data.nbytes for tensor in layers[layer].tensors) // 2
        placement = Placement((Share(gpu, 1, cache),), cpu_moe_layers=int(in_ram))
        excerpt = Excerpt(model, layer)
        yield Trial(f"layer {layer}", excerpt, placement, counts, codecs)
        if excerpt.mtp:
            yield DraftTrial("the MTP layer", excerpt, placement, (1,), codecs)


def _cache_trial(
    gpu: Gpu, like: Attention, counts: tuple[int, ...], codecs: tuple[str, str]
) -> Trial:
    make = Maker()
    model = make.specimen(make.attention(like.heads, like.kv_heads, like.head_size, like.gated))
    name = f"attention with the {'/'.join(codecs)} cache"
    return Trial(name, model, Placement((Share(gpu, 1),)), counts, codecs)


def _matrices(model: Model) -> list[Tensor]:
    """The CPU's side needs even those that are otherwise only on the GPU."""
    notes = LayerSurvey()
    model.forward(notes)
    return [
        *notes.tensors,
        *survey_drafter(model).tensors,
        *([model.mtp.head] if model.mtp else []),
    ]
