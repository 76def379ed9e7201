"""Compares the calls that a client got with those that the model wrote, after the timing.

No API gives a turn's raw text, so each turn is asked for again, with its log-probabilities.
"""

import json
from collections import Counter
from dataclasses import dataclass

from benchmarks.agents.dialects import FAILURES, MAX_TOKENS, Chat, Turn
from benchmarks.agents.loop import Run, arguments_of
from benchmarks.agents.raw_calls import TAG, written_calls


@dataclass
class Audit:
    lost: int = 0  # written, and not delivered as a call
    altered: int = 0  # delivered, but not as written
    unchecked: int = 0  # turns that came out otherwise the second time


def compare(turn: Turn, raw: str) -> tuple[int, int]:
    """How many calls were lost, and how many altered."""
    written = Counter(json.dumps(call, sort_keys=True) for call in written_calls(raw))
    got = Counter(json.dumps((c.name, arguments_of(c)), sort_keys=True) for c in turn.calls)
    altered = (got - written).total()
    # A tag in the text is a call gone astray, even if no JSON can be read after it.
    return max((written - got).total() - altered, len(TAG.findall(turn.text))), altered


def audit(run: Run, url: str, into: Audit) -> None:
    again = Chat(url, run.task.request)
    for number, turn in enumerate(run.turns):
        if turn.generated_tokens >= MAX_TOKENS:
            break  # cut short, so none of its calls was run
        try:
            raw, tokens = again.raw_text()
        except FAILURES:
            raw, tokens = "", -1
        if tokens == turn.generated_tokens:
            lost, altered = compare(turn, raw)
            into.lost, into.altered = into.lost + lost, into.altered + altered
        else:
            into.lost += len(TAG.findall(turn.text))
            into.unchecked += 1
        again.add_turn(turn)
        if number < len(run.results):
            again.add_results(run.results[number])
