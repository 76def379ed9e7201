"""llguidance, which says what tokens a grammar allows next. Imported when first needed."""

import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import lru_cache
from typing import TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper, grammar_from
from numpy.typing import NDArray

from pintpot.chat.call_grammar import NO_CALLS, CallGrammar, json_rule
from pintpot.chat.schemas import Schema
from pintpot.chat.tokenizer import Tokenizer
from pintpot.chat.tools import Tool
from pintpot.errors import RequestError

log = logging.getLogger(__name__)

# The compiler recurses along references, and would overflow an ordinary stack and end the process.
# No grammar within this size can fill this stack, of which only the part in use takes memory.
MAX_GRAMMAR_CHARACTERS = 1 << 18
_STACK_BYTES = 1 << 30
_STACK_SIZE_LOCK = threading.Lock()
_KEPT = 16
_BYTES = LLTokenizer("byte")  # for trying parts of a grammar, at little cost
_LIMITS = LLParserLimits(verbose_errors=False)
_ALLOWED, _FORBIDDEN = np.float32(0), np.float32(-np.inf)

T = TypeVar("T")


class Constraint:
    """One answer's progress through a grammar. If llguidance gives up, it constrains no more."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher.deep_copy()
        self._failed = False
        self._mask = b""
        self._penalty: NDArray[np.float32] = np.zeros(0, np.float32)

    @property
    def complete(self) -> bool:
        """Whether only the end can follow."""
        return self._matcher.is_stopped() and not self._matcher.is_error()

    def copy(self) -> "Constraint":
        return Constraint(self._matcher)

    def after(self, tokens: list[int]) -> "Constraint":
        """A copy that has taken these tokens, if they fit."""
        copy = self.copy()
        if tokens and copy._matcher.validate_tokens(tokens) == len(tokens):
            copy._matcher.consume_tokens(tokens)
        return copy

    def restrict(self, logits: NDArray[np.float32]) -> None:
        if self._failed:
            return
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            self._failed = True
            reason = self._matcher.get_error().partition("\n")[0]
            log.warning("The rest of an answer is not held to its format: %.200s", reason)
            return
        if mask != self._mask:  # within a string, most tokens have the same one
            bits = np.unpackbits(np.frombuffer(mask, np.uint8), None, len(logits), "little")
            self._mask, self._penalty = mask, np.where(bits.view(bool), _ALLOWED, _FORBIDDEN)
        logits += self._penalty

    def accept(self, token: int) -> None:
        if not self._failed:
            self._matcher.consume_token(token)


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the latest. Safe to share among threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.stop_ids:
            raise RequestError("This model has no end token, so it cannot be held to a format.")
        wrapper = TokenizerWrapper(_Vocabulary(tokenizer))
        self._tokenizer = LLTokenizer(wrapper, eos_token=sorted(tokenizer.stop_ids))
        self._matcher = lru_cache(_KEPT)(self._compile)

    def written(self, grammar: str) -> Constraint:
        """From GBNF or Lark."""
        try:
            if len(grammar) > MAX_GRAMMAR_CHARACTERS:
                raise ValueError(f"it has over {MAX_GRAMMAR_CHARACTERS:,} characters")
            matcher = _on_deep_stack(lambda: self._matcher(grammar_from("grammar", grammar)))
            if matcher.is_error():
                raise ValueError(matcher.get_error().partition("\n")[0])
        except ValueError as error:
            raise RequestError(
                f"The grammar cannot be used ({str(error)[:200]}). Write it in GBNF or Lark."
            ) from None
        return Constraint(matcher)

    def json(self, schema: Schema) -> Constraint:
        return self._best(
            lambda: f"start: {json_rule(schema, _compiles)}",
            lambda: f"start: {json_rule({}, _compiles)}",
        )

    def no_calls(self) -> Constraint:
        return self._best(lambda: NO_CALLS)

    def calls(
        self, tools: Sequence[Tool], required: bool, parallel: bool, instead: Schema | None
    ) -> Constraint:
        """Calls to these tools. Unless they are `required`, text may come, or JSON `instead`."""

        def write(enforce: bool) -> str:
            grammar = CallGrammar(_compiles)
            for tool in tools:
                grammar.add(tool, enforce and (required or tool.strict))
            rule = None if instead is None else json_rule(instead if enforce else {}, _compiles)
            return grammar.text(required, parallel, rule)

        return self._best(lambda: write(True), lambda: write(False))

    def _best(self, *writers: Callable[[], str]) -> Constraint:
        """The first that compiles. If none does, one that constrains nothing."""

        def choose() -> LLMatcher:
            for write in writers:
                if not (matcher := self._matcher(write())).is_error():
                    break
                log.warning("A format is too hard to enforce: %.200r", matcher.get_error())
            return matcher

        return Constraint(_on_deep_stack(choose))

    def _compile(self, grammar: str) -> LLMatcher:
        return _started(self._tokenizer, grammar)


class _Vocabulary:
    """A tokenizer in the shape that llguidance reads. Only control tokens are special."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.tokens = tokenizer.all_bytes()
        self.special_token_ids = sorted(tokenizer.control_ids | tokenizer.stop_ids)
        self.eos_token_id = min(tokenizer.stop_ids)
        self.bos_token_id = None
        self._bytes = {data[0]: i for i, data in enumerate(self.tokens) if len(data) == 1}

    def __call__(self, text: str) -> list[int]:
        tokens = self._tokenizer.encode(text, special=False)
        if b"".join(self.tokens[token] for token in tokens) == text.encode():
            return tokens
        # Normalizing changed the text, which a grammar spells exactly.
        return [self._bytes[byte] for byte in text.encode() if byte in self._bytes]


def _compiles(grammar: str) -> bool:
    return len(grammar) <= MAX_GRAMMAR_CHARACTERS and not _started(_BYTES, grammar).is_error()


def _started(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Some faults show only in the first mask, such as a grammar that nothing fits."""
    grammar = grammar.encode(errors="replace").decode()
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=_LIMITS)
    matcher.compute_bitmask()
    return matcher


def _on_deep_stack(work: Callable[[], T]) -> T:
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    thread = threading.Thread(target=run, name="pintpot-grammar", daemon=True)
    with _STACK_SIZE_LOCK:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            thread.start()
        finally:
            threading.stack_size(usual)
    thread.join()
    return result.result()
