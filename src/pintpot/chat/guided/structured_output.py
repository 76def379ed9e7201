"""Structured output: from a request's tools, schema or grammar to its parser and constraint."""

import threading
from dataclasses import replace
from typing import TYPE_CHECKING

from pintpot.chat.formats import ChatFormat
from pintpot.chat.guided.guide import GuideConfig
from pintpot.chat.messages import Conversation
from pintpot.chat.output.parser import ParserConfig
from pintpot.chat.schemas import Schema, mapping
from pintpot.chat.template.template import Prompt
from pintpot.chat.tokenizer.tokenizer import Tokenizer
from pintpot.chat.tools import MAX_NESTING, Tool, read_tools, too_deep
from pintpot.errors import RequestError

if TYPE_CHECKING:
    from pintpot.chat.guided.compiler import GrammarCompiler
    from pintpot.chat.guided.constraint import Constraint


class StructuredOutputManager:
    """Thread-safe. A request that needs no grammar never loads llguidance."""

    def __init__(self, tokenizer: Tokenizer, chat_format: ChatFormat) -> None:
        self._format = chat_format
        self._tokenizer = tokenizer
        self._lock = threading.Lock()
        self._loaded: GrammarCompiler | None = None

    def for_text(self, json_schema: Schema | None, grammar: str) -> "Constraint | None":
        _check_output_format(json_schema, grammar)
        if grammar:
            return self._compiler().from_source(grammar)
        return None if json_schema is None else self._compiler().json(json_schema)

    def for_chat(
        self, conversation: Conversation, prompt: Prompt, json_schema: Schema | None, grammar: str
    ) -> tuple[ParserConfig, GuideConfig]:
        _check_output_format(json_schema, grammar)
        offered = read_tools(conversation.tools)
        allowed = _allowed(conversation, offered)
        required = conversation.tool_choice == "required"
        parallel = conversation.parallel_tool_calls
        if grammar and required:
            raise RequestError("A grammar cannot go with a required tool call. Drop one of them.")
        parser_config = ParserConfig(
            prompt.thinking, format=self._format, may_think=prompt.may_think, in_text=prompt.in_text
        )
        if grammar or not allowed or prompt.in_text:
            answer = self.for_text(json_schema, grammar)
            if offered and not answer:
                answer = self._compiler().no_calls()
            return parser_config, GuideConfig(answer=self._after_prefill(answer, prompt))

        parser_config = replace(parser_config, tools=offered, one_call=not parallel)
        strict = any(tool.strict for tool in allowed)
        binding = required or strict or json_schema is not None or len(allowed) < len(offered)
        if not (binding or self._format.always_enforced):
            return parser_config, GuideConfig()
        compiler = self._compiler()
        answer = compiler.calls(allowed, required, parallel, json_schema, binding)
        # A call in the reasoning has passed no grammar, so the model must write it out again.
        again = binding and not required and (prompt.thinking or prompt.may_think)
        repeat_call = compiler.calls(allowed, True, parallel, None) if again else None
        guide_config = GuideConfig(
            answer=self._after_prefill(answer, prompt), repeat_call=repeat_call
        )
        return replace(parser_config, enforced=True, binding=binding), guide_config

    def _after_prefill(self, answer: "Constraint | None", prompt: Prompt) -> "Constraint | None":
        if answer is None or not prompt.answer_start:
            return answer
        return answer.after(self._tokenizer.encode(prompt.answer_start, special=False))

    def _compiler(self) -> "GrammarCompiler":
        with self._lock:
            if self._loaded is None:
                from pintpot.chat.guided.compiler import GrammarCompiler

                self._loaded = GrammarCompiler(self._tokenizer, self._format)
            return self._loaded


def _allowed(conversation: Conversation, offered: dict[str, Tool]) -> list[Tool]:
    choice, names = conversation.tool_choice, conversation.allowed_tools
    if choice not in ("auto", "none", "required"):
        raise RequestError(f"tool_choice must be auto, none or required, not {choice!r:.40}.")
    for name in names or ():
        if name not in offered:
            raise RequestError(f"tool_choice names {name!r:.80}, which is not among the tools.")
    allowed = [tool for name, tool in offered.items() if names is None or name in names]
    if choice == "required" and not allowed:
        raise RequestError("tool_choice requires a call, but there are no tools. Add one.")
    return [] if choice == "none" else allowed


def _check_output_format(json_schema: object, grammar: object) -> None:
    if not isinstance(grammar, str):
        raise RequestError("grammar must be a string, in GBNF or Lark.")
    if json_schema is None:
        return
    if mapping(json_schema) is not json_schema:
        raise RequestError("A JSON schema must be an object.")
    if too_deep(json_schema):
        raise RequestError(f"The JSON schema is nested more than {MAX_NESTING} levels deep.")
    if grammar:
        raise RequestError("Give a JSON schema or a grammar, not both.")
