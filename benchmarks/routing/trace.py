"""Which experts each token chooses, from a forward pass on the CPU."""

from contextlib import closing
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from benchmarks.compare.engines import BenchError
from pintpot._native import Value
from pintpot.backends.cpu.program import RunningProgram, record
from pintpot.backends.cpu.recorder import CpuRecorder
from pintpot.core.ops import Experts, Floats, Model
from pintpot.core.step import Capacity, Span, pages_for

STEP_TOKENS = 512

Choices = NDArray[np.intp]
"""[tokens, layers, used], the best first. Experts are numbered across the layers."""


def trace(model: Model, tokens: NDArray[np.int32], threads: int) -> Choices:
    with closing(_Routers(model, len(tokens), threads)) as routers:
        starts = range(0, len(tokens), STEP_TOKENS)
        logits = np.concatenate([routers.step(tokens[s : s + STEP_TOKENS], s) for s in starts])
    _, layers, experts = logits.shape
    best = np.argsort(-logits, kind="stable")[..., : routers.used]
    best += experts * np.arange(layers)[:, None]
    return best


class _Routers(RunningProgram):
    def __init__(self, model: Model, tokens: int, threads: int) -> None:
        self._logits: list[Value] = []

        def forward(ops: CpuRecorder) -> Value:
            tap = _Tap(ops)
            x = model.begin(ops)
            for layer in range(len(model.mixers)):
                x = model.advance(cast(Any, tap), x, layer)
            if not tap.logits:
                raise BenchError("This model has no experts.")
            self._logits, self.used = tap.logits, tap.used
            return x

        capacity = Capacity(pages_for(tokens), 1, STEP_TOKENS, 1, STEP_TOKENS)
        super().__init__(*record(forward, capacity, threads), capacity, threads)

    def step(self, tokens: NDArray[np.int32], start: int) -> Floats:
        """The routers' logits, [tokens, layers, experts]."""
        span = Span(tokens, start, np.arange(self.capacity.pages, dtype=np.int32), 0, as_long=True)
        self._run([span], [(0, self._program.size())])
        return np.stack([self._program.rows(each)[: len(tokens)] for each in self._logits], axis=1)


class _Tap:
    """A recorder that also keeps each router's logits, which the kernels do not give out."""

    def __init__(self, ops: CpuRecorder) -> None:
        self._ops, self.used = ops, 0
        self.logits: list[Value] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def outputs(self, x: Value) -> Value:
        """Every row goes on to the last layer's router."""
        return x

    def add_experts(
        self, total: Value, x: Value, experts: Experts, router_input: Value | None = None
    ) -> None:
        (logits,) = self._ops.project(router_input or x, experts.router)
        self.logits.append(self._ops.keep(logits))
        self.used = experts.used
        self._ops.add_experts(total, x, experts, router_input)
