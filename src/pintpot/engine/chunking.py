"""Chunked prefill: where a prompt is split into spans, and where recurrent state is snapshotted.

Another split may round differently, so other requests have no say in it. Only time has, and only on
back ends where every split into long spans gives the same bits.
"""

import math

from pintpot.core.config import EngineConfig
from pintpot.core.step import SHORT_SPAN, Backend
from pintpot.engine.prefix_cache.blocks import SnapshotKind
from pintpot.engine.prefix_cache.tree import MatchResult
from pintpot.engine.sequence import Sequence, SnapshotPoints

INTERVAL = 1024
"""The most tokens between two periodic snapshots."""

LAST_BOUNDARIES = 4
"""Clients rewrite the last few messages. A conversation that grows by turns gets a snapshot at each
message's end anyway, and in one that arrives whole the periodic ones serve the rest."""

MIN_GAIN = 32  # a snapshot that would save fewer tokens costs more than computing them
MIN_CHUNK = 64  # a smaller one reads the weights for too few tokens, and its time says little
ATTENTION_DEPTH = 16384  # from about here attention dominates, so a token's time grows with depth
LONG_SPAN = SHORT_SPAN + 1
NO_SNAPSHOT = SnapshotKind(0)


class ChunkSizer:
    """Shortens slow chunks, since a hang-up, a new request or SIGTERM has to wait for a step."""

    def __init__(self, ubatch_size: int, step_seconds: float) -> None:
        self._ubatch_size = ubatch_size
        self._step_seconds = step_seconds
        self._budget = float(ubatch_size * ATTENTION_DEPTH)  # tokens times depth; at first a guess

    def size(self, depth: int) -> int:
        if self._step_seconds == math.inf:
            return self._ubatch_size
        tokens = self._budget / max(depth, ATTENTION_DEPTH)
        return int(min(self._ubatch_size, max(MIN_CHUNK, tokens)))

    def observe(self, depth: int, tokens: int, seconds: float) -> None:
        if tokens >= MIN_CHUNK and seconds > 0:
            self._budget = tokens * max(depth, ATTENTION_DEPTH) * self._step_seconds / seconds


class Chunker:
    def __init__(self, backend: Backend, config: EngineConfig, step_seconds: float) -> None:
        self._recurrent = backend.recurrent
        self._alignment = backend.snapshot_alignment
        self._spare_slots = backend.capacity.slots - config.parallel
        spare_outputs = backend.capacity.step_outputs - config.parallel + 1
        self._scored = min(spare_outputs, config.ubatch_size, SHORT_SPAN)
        # A back end that snapshots inside a span does so because splitting one is costly.
        self.sizer = ChunkSizer(config.ubatch_size, math.inf if self._alignment else step_seconds)

    def limit(self, sequence: Sequence) -> int:
        """The most tokens in its next chunk."""
        return self.sizer.size(sequence.computed)

    def begin(self, sequence: Sequence, match: MatchResult) -> None:
        """Choose the snapshots of a sequence that resumes at `match`."""
        start, sequence.snapshot_points = match.tokens, {}
        if not self._recurrent:
            return
        periodic = (each.end for each in match.passed if SnapshotKind.PERIODIC in each.kind)
        sequence.next_periodic = min(max(periodic, default=0), start) + INTERVAL
        if sequence.next_periodic < start:  # the chain was thinned
            sequence.next_periodic = start + INTERVAL - start % INTERVAL
        # The snapshot at the prompt's end can be rewound to those in its last few tokens.
        end = sequence.prompt_length - SHORT_SPAN
        boundaries = [each for each in sequence.boundaries if each < end]
        wanted = dict.fromkeys([*boundaries[-LAST_BOUNDARIES:], match.shared], SnapshotKind.TURN)
        wanted |= dict.fromkeys(boundaries[:1], SnapshotKind.SYSTEM)
        for position in sorted(wanted):
            if start + MIN_GAIN <= position < end:
                sequence.snapshot_points[start := position] = wanted[position]

    def snapshot_here(self, sequence: Sequence) -> SnapshotKind:
        """Why a snapshot is wanted at its position, if one is. Each point is reported once."""
        here = sequence.computed
        kind = SnapshotKind.TURN if here == sequence.prompt_length else NO_SNAPSHOT
        if not self._recurrent:
            return kind
        # One that is too near to end a span at, or to take inside one, is taken now.
        horizon = here + max(self._alignment, LONG_SPAN) if sequence.prefilling else here + 1
        if sequence.snapshot_points:
            for position in [each for each in sequence.snapshot_points if each < horizon]:
                kind |= sequence.snapshot_points.pop(position)
        if sequence.next_periodic < horizon:
            kind |= SnapshotKind.PERIODIC
            sequence.next_periodic = here + INTERVAL
        return kind if here else NO_SNAPSHOT

    def as_long_span(self, sequence: Sequence) -> bool:
        """A prompt's last few tokens round as they do in a cold run, wherever it resumes."""
        return sequence.prefilling and not sequence.scoring and self.limit(sequence) > SHORT_SPAN

    def next_span(self, sequence: Sequence) -> tuple[int, SnapshotPoints]:
        """How many tokens to compute next, and the snapshots to take among them."""
        if not sequence.prefilling:
            # More than one only after pre-emption: short spans give the bits that decoding gave.
            return min(sequence.length - sequence.computed, SHORT_SPAN), {}
        if sequence.scoring:
            return min(sequence.prompt_length - sequence.computed, self._scored), {}
        end = sequence.prompt_length
        if self._recurrent and not self._alignment:
            stops = [*sequence.snapshot_points, sequence.next_periodic]
            end = min((each for each in stops if each < end - SHORT_SPAN), default=end)
        left = end - sequence.computed
        most = self.limit(sequence)
        count = min(left, most)
        if left > most >= SHORT_SPAN:
            # A short last span would round as decoding does, and could not be rewound as far.
            count = min(count, left - min(LONG_SPAN, most))
        if self._recurrent and self._alignment:
            return self._with_snapshots(sequence, count)
        return count, {}

    def _with_snapshots(self, sequence: Sequence, count: int) -> tuple[int, SnapshotPoints]:
        start, points = sequence.computed, sequence.snapshot_points
        last = start + count - SHORT_SPAN

        def round_down(position: int) -> int:
            return position - (position - start) % self._alignment

        inside: SnapshotPoints = {}
        due = sequence.next_periodic
        while due <= last:
            inside[round_down(due)] = SnapshotKind.PERIODIC
            due = round_down(due) + INTERVAL
        for point, kind in points.items():
            if point <= last:
                inside[round_down(point)] = inside.get(round_down(point), NO_SNAPSHOT) | kind

        # Each needs a slot. Ending the span early is costly, so the least needed go first.
        optional = sorted(each for each, kind in inside.items() if kind == SnapshotKind.TURN)
        for position in optional[: max(0, len(inside) - self._spare_slots)]:
            del inside[position]
        positions = sorted(inside)
        if len(positions) > self._spare_slots:
            count = positions[self._spare_slots] - start
            last = start + count - 1
        inside = {position: inside[position] for position in positions[: self._spare_slots]}

        sequence.snapshot_points = {point: kind for point, kind in points.items() if point > last}
        for position, kind in inside.items():
            if SnapshotKind.PERIODIC in kind:
                sequence.next_periodic = position + INTERVAL
        return count, inside
