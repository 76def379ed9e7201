"""Starts steps. On a back end that samples, the next one is queued before this one is read.

That step starts from the back end's guesses, and is taken back from any sequence that ends or gets
another token. So it changes no answer, and the device does not wait while tokens are delivered.
"""

from collections import abc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pintpot.core.candidates import if_sampling
from pintpot.core.step import Backend, Span
from pintpot.engine.job import Job
from pintpot.engine.sequence import Sequence
from pintpot.engine.speculative.proposer import Reserve


class Step(NamedTuple):
    batch: dict[Sequence, Span]  # without those that it has been taken back from
    firsts: dict[Sequence, int]  # each sequence's first output
    wait: Callable[[], Any]  # gives a row of logits, or `Candidates`, for each output
    guesses: int = 0  # how many sequences a step that follows it would have

    @classmethod
    def of(cls, batch: dict[Sequence, Span], wait: Callable[[], Any], guesses: int = 0) -> "Step":
        firsts, first = {}, 0
        for sequence, span in batch.items():
            firsts[sequence], first = first, first + span.outputs
        return cls(batch, firsts, wait, guesses)


class StepQueue:
    def __init__(self, backend: Backend, jobs: Mapping[Sequence, Job], reserve: Reserve) -> None:
        self._backend, self._jobs, self._reserve = backend, jobs, reserve
        self._sampling = if_sampling(backend)
        self._most = self._sampling.enable_overlap() if self._sampling else 0
        self._ahead: Step | None = None

    def start(self, batch: dict[Sequence, Span], drafts: Mapping[Sequence, list[int]]) -> Step:
        spans = list(batch.values())
        jobs = {each: self._jobs[each] for each, span in batch.items() if span.outputs}
        if not (self._sampling and jobs) or any(job.needs_logits for job in jobs.values()):
            logits = self._backend.step(spans)
            return Step.of(batch, lambda: logits)
        selections = [jobs[s].selection(drafts.get(s, [])) if s in jobs else None for s in batch]
        guesses = 0 if drafts else len(batch)
        return Step.of(batch, self._sampling.queue(spans, selections), guesses)

    def follow(self, step: Step, running: abc.Sequence[Sequence]) -> None:
        """Queue the step after this unread one, if it will only decode the same sequences."""
        if not (self._sampling and step.guesses == len(step.batch) == len(running) <= self._most):
            return
        # Like a draft, it must not pass a snapshot or the last token, nor pre-empt anyone.
        if not all(s.decoding and s.draft_room and self._jobs[s].guessed for s in step.batch):
            return
        if all(self._reserve(sequence, 1) for sequence in step.batch):
            batch = {each: each.span_after(span) for each, span in step.batch.items()}
            selections = [self._jobs[each].selection([], follows=True) for each in batch]
            wait = self._sampling.queue(list(batch.values()), selections, follows=True)
            self._ahead = Step.of(batch, wait, len(batch))

    def pop(self) -> Step | None:
        """The step that `follow` queued, if any sequence is still in it."""
        step, self._ahead = self._ahead, None
        return step if step and step.batch else None

    def take_back(self, sequence: Sequence) -> None:
        """Undo its part of the step that is queued ahead, if it has one."""
        if self._ahead and self._ahead.batch.pop(sequence, None):
            sequence.earliest = sequence.computed  # a slot goes back only over its last span
            if self._backend.recurrent:
                self._backend.rewind(sequence.slot, 1)
