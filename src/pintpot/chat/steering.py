"""Steers one answer's tokens: ends reasoning that runs too long, then holds it to its format."""

from collections import deque
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pintpot.chat.loops import LoopDetector
from pintpot.chat.output import OutputReader, Reading
from pintpot.chat.parser import THINK_CLOSE
from pintpot.chat.tokenizer import Tokenizer

if TYPE_CHECKING:
    from pintpot.chat.constraint import Constraint


@dataclass(frozen=True)
class Rules:
    """What one request's output is held to. Steering changes nothing in them."""

    budget: int | None = None  # tokens of reasoning
    end_loops: bool = False
    answer: "Constraint | None" = None
    after_draft: "Constraint | None" = None  # in its place, if the reasoning ended in a call


class Steering:
    """An engine's `Guide`. With no format, it rests once the answer has begun."""

    def __init__(self, rules: Rules, reading: Reading, tokenizer: Tokenizer) -> None:
        self._rules = rules
        self._tokenizer = tokenizer
        self._stops = sorted(tokenizer.stop_ids)
        self._reader = OutputReader(reading)
        self._parser = self._reader.parser
        self._loops = LoopDetector() if rules.end_loops else None
        self._spent = 0
        self._forced: deque[int] = deque()
        self._owes_answer = False
        self._constraint: Constraint | None = None
        self._close = tokenizer.encode(THINK_CLOSE) if reading.thinking and rules.answer else []
        if not reading.thinking:
            self._begin_answer()
        elif rules.budget == 0:
            self._end_reasoning()

    def restrict(self, logits: NDArray[np.float32]) -> None:
        if self._forced:
            _force(logits, self._forced[0])
        elif self._parser.thinking:
            if self._rules.answer:  # a wish to stop becomes a wish to answer
                if len(self._close) == 1:
                    logits[self._close] = logits[self._close + self._stops].max()
                logits[self._stops] = -np.inf
        elif self._constraint and self._constraint.complete:
            _force(logits, max(self._stops, key=logits.item))
        else:
            if self._owes_answer:
                logits[self._stops] = -np.inf
            if self._constraint:
                self._constraint.restrict(logits)

    def accept(self, token: int) -> None:
        forced, thinking = bool(self._forced), self._parser.thinking
        if forced:
            self._forced.popleft()
        elif self._constraint:
            self._constraint.accept(token)
        if not (thinking or self._owes_answer):
            return
        self._reader.feed(self._tokenizer.token_bytes(token))
        if not thinking:
            self._owes_answer = not (self._parser.answered or self._parser.holds_calls)
        elif not self._parser.thinking:
            self._begin_answer()
            if self._constraint and not forced:
                self._forced += self._tokenizer.encode("\n\n")
        elif not forced:
            self._spent += 1
            if self._spent == self._rules.budget or (self._loops and self._loops.looping(token)):
                self._end_reasoning()

    def _end_reasoning(self) -> None:
        self._forced += self._tokenizer.encode(f"\n{THINK_CLOSE}\n\n")
        self._owes_answer = True

    def _begin_answer(self) -> None:
        rules = self._rules
        chosen = (rules.after_draft if self._parser.holds_calls else None) or rules.answer
        self._constraint = chosen.copy() if chosen else None
        self._loops = None


def _force(logits: NDArray[np.float32], token: int) -> None:
    logits.fill(-np.inf)
    logits[token] = 0
