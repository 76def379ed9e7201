"""Steers one answer's tokens: ends reasoning that runs too long, then holds it to its format."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pintpot.chat.loops import LoopDetector
from pintpot.chat.output import OutputReader
from pintpot.chat.parser import ParserConfig
from pintpot.chat.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pintpot.chat.grammar.constraint import Constraint


@dataclass(frozen=True)
class Rules:
    """What one request's output is held to. Steering changes nothing in them."""

    budget: int | None = None  # tokens of reasoning
    end_loops: bool = False
    answer: "Constraint | None" = None
    after_draft: "Constraint | None" = None  # in its place, if the reasoning ended in a call


class Steering:
    """An engine's `Guide`. With no format, it rests once the answer has begun."""

    def __init__(self, rules: Rules, reading: ParserConfig, tokenizer: Tokenizer) -> None:
        self._rules = rules
        self._reading = reading
        self._tokenizer = tokenizer
        self._stops = sorted(tokenizer.stop_ids)
        self._reader = OutputReader(reading)
        self._parser = self._reader.parser
        self._loops = LoopDetector() if rules.end_loops else None
        self._spent = 0
        self._forced: deque[int] = deque()
        self._owes_answer = False
        self._constraint: Constraint | None = None
        self._opener: list[int] = []  # a token that may come first, whatever the format says
        if reading.thinking:
            self._begin_reasoning()
        else:
            self._begin_answer()
            if reading.may_think and rules.answer and rules.budget != 0:
                tag = tokenizer.encode(reading.format.think_open)
                self._opener = tag if len(tag) == 1 else []

    def restrict(self, logits: NDArray[np.float32]) -> None:
        if self._forced:
            _force(logits, self._forced[0])
        elif self._parser.thinking:
            return
        elif self._constraint and self._constraint.complete:
            _force(logits, max(self._stops, key=logits.item))
        else:
            if self._owes_answer:
                logits[self._stops] = -np.inf
            if self._constraint:
                opener = logits[self._opener]
                self._constraint.restrict(logits)
                logits[self._opener] = opener

    def accept(self, token: int) -> int:
        parser, self._opener = self._parser, []
        thinking = parser.thinking
        if thinking and token in self._stops and (self._reading.binding or not parser.holds_calls):
            self._end_reasoning()  # a wish to stop becomes a wish to answer
            token = self._forced[0]
        if forced := bool(self._forced):
            self._forced.popleft()
        if thinking or self._owes_answer or parser.undecided:
            self._reader.feed(self._tokenizer.token_bytes(token))
        if thinking:
            self._follow_reasoning(token, forced)
        elif parser.thinking:
            self._begin_reasoning()
        else:
            self._owes_answer &= not (parser.answered or parser.holds_calls)
            if self._constraint and not forced:
                self._constraint.accept(token)
        return token

    def _follow_reasoning(self, token: int, forced: bool) -> None:
        if not self._parser.thinking:
            self._begin_answer()
            if self._constraint and not forced:
                self._forced += self._tokenizer.encode("\n\n")
        elif not forced:
            self._spent += 1
            if self._spent == self._rules.budget or (self._loops and self._loops.looping(token)):
                self._end_reasoning()
        elif not self._forced:  # the tag passed for the end of an example
            self._end_reasoning()

    def _begin_reasoning(self) -> None:
        self._constraint = None
        if self._rules.budget == 0:
            self._end_reasoning()

    def _end_reasoning(self) -> None:
        self._forced += self._tokenizer.encode(self._reading.format.end_of_reasoning)
        self._owes_answer = True

    def _begin_answer(self) -> None:
        rules = self._rules
        chosen = (rules.after_draft if self._parser.holds_calls else None) or rules.answer
        self._constraint = chosen.copy() if chosen else None


def _force(logits: NDArray[np.float32], token: int) -> None:
    logits.fill(-np.inf)
    logits[token] = 0
