"""Sampling's tables: what the host writes for a step's outputs, and what it reads back."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.executor.tables import FIRST_CANDIDATE, SELECTION
from pintpot.core.candidates import MAX_BIASES, MAX_CANDIDATES, MAX_WINDOW, Candidates, Selection
from pintpot.core.ops import Floats
from pintpot.core.step import Span

RESULT = FIRST_CANDIDATE + 2 * MAX_CANDIDATES
"""The int32s that come back for each output."""

_RECORD = struct.Struct("7i4x8f")


def selections_size(outputs: int, spans: int) -> int:
    """In int32s, at most."""
    return outputs * (SELECTION + 1) + spans * (2 * MAX_BIASES + MAX_WINDOW)


def write_selections(
    out: NDArray[np.int32], rows: int, spans: Sequence[Span], selections: Sequence[Selection | None]
) -> list[int]:
    """`rows` counts the outputs that only pad the step too. Returns each real one's WANTED."""
    outputs: list[int] = []
    end = rows * SELECTION
    for span, selection in zip(spans, selections, strict=True):
        if not span.outputs:
            continue
        assert selection
        rules, history, window, uniform = selection
        history = history[max(0, len(history) - window - span.outputs + 1) :] if window else ()
        biased, biases, recent = end, len(rules.biased), end + 2 * len(rules.biased)
        if biases:
            out[biased:recent] = np.concatenate([rules.biased, rules.bias.view(np.int32)])
        out[recent : (end := recent + len(history))] = history
        floats = (
            *(rules.repeat_penalty, 1 / np.float32(rules.repeat_penalty)),
            *(rules.frequency_penalty, rules.presence_penalty),
            rules.top_p if rules.top_p < 1 else math.inf,
            math.log(rules.min_p) if rules.min_p else -math.inf,
            *(rules.temperature, uniform),
        )
        for later in reversed(range(span.outputs)):
            last = max(recent, end - later)
            first = max(recent, last - window)
            counts = rules.candidates, rules.top_k, rules.limit, biased, biases, first, last - first
            _RECORD.pack_into(out.data, len(outputs) * _RECORD.size, *counts, *floats)
            outputs.append(rules.candidates)
    out[len(outputs) * SELECTION : rows * SELECTION] = 0
    return outputs


def read_candidates(
    results: NDArray[np.int32], counts: Sequence[int], read_row: Callable[[int], Floats]
) -> list[Candidates]:
    ids = results[:, FIRST_CANDIDATE:]
    logits = ids[:, MAX_CANDIDATES:].view(np.float32)
    return [
        Candidates(ids[row, :n], logits[row, :n], results.item(row, 0), partial(read_row, row))
        for row, n in enumerate(counts)
    ]
