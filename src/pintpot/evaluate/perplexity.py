"""Perplexity on a text, and how far the predictions are from a reference's."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pintpot.evaluate.chunks import Chunks
from pintpot.evaluate.estimates import Estimate, mean_of, proportion
from pintpot.evaluate.saved_logits import LogitsWriter, ReferenceRows, SavedLogits
from pintpot.evaluate.scorer import LogProbs, Scorer


@dataclass(frozen=True)
class Divergence:
    """Kullback-Leibler, in nats, from the reference's prediction of each token to this model's."""

    mean: Estimate
    p99: float
    max: float
    top1: Estimate  # the share of tokens where both rank the same token first


def measure(
    scorer: Scorer,
    chunks: Chunks,
    reference: SavedLogits | None,
    writer: LogitsWriter | None,
    progress: Callable[[str], None],
) -> tuple[Estimate, Divergence | None]:
    losses, divergences = np.empty((2, chunks.scored))
    done = agreed = 0
    for number, tokens in enumerate(chunks.tokens, 1):
        progress(f"chunk {number} of {len(chunks.tokens)}")
        for block in scorer.score(tokens, chunks.unscored):
            rows = slice(done, done + len(block.actual))
            losses[rows] = -block.of_actual()
            if writer:
                writer.add(block.log_probs)
            if reference:
                expected = reference.rows(done, len(block.actual))
                divergences[rows] = _divergences(expected, block.log_probs)
                agreed += int((expected.log_probs.argmax(1) == block.log_probs.argmax(1)).sum())
            done = rows.stop
    loss = mean_of(losses)
    perplexity = float(np.exp(min(loss.value, 700)))  # the most that a float can hold
    summary = None
    if reference:
        p99, most = np.quantile(divergences, [0.99, 1]).tolist()
        summary = Divergence(mean_of(divergences), p99, most, proportion(agreed, done))
    return Estimate(perplexity, perplexity * loss.error), summary


def _divergences(expected: ReferenceRows, log_probs: LogProbs) -> NDArray[np.float64]:
    terms = (expected.log_probs - log_probs) * expected.probs
    sums: NDArray[np.float64] = terms.sum(axis=1, dtype=np.float64)
    return sums
