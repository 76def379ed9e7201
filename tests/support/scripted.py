"""The real runtime and engine, over a back end that says what the test tells it to."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from pintpot.chat import Tokenizer
from pintpot.formats import Checkpoint
from pintpot.runtime import Runtime
from pintpot.server.app import Server
from pintpot.server.exchange import Service
from pintpot.server.listen import listen, url
from pintpot.settings import Settings
from pintpot.step import Capacity, Span
from tests.support.plans import bare_plan
from tests.support.vocabulary import byte_vocabulary

CONTEXT = 2048
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant\n{% if enable_thinking is not false %}<think>\n{% endif %}"
)


class ScriptedBackend:
    """Gives the script's next token for each output, then the end token. One request at a time."""

    recurrent = False

    def __init__(self, capacity: Capacity) -> None:
        vocabulary = byte_vocabulary()
        self.capacity = capacity
        self.vocab_size = len(vocabulary.tokens) + 3  # with padding rows
        self.tokenizer = Tokenizer(vocabulary, self.vocab_size)
        self.end = vocabulary.eos_ids[0]
        self.say("")

    def say(self, text: str, step_seconds: float = 0.0, error: Exception | None = None) -> None:
        self._script = iter(self.tokenizer.encode(text))
        self._step_seconds = step_seconds
        self._error = error
        self.steps = 0

    def step(self, spans: Sequence[Span]) -> np.ndarray:
        self.steps += 1
        time.sleep(self._step_seconds)
        if self._error:
            raise self._error
        logits = np.zeros((sum(span.outputs for span in spans), self.vocab_size), np.float32)
        logits[:, -1] = 40  # a padding row, which must never be chosen
        for row in logits:
            row[next(self._script, self.end)] = 39
        return logits

    def copy_page(self, source: int, target: int) -> None:
        """Pages hold nothing."""

    def close(self) -> None:
        """There is nothing to free."""


def scripted_runtime(
    architecture: str = "qwen35moe", **sampling: Any
) -> tuple[Runtime, ScriptedBackend]:
    settings = Settings("scripted")
    plan = bare_plan(settings, CONTEXT)
    backend = ScriptedBackend(plan.capacity)
    from_file = {"temperature": 0.9}
    checkpoint = Checkpoint(
        Path("x"), "scripted", architecture, {}, {}, "gguf", byte_vocabulary(), TEMPLATE, from_file
    )
    return Runtime(settings, checkpoint, plan, backend, sampling), backend


@contextmanager
def serving(runtime: Runtime, keep_alive_seconds: float) -> Iterator[str]:
    """Serve on a free loopback port, and give its URL."""
    server = Server(Service(runtime, keep_alive_seconds))
    with listen("127.0.0.1", 0) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url(listener)
        finally:
            server.should_exit = True
            thread.join()
