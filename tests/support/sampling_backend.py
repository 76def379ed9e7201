"""`core/candidates.py` in plain numpy, and a `HashBackend` that keeps that contract."""

from collections import Counter
from dataclasses import replace

import numpy as np

from pintpot.core.candidates import GUESS, Candidates
from tests.support.hash_backend import HashBackend


def expected_candidates(logits, selection, later=0, guess=None):
    """For the output that has `later` others after it in its span."""
    rules, history, window, uniform = selection
    row = logits.copy()
    row[rules.biased] += rules.bias
    history = [guess if token == GUESS else token for token in history[: len(history) - later]]
    repeat = np.float32(rules.repeat_penalty)
    for token, times in Counter(history[-window:] if window else []).items():
        scaled = row[token] * (1 / repeat if row[token] > 0 else repeat)
        row[token] = scaled - np.float32(times) * rules.frequency_penalty - rules.presence_penalty
    row[rules.biased[rules.bias == -np.inf]] = -np.inf
    keys = np.where(np.isnan(row), np.inf, row)[: rules.limit]
    ids = np.argsort(-keys, kind="stable")[: rules.candidates].astype(np.int32)
    place = 0
    if np.isfinite(keys[ids[0]]):
        x = keys[ids[: rules.top_k]].astype(np.float64) - keys[ids[0]]
        mass = np.exp(x)
        kept = (np.cumsum(mass) - mass < rules.top_p * mass.sum()) & (mass >= rules.min_p)
        kept[0] = True
        totals = np.cumsum(np.exp(x / rules.temperature) * kept)
        place = np.searchsorted(totals, uniform * totals[-1], "right")
    return Candidates(ids, keys[ids], int(ids[place]), row.copy)


class SamplingHashBackend(HashBackend):
    """`calls` has "queue", "follow", "wait" and "row", in the order that they came."""

    samples = True

    def __init__(self, capacity, wrong_every=0, **options):
        super().__init__(capacity, **options)
        self.calls, self._wrong_every = [], wrong_every
        self._last, self._valid = ([], []), []

    def enable_overlap(self):
        return 0 if self.rare_tokens else self.capacity.step_spans

    def step(self, spans):
        self._valid = []
        return super().step(spans)

    def queue(self, spans, selections, follows=False):
        self.calls.append("follow" if follows else "queue")
        guesses, followed = [None] * len(spans), self._valid[-1:] * follows
        if follows:
            before, outputs = self._last
            assert followed and [(s.slot, s.start + 1) for s in before] == [
                (s.slot, s.start) for s in spans
            ]
            assert all(len(s.tokens) == s.outputs == 1 for s in (*before, *spans))
            guesses = [each.guess for each in outputs]
            tokens = np.array(guesses, np.int32)[:, None]
            spans = [replace(s, tokens=t) for s, t in zip(spans, tokens, strict=True)]
        rows, outputs = iter(self.step(spans)), []
        for span, selection, guess in zip(spans, selections, guesses, strict=True):
            for later in reversed(range(span.outputs)):
                best = expected_candidates(next(rows), selection, later, guess)
                if self._wrong_every and (span.start + span.slot) % self._wrong_every == 0:
                    best = best._replace(guess=int(best.ids[-1]))
                outputs.append(best._replace(read_row=self._noted("row", best.read_row, spans)))
        self._last, self._valid = (spans, outputs), [*followed, spans]
        return self._noted("wait", lambda: outputs, spans)

    def _noted(self, name, function, spans):
        def call():
            assert any(each is spans for each in self._valid), "a later step has overwritten it"
            self.calls.append(name)
            return function()

        return call
