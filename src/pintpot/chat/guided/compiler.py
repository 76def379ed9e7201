"""Compiles grammars into constraints. It loads llguidance, so it is imported on first use."""

import logging
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import lru_cache, partial

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from pintpot.chat.formats import QWEN, ChatFormat
from pintpot.chat.grammar.rules import ANY, text_without
from pintpot.chat.grammar.schema_rules import BOUNDED_SPACE, SchemaRules
from pintpot.chat.grammar.validator import GrammarError, GrammarValidator, ValidationCache, convert
from pintpot.chat.grammar.validator_process import MAX_ALTERNATIVES
from pintpot.chat.guided.constraint import Constraint, DigitLimiter, MaskThread
from pintpot.chat.guided.gbnf_tokens import extract_tokens, restore_tokens
from pintpot.chat.schemas import Schema
from pintpot.chat.surrogates import encodable
from pintpot.chat.tokenizer.tokenizer import Tokenizer
from pintpot.chat.tools import Tool
from pintpot.errors import RequestError

log = logging.getLogger(__name__)

_CACHED_GRAMMARS = 16
_CACHED_WARNINGS = 1024
_LIMITS = LLParserLimits(max_items_in_row=MAX_ALTERNATIVES, verbose_errors=False)


class GrammarCompiler:
    """Compiles grammars for one vocabulary, and caches the latest. Thread-safe."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat = QWEN) -> None:
        if not tokenizer.stop_ids:
            raise RequestError("This model has no end token, so it cannot be held to a format.")
        self._vocabulary, self._format = tokenizer, chat_format
        wrapper = TokenizerWrapper(vocabulary := _Vocabulary(tokenizer))
        self._digits = DigitLimiter(vocabulary.tokens)
        self._warn = lru_cache(_CACHED_WARNINGS)(_warn)  # agents send the same tools on every turn
        self._tokenizer = LLTokenizer(wrapper, eos_token=sorted(tokenizer.stop_ids))
        self._validation_cache = ValidationCache()
        self._mask_thread = MaskThread()
        self._matcher = lru_cache(_CACHED_GRAMMARS)(self._compile)
        self._converted = lru_cache(_CACHED_GRAMMARS)(convert)

    def from_source(self, grammar: str) -> Constraint:
        """From a user's grammar, in GBNF or Lark."""
        try:
            plain, rules = extract_tokens(grammar, self._vocabulary)
            return self._constraint(restore_tokens(self._converted(plain), rules), is_json=False)
        except GrammarError as error:
            raise RequestError(
                f"The grammar cannot be used ({error}). Write it in GBNF or Lark."
            ) from None

    def json(self, schema: Schema) -> Constraint:
        return self._first_valid(
            lambda validator: f"start: {self._json_rule(schema, validator)}",
            lambda validator: f"start: {self._json_rule({}, validator)}",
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

        def write(validator: GrammarValidator, enforce: bool) -> str:
            grammar = self._format.grammar(validator)
            for tool in tools:
                promised = required or tool.strict
                left_out = grammar.add(tool, enforce and (promised or self._format.always_enforced))
                if promised:
                    self._warn(f"the tool {tool.name!r:.80}", frozenset(left_out))
            rule = (
                None if instead is None else self._json_rule(instead if enforce else {}, validator)
            )
            return grammar.text(required, parallel, rule, binding)

        return self._first_valid(partial(write, enforce=True), partial(write, enforce=False))

    def _json_rule(self, schema: Schema, validator: GrammarValidator) -> str:
        rules = SchemaRules(validator)
        rule = rules.json(schema, BOUNDED_SPACE)
        self._warn("the answer", frozenset(rules.take_left_out()))
        return rule

    def _first_valid(self, *writers: Callable[[GrammarValidator], str]) -> Constraint:
        """From the first grammar that compiles. If none does, it allows any text."""
        for write in writers:
            try:
                with closing(GrammarValidator(self._validation_cache)) as validator:
                    if error := validator.error(grammar := write(validator)):
                        raise GrammarError(error)
                return self._constraint(grammar)
            except GrammarError as reason:
                log.warning("A format is too hard to enforce in full: %s", reason)
        return self._constraint(f"start: {ANY}")

    def _constraint(self, grammar: str, is_json: bool = True) -> Constraint:
        """Only for a grammar that has been validated, or a fixed one of our own."""
        if (matcher := self._matcher(grammar)).is_error():
            raise GrammarError(matcher.get_error().partition("\n")[0][:200])
        return Constraint(matcher, self._mask_thread, self._digits if is_json else None)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokenizer, encodable(grammar), log_level=0, limits=_LIMITS)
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
