"""The conditions of `step.Backend.step`. native/runtime/batch.cpp checks the same."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pintpot.core.ops import Model
from pintpot.core.step import EMBEDDED, PAGE_TOKENS, Capacity, Span


def check_step(spans: Sequence[Span], capacity: Capacity, model: Model, recurrent: bool) -> None:
    _require(0 < len(spans) <= capacity.step_spans, "too many spans, or none")
    _require(sum(len(span.tokens) for span in spans) <= capacity.step_tokens, "too many tokens")
    _require(sum(span.outputs for span in spans) <= capacity.step_outputs, "too many outputs")
    if recurrent:
        slots = {span.slot for span in spans if 0 <= span.slot < capacity.slots}
        _require(len(slots) == len(spans), "a slot is shared or out of range")
    for span in spans:
        count = len(span.tokens)
        _require(
            not (recurrent and span.snapshots), "this back end takes no snapshots inside a span"
        )
        _require(count > 0 and 0 <= span.outputs <= count, "a span is shorter than its outputs")
        lowest, highest = span.tokens.min(), span.tokens.max()
        _require(lowest >= EMBEDDED and highest < model.vocab_size, "a token id is out of range")
        covered = len(span.pages) * PAGE_TOKENS
        _require(span.start >= 0 and span.start + count <= covered, "a span has too few pages")
        _require(span.pages.min() >= 0 and span.pages.max() < capacity.pages, "no such page")
        if span.positions is not None:
            _require(span.positions.shape == (count, 3), "positions are not [tokens, 3]")
        if lowest == EMBEDDED or span.embeddings is not None:
            shape = np.count_nonzero(span.tokens == EMBEDDED), model.hidden_size
            matching = span.embeddings is not None and span.embeddings.shape == shape
            _require(matching, "embeddings do not match the tokens that they stand for")


def check_transfer(index: int, count: int, data: NDArray[np.uint8], size: int) -> None:
    if not 0 <= index < count:
        raise ValueError("no such page or slot")
    if data.shape != (size,):
        raise ValueError("the saved page or slot has the wrong size")


def _require(condition: bool | np.bool_, problem: str) -> None:
    if not condition:
        raise ValueError(f"invalid step: {problem}")
