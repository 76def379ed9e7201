"""python -m benchmarks.simulated_gpu ARGS: `pintpot serve`, with steps that only sleep."""

import json
import sys
import time
from collections.abc import Sequence
from typing import Any
from unittest import mock

import numpy as np
from numpy.typing import NDArray

from pintpot import backends, cli
from pintpot.chat import Tokenizer
from pintpot.core.step import Backend, Span
from pintpot.loader import open_checkpoint, resolve_model

STEP_SECONDS = 0.004
EDITS = [
    {"line": 12, "text": "for name, count in sorted(totals.items()):"},
    {"line": 13, "text": '    print(f"{name} was seen {count} times")'},
]
ANSWER = (
    "The report lists the names in the order they came, so sort them first.\n</think>\n\n"
    "I will sort the totals before they are printed.\n\n"
    "<tool_call>\n<function=edit>\n<parameter=path>\nsrc/report.py\n</parameter>\n"
    f"<parameter=edits>\n{json.dumps(EDITS)}\n</parameter>\n</function>\n</tool_call><|im_end|>"
)


class ScriptedModel:
    """Says `answer` to one request at a time. Its other logits are noise."""

    def __init__(self, vocab_size: int, answer: Sequence[int]) -> None:
        self._noise = 2 * np.random.default_rng(0).standard_normal((1, vocab_size), np.float32)
        self._logits = self._noise.copy()
        self._answer = answer
        self._said = 0

    def step(self, spans: Sequence[Span]) -> NDArray[np.float32]:
        deadline = time.perf_counter() + STEP_SECONDS
        (span,) = spans
        self._said = self._said + 1 if len(span.tokens) == 1 else 0
        self._logits[:] = self._noise
        self._logits[0, self._answer[self._said % len(self._answer)]] = 40
        time.sleep(max(deadline - time.perf_counter(), 0))
        return self._logits[: span.outputs]


class _SleepingBackend:
    """A real back end, threads and all, but for its steps."""

    def __init__(self, backend: Backend, answer: Sequence[int]) -> None:
        self._backend = backend
        self.step = ScriptedModel(backend.vocab_size, answer).step
        backend.step([Span(np.zeros(1, np.int32), 0, np.zeros(1, np.int32), 0)])  # wakes them

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def main(words: list[str]) -> int:
    vocabulary = open_checkpoint(resolve_model(words[words.index("-m") + 1])).vocabulary
    assert vocabulary
    answer = Tokenizer(vocabulary, len(vocabulary.tokens)).encode(ANSWER)
    create = backends.create_backend
    with mock.patch.object(
        backends,
        "create_backend",
        lambda *args, **more: _SleepingBackend(create(*args, **more), answer),
    ):
        return cli.main(["serve", "--cache-disk", "0", *words])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
