"""The real runtime and engine, over a back end that says what the test tells it to."""

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from gguf import TokenType

from pintpot.chat import Tokenizer
from pintpot.core.step import EMBEDDED, PAGE_TOKENS, Capacity, Span
from pintpot.formats.checkpoint import Checkpoint, Vocabulary
from pintpot.formats.mapped_file import FileWatcher
from pintpot.options import Options
from pintpot.runtime import Loaded, Runtime
from pintpot.runtime.catalog import OneModel
from pintpot.runtime.switcher import Switcher
from pintpot.server.app import Server
from pintpot.server.http.listen import listen, url
from pintpot.server.serving import ServerState
from pintpot.vision import ImageReader, PreparedImage, TokenRange
from tests.support.model_files.vocabulary import byte_vocabulary
from tests.support.plans import bare_plan
from tools.standin import TEMPLATE

CONTEXT = 2048


def call_text(name: str, /, **arguments: Any) -> str:
    """A call as Qwen3.6 writes it."""
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


class ScriptedBackend:
    """Gives each request its script's next token for each output, then the end token."""

    recurrent = uses_top_k = lends_pages = False
    rare_tokens = None
    snapshot_alignment = slot_bytes = 0
    page_bytes = 4 * PAGE_TOKENS
    state_format = "scripted"

    def __init__(self, capacity: Capacity, vocabulary: Vocabulary) -> None:
        self.capacity = capacity
        self.vocab_size = len(vocabulary.tokens) + 3  # with padding rows
        self.tokenizer = Tokenizer(vocabulary, self.vocab_size)
        self.end = vocabulary.eos_ids[0]
        self._pages = np.zeros((capacity.pages, PAGE_TOKENS), np.int32)  # they hold token ids
        self._pixel = self.tokenizer.encode("#")[0]  # how `prompts` shows an embedding
        self.say("")

    def say(self, text: str, step_seconds: float = 0.0, error: Exception | None = None) -> None:
        self.respond(lambda prompt: text, step_seconds, error)

    def respond(
        self,
        reply: Callable[[str], str],
        step_seconds: float = 0.0,
        error: Exception | None = None,
    ) -> None:
        """`reply` gets each prompt's text. With thinking on, its answer starts as reasoning."""
        self._reply = reply
        self._step_seconds = step_seconds
        self._error = error
        self._scripts: dict[int, _Script] = {}  # by slot
        self.steps = 0
        self.prompts: deque[str] = deque(maxlen=256)

    def step(self, spans: Sequence[Span]) -> np.ndarray:
        self.steps += 1
        time.sleep(self._step_seconds)
        if self._error:
            raise self._error
        for span in spans:
            places = span.start + np.arange(len(span.tokens))
            ids = np.where(span.tokens == EMBEDDED, self._pixel, span.tokens)
            self._pages[span.pages[places // PAGE_TOKENS], places % PAGE_TOKENS] = ids
        tokens = [token for span in spans if span.outputs for token in self._next_tokens(span)]
        logits = np.zeros((len(tokens), self.vocab_size), np.float32)
        logits[:, -1] = 40  # a padding row, which must never be chosen
        logits[np.arange(len(tokens)), tokens] = 39
        return logits

    def rewind(self, slot: int, tokens: int) -> None:
        """There is no recurrent state."""

    def copy_page(self, source: int, target: int) -> None:
        self._pages[target] = self._pages[source]

    def export_page(self, page: int, out: np.ndarray) -> None:
        out[:] = self._pages[page].view(np.uint8)

    def import_page(self, page: int, data: np.ndarray) -> None:
        self._pages[page] = data.view(np.int32)

    def close(self) -> None:
        """There is nothing to free."""

    def _next_tokens(self, span: Span) -> list[int]:
        end = span.start + len(span.tokens)
        script = self._scripts.get(span.slot)
        if not (script and span.outputs == len(span.tokens) and span.start in script.next_starts):
            first = end - span.outputs + 1
            prompt = self.tokenizer.decode(self._pages[span.pages].ravel()[:first].tolist())
            self.prompts.append(prompt)
            script = _Script(first, self.tokenizer.encode(self._reply(prompt)), range(0))
        places = range(end - span.outputs + 1, end + 1)
        self._scripts[span.slot] = script._replace(next_starts=places)
        said = script.tokens[places.start - script.start : places.stop - script.start]
        return said + [self.end] * (span.outputs - len(said))


class _Script(NamedTuple):
    start: int  # the index of its first token
    tokens: list[int]
    next_starts: range  # where the same answer can go on, as more or fewer drafts are accepted


class ScriptedEncoder:
    """Reads images as a real one does. Each embedding is its image's mean colour."""

    def __init__(self) -> None:
        self.reader = ImageReader(TokenRange(1, 64), 32)
        self.colours: list[tuple[int, ...]] = []  # of each image that it has encoded

    def encode(self, image: PreparedImage) -> np.ndarray:
        colour = image.pixels().mean((0, 1)).round()
        self.colours.append(tuple(map(int, colour)))
        return np.tile(colour.astype(np.float32), (image.tokens, 1))

    def encode_in_parts(self, image: PreparedImage) -> Iterator[np.ndarray | None]:
        yield None
        yield self.encode(image)

    def close(self) -> None:
        """There is nothing to free."""


def vision_vocabulary() -> Vocabulary:
    """With the image tokens, which here are not even control tokens."""
    base, added = byte_vocabulary(), ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
    kinds = np.append(base.kinds, [TokenType.USER_DEFINED] * len(added))
    return replace(base, tokens=[*base.tokens, *added], kinds=kinds)


def scripted_runtime(
    architecture: str = "qwen35moe",
    *,
    context: int = CONTEXT,
    template: str = TEMPLATE,
    vocabulary: Vocabulary | None = None,
    settings: Mapping[str, Any] | None = None,
    encoder: ScriptedEncoder | None = None,
    **sampling: Any,
) -> tuple[Runtime, ScriptedBackend]:
    """`settings` are fields of `Options`. By default each byte is a token."""
    options = Options.of("scripted", **{"spec_type": "none", **(settings or {})})
    vocabulary = vocabulary or (vision_vocabulary() if encoder else byte_vocabulary())
    plan = bare_plan(options, context)
    backend = ScriptedBackend(plan.backend.capacity, vocabulary)
    from_file = {"temperature": 0.9}
    checkpoint = Checkpoint(
        Path("x"), "scripted", architecture, {}, {}, "gguf", vocabulary, template, from_file
    )
    return Runtime(
        Loaded(checkpoint, None, plan, backend, FileWatcher(), encoder), sampling
    ), backend


@contextmanager
def serving(
    runtime: Runtime | Switcher, keep_alive_seconds: float, **options: Any
) -> Iterator[str]:
    """Serve on a free loopback port, and give its URL. `options` are those of `ServerState`."""
    models = runtime if isinstance(runtime, Switcher) else Switcher(OneModel(runtime), runtime)
    server = Server(ServerState(models, keep_alive_seconds, **options))
    with ExitStack() as stack, listen("127.0.0.1", 0) as listener:
        if models is not runtime:  # the caller's to close
            stack.callback(mock.patch.object(runtime, "close")(lambda _: models.close()))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url(listener)
        finally:
            server.stop()
            thread.join()
