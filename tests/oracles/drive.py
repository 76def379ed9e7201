"""Running one sequence through a back end as the engine would, and scoring the result."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np

from pintpot.backends import create_backend
from pintpot.backends.cpu import CpuBackend
from pintpot.core.step import EMBEDDED, PAGE_TOKENS, SHORT_SPAN, Capacity, Span
from pintpot.formats.checkpoint import Checkpoint
from pintpot.loader import load_model

DEVICES = ("reference", "cpu")

# Long spans take the GEMM path and short ones the matvec path. One of each crosses a page edge.
CHUNKS = (37, 50, 9, 3, 8, 5, 8, 6, 4, 8, 7, 2, 8, 5, *[1] * 16)
LENGTH = sum(CHUNKS)
_SPAN_SIZES = np.repeat(CHUNKS, CHUNKS)
PHASES = {"prefill": _SPAN_SIZES > SHORT_SPAN, "decode": _SPAN_SIZES <= SHORT_SPAN}


def random_tokens(count: int = LENGTH, below: int = 700) -> np.ndarray:
    return np.random.default_rng(1).integers(0, below, count, dtype=np.int32)


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def log_probs(
    checkpoint: Checkpoint,
    device: str,
    tokens: np.ndarray,
    chunks: Sequence[int] = CHUNKS,
    positions: np.ndarray | None = None,
    embeddings: np.ndarray | None = None,
    isa: str | None = None,
) -> np.ndarray:
    """[tokens, vocabulary]. `embeddings` has a row for each token, used where it is EMBEDDED."""
    needed = -(-len(tokens) // PAGE_TOKENS)
    capacity = Capacity(
        pages=2 * needed + 1,
        slots=2,
        step_tokens=max(chunks),
        step_spans=1,
        step_outputs=max(chunks),
    )
    pages = np.random.default_rng(2).permutation(capacity.pages)[:needed].astype(np.int32)
    rows, start = [], 0
    model = load_model(checkpoint)
    backend = (
        CpuBackend(model, capacity, 2, isa) if isa else create_backend(model, capacity, device, 2)
    )
    with closing(backend):
        for size in chunks:
            part = slice(start, start + size)
            embedded = tokens[part] == EMBEDDED
            span = Span(
                tokens[part],
                start,
                pages[: -(-part.stop // PAGE_TOKENS)],
                slot=1,
                outputs=size,
                positions=None if positions is None else positions[part],
                embeddings=embeddings[part][embedded] if embedded.any() else None,
            )
            rows.append(log_softmax(backend.step([span])))
            start += size
    return np.concatenate(rows)


def median_errors(found: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """For each phase, over the five likeliest tokens at each position.

    Medians, because a near-tie in the router sends a token to another expert and far off.
    """
    assert not np.isnan(found).any()
    top = np.argsort(-truth, axis=-1)[:, :5]
    errors = np.abs(np.take_along_axis(found, top, -1) - np.take_along_axis(truth, top, -1))
    return {phase: float(np.median(errors[rows])) for phase, rows in PHASES.items()}
