"""llguidance, which says what tokens a grammar allows next. Imported when first needed."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from pintpot.chat.call_grammar import ANY_TEXT, NO_CALLS, CallGrammar, json_rule
from pintpot.chat.constraint import Constraint, Helper
from pintpot.chat.schemas import Schema
from pintpot.chat.tokenizer import Tokenizer
from pintpot.chat.tools import Tool
from pintpot.chat.trial_process import MAX_ALTERNATIVES
from pintpot.chat.trials import TooHardError, Trials, Verdicts, convert
from pintpot.errors import RequestError

log = logging.getLogger(__name__)

_KEPT = 16
_LIMITS = LLParserLimits(max_items_in_row=MAX_ALTERNATIVES, verbose_errors=False)


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the latest. Safe to share among threads."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        if not tokenizer.stop_ids:
            raise RequestError("This model has no end token, so it cannot be held to a format.")
        wrapper = TokenizerWrapper(_Vocabulary(tokenizer))
        self._tokenizer = LLTokenizer(wrapper, eos_token=sorted(tokenizer.stop_ids))
        self._verdicts = Verdicts()
        self._helper = Helper()
        self._matcher = lru_cache(_KEPT)(self._compile)
        self._converted = lru_cache(_KEPT)(convert)

    def written(self, grammar: str) -> Constraint:
        """From GBNF or Lark."""
        try:
            return self._constraint(self._converted(grammar))
        except TooHardError as error:
            raise RequestError(
                f"The grammar cannot be used ({error}). Write it in GBNF or Lark."
            ) from None

    def json(self, schema: Schema) -> Constraint:
        return self._best(
            lambda trials: f"start: {json_rule(schema, trials)}",
            lambda trials: f"start: {json_rule({}, trials)}",
        )

    def no_calls(self) -> Constraint:
        return self._constraint(NO_CALLS)

    def calls(
        self, tools: Sequence[Tool], required: bool, parallel: bool, instead: Schema | None
    ) -> Constraint:
        """Calls to these tools. Unless they are `required`, text may come, or JSON `instead`."""

        def write(trials: Trials, enforce: bool) -> str:
            grammar = CallGrammar(trials)
            for tool in tools:
                grammar.add(tool, enforce and (required or tool.strict))
            rule = None if instead is None else json_rule(instead if enforce else {}, trials)
            return grammar.text(required, parallel, rule)

        return self._best(partial(write, enforce=True), partial(write, enforce=False))

    def _best(self, *writers: Callable[[Trials], str]) -> Constraint:
        """The first that compiles. If none does, one that allows any text."""
        for write in writers:
            try:
                with closing(Trials(self._verdicts)) as trials:
                    if error := trials.error(grammar := write(trials)):
                        raise TooHardError(error)
                return self._constraint(grammar)
            except TooHardError as reason:
                log.warning("A format is too hard to enforce in full: %s", reason)
        return self._constraint(ANY_TEXT)

    def _constraint(self, grammar: str) -> Constraint:
        """Only for a grammar that has passed its trial, or one of our own."""
        if (matcher := self._matcher(grammar)).is_error():
            raise TooHardError(matcher.get_error().partition("\n")[0][:200])
        return Constraint(matcher, self._helper)

    def _compile(self, grammar: str) -> LLMatcher:
        grammar = grammar.encode(errors="replace").decode()
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # a whole vocabulary can exhaust the lexer where bytes did not
        return matcher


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
