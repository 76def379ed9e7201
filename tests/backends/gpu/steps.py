"""Steps of made-up tokens, and how far two back ends' logits lie apart."""

import numpy as np

from pintpot.core.step import Capacity, Span

CAPACITY = Capacity(pages=48, slots=5, step_tokens=320, step_spans=3, step_outputs=320)
TOKENS = np.random.default_rng(0).integers(0, 256, 4000, dtype=np.int32)
TABLES = np.random.default_rng(1).permutation(48).astype(np.int32).reshape(3, 16)

# A typical row's error over its length. Rounding one operand to float16 costs 0.0003, and to int8
# 0.006; a layer chains several products, and a wrong bit anywhere costs over 0.1.
HALF, INT8 = 0.003, 0.03


def span(start, count, slot=0, outputs=None, **fields):
    tokens = TOKENS[1000 * slot + start :][:count]
    return Span(tokens, start, TABLES[slot], slot, count if outputs is None else outputs, **fields)


def feed(backend, counts, start=0, slot=0):
    starts = start + np.cumsum([0, *counts[:-1]])
    steps = [span(int(at), count, slot) for at, count in zip(starts, counts, strict=True)]
    return np.concatenate([backend.step([each]).copy() for each in steps])


def errors(found, expected):
    assert found.shape == expected.shape
    assert np.isfinite(found).all()
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def typical(found, expected):
    """The median, because a near tie may send one token to another expert."""
    return np.median(errors(found, expected))
