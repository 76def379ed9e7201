"""Times what the back end's Python does for each step of a model that is whole on one GPU."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import cast
from unittest import mock

import numpy as np

from benchmarks.gpu.null_device import Cost, NullDevice
from benchmarks.gpu.step_counts import CAPACITY, Case
from pintpot.backends.gpu import CUDA, GpuBackend
from pintpot.backends.gpu.device import Device
from pintpot.backends.gpu.executor.stage_plan import StagePlan
from pintpot.core.candidates import Rules, Selection
from pintpot.core.step import Span, pages_for

DEPTH, REPEATS = 8192, 50


def measure(plan: StagePlan, cases: Iterable[Case]) -> list[Cost]:
    """The median for each case, with Qwen3.6's default sampling."""
    device, model, costs = NullDevice(), plan.model, []
    platform = replace(CUDA, open=lambda _: cast(Device, device))
    with mock.patch.object(plan.layout.weights, "uploads", lambda _: ()):
        backend = GpuBackend(model, CAPACITY, [plan], platform, 1)
    no_biases = np.empty(0, np.int32), np.empty(0, np.float32)
    rules = Rules(model.vocab_size, *no_biases, 1, 0, 1.5, 20, 20, 0.95, 0, 1)
    selection = Selection(rules, range(256), 64, 0.5)

    def step(spans: list[Span]) -> None:
        backend.queue(spans, [selection] * len(spans))()

    with closing(backend):
        for case in cases:
            spans = [_span(case, slot) for slot in range(len(case.spans))]
            each = [device.cost(step, spans) for _ in range(REPEATS)]
            costs.append(Cost(*np.median(each, axis=0).tolist()))
    return costs


def _span(case: Case, slot: int) -> Span:
    count = case.spans[slot]
    length = pages_for(DEPTH + count)
    pages = np.arange(slot * length, (slot + 1) * length, dtype=np.int32)
    return Span(np.zeros(count, np.int32), DEPTH, pages, slot, case.outputs // len(case.spans))
