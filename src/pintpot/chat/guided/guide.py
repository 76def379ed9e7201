"""Guides one answer's sampling: first the reasoning budget, then the answer's constraint."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pintpot.chat.guided.loop_detector import LoopDetector
from pintpot.chat.output.parser import ParserConfig
from pintpot.chat.output.reader import OutputReader
from pintpot.chat.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pintpot.chat.guided.constraint import Constraint


@dataclass(frozen=True)
class GuideConfig:
    """The limits on one request's output. A guide copies the constraints, so they can be reused."""

    budget: int | None = None  # tokens of reasoning
    end_loops: bool = False
    answer: "Constraint | None" = None
    repeat_call: "Constraint | None" = None  # replaces it if reasoning ends in a call


class OutputGuide:
    """The engine's `LogitsProcessor`. With no constraint, it rests once the answer begins."""

    def __init__(
        self, config: GuideConfig, parser_config: ParserConfig, tokenizer: Tokenizer
    ) -> None:
        self._config = config
        self._parser_config = parser_config
        self._tokenizer = tokenizer
        self._stops = sorted(tokenizer.stop_ids)
        self._reader = OutputReader(parser_config)
        self._parser = self._reader.parser
        self._loops = LoopDetector() if config.end_loops else None
        self._reasoning_tokens = 0
        self._forced: deque[int] = deque()
        self._needs_answer = False
        self._constraint: Constraint | None = None
        self._opener: list[int] = []  # a token that may come first, whatever the format says
        if parser_config.thinking:
            self._begin_reasoning()
        else:
            self._begin_answer()
            if not parser_config.in_text:
                self._open_text()
            if parser_config.may_think and config.answer and config.budget != 0:
                tag = tokenizer.encode(parser_config.format.think_open)
                self._opener = tag if len(tag) == 1 else []

    @property
    def resting(self) -> bool:
        is_free = self._parser.thinking or not (self._constraint or self._needs_answer)
        return is_free and not self._forced

    def restrict(self, logits: NDArray[np.float32]) -> None:
        if self._forced:
            _force(logits, self._forced[0])
        elif self._parser.thinking:
            return
        elif self._constraint and self._constraint.complete:
            _force(logits, max(self._stops, key=logits.item))
        else:
            if self._needs_answer:
                logits[self._stops] = -np.inf
            if self._constraint:
                opener = logits[self._opener]
                self._constraint.restrict(logits)
                logits[self._opener] = opener

    def accept(self, token: int) -> int:
        parser, self._opener = self._parser, []
        thinking = parser.thinking
        if (
            thinking
            and token in self._stops
            and (self._parser_config.binding or not parser.holds_calls)
        ):
            self._end_reasoning()  # the model must answer before it stops
            token = self._forced[0]
        if forced := bool(self._forced):
            self._forced.popleft()
        if thinking or self._needs_answer or parser.undecided:
            self._reader.feed(self._tokenizer.token_bytes(token))
        if thinking:
            self._accept_reasoning(token, forced)
        elif parser.thinking:
            self._begin_reasoning()
        else:
            self._needs_answer &= not (parser.answered or parser.holds_calls)
            if self._constraint and not forced:
                self._constraint.accept(token)
        return token

    def _accept_reasoning(self, token: int, forced: bool) -> None:
        if not self._parser.thinking:
            self._begin_answer()
            fmt = self._parser_config.format
            if (self._constraint or fmt.text_open) and not forced:
                self._forced += self._tokenizer.encode(fmt.gap)
            self._open_text()
        elif not forced:
            self._reasoning_tokens += 1
            if self._reasoning_tokens == self._config.budget or (
                self._loops and self._loops.looping(token)
            ):
                self._end_reasoning()
        elif not self._forced:  # the parser took the forced tag for part of an example
            self._end_reasoning()

    def _begin_reasoning(self) -> None:
        self._constraint = None
        if self._config.budget == 0:
            self._end_reasoning()

    def _end_reasoning(self) -> None:
        self._forced += self._tokenizer.encode(self._parser_config.format.end_of_reasoning)
        self._needs_answer = True

    def _open_text(self) -> None:
        """With no tool to call there is only one header to write. Otherwise the grammar has it."""
        config = self._parser_config
        if config.format.text_open and not config.tools:
            self._forced += self._tokenizer.encode(config.format.text_open)

    def _begin_answer(self) -> None:
        config = self._config
        chosen = (config.repeat_call if self._parser.holds_calls else None) or config.answer
        self._constraint = chosen.copy() if chosen else None


def _force(logits: NDArray[np.float32], token: int) -> None:
    logits.fill(-np.inf)
    logits[token] = 0
