"""llguidance, which says what tokens a grammar allows next. Imported when first needed."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from pintpot.chat.formats import QWEN, ChatFormat
from pintpot.chat.grammar.constraint import Constraint, Digits, Helper
from pintpot.chat.grammar.gbnf_tokens import put_tokens_back, set_tokens_aside
from pintpot.chat.grammar.precheck import TooHardError, Trials, Verdicts, convert
from pintpot.chat.grammar.precheck_process import MAX_ALTERNATIVES
from pintpot.chat.grammar.rules import ANY, text_without
from pintpot.chat.grammar.schema_rules import BOUNDED_SPACE, SchemaRules
from pintpot.chat.schemas import Schema
from pintpot.chat.tokenizer.tokenizer import Tokenizer
from pintpot.chat.tools import Tool
from pintpot.errors import RequestError

log = logging.getLogger(__name__)

_KEPT = 16
_WARNED = 1024
_LIMITS = LLParserLimits(max_items_in_row=MAX_ALTERNATIVES, verbose_errors=False)


class Grammars:
    """Compiles grammars for one vocabulary, and keeps the latest. Safe to share among threads."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat = QWEN) -> None:
        if not tokenizer.stop_ids:
            raise RequestError("This model has no end token, so it cannot be held to a format.")
        self._vocabulary, self._format = tokenizer, chat_format
        wrapper = TokenizerWrapper(vocabulary := _Vocabulary(tokenizer))
        self._digits = Digits(vocabulary.tokens)
        self._warn = lru_cache(_WARNED)(_warn)  # agents send the same tools on every turn
        self._tokenizer = LLTokenizer(wrapper, eos_token=sorted(tokenizer.stop_ids))
        self._verdicts = Verdicts()
        self._helper = Helper()
        self._matcher = lru_cache(_KEPT)(self._compile)
        self._converted = lru_cache(_KEPT)(convert)

    def written(self, grammar: str) -> Constraint:
        """From GBNF or Lark."""
        try:
            plain, rules = set_tokens_aside(grammar, self._vocabulary)
            return self._constraint(put_tokens_back(self._converted(plain), rules), is_json=False)
        except TooHardError as error:
            raise RequestError(
                f"The grammar cannot be used ({error}). Write it in GBNF or Lark."
            ) from None

    def json(self, schema: Schema) -> Constraint:
        return self._best(
            lambda trials: f"start: {self._json_rule(schema, trials)}",
            lambda trials: f"start: {self._json_rule({}, trials)}",
        )

    def no_calls(self) -> Constraint:
        return self._constraint(f"start: TEXT\nTEXT: {text_without(self._format.call_tags)}")

    def calls(
        self,
        tools: Sequence[Tool],
        required: bool,
        parallel: bool,
        instead: Schema | None,
        binding: bool = True,
    ) -> Constraint:
        """Calls to these tools. Unless they are `required`, text may come, or JSON `instead`."""

        def write(trials: Trials, enforce: bool) -> str:
            grammar = self._format.grammar(trials)
            for tool in tools:
                promised = required or tool.strict
                left_out = grammar.add(tool, enforce and (promised or self._format.always_enforced))
                if promised:
                    self._warn(f"the tool {tool.name!r:.80}", frozenset(left_out))
            rule = None if instead is None else self._json_rule(instead if enforce else {}, trials)
            return grammar.text(required, parallel, rule, binding)

        return self._best(partial(write, enforce=True), partial(write, enforce=False))

    def _json_rule(self, schema: Schema, trials: Trials) -> str:
        rules = SchemaRules(trials)
        rule = rules.json(schema, BOUNDED_SPACE)
        self._warn("the answer", frozenset(rules.take_left_out()))
        return rule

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
        return self._constraint(f"start: {ANY}")

    def _constraint(self, grammar: str, is_json: bool = True) -> Constraint:
        """Only for a grammar that has passed its trial, or one of our own."""
        if (matcher := self._matcher(grammar)).is_error():
            raise TooHardError(matcher.get_error().partition("\n")[0][:200])
        return Constraint(matcher, self._helper, self._digits if is_json else None)

    def _compile(self, grammar: str) -> LLMatcher:
        grammar = grammar.encode(errors="replace").decode()
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=_LIMITS)
        matcher.compute_bitmask()  # a whole vocabulary can exhaust the lexer where bytes did not
        return matcher


def _warn(owner: str, keywords: frozenset[str]) -> None:
    if keywords:
        log.warning("In the schema of %s, not enforced: %s", owner, ", ".join(sorted(keywords)))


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
