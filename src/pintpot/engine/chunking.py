"""Where a sequence is cut into spans, and where its recurrent state is snapshotted.

Other cuts may round differently, so the other requests have no say in them. Only time has, where it
is harmless: see `pace`.
"""

from pintpot.core.step import SHORT_SPAN
from pintpot.engine.pace import Pace
from pintpot.engine.prefix_cache.blocks import Kind
from pintpot.engine.prefix_cache.tree import Match
from pintpot.engine.sequence import Sequence

INTERVAL = 1024
"""The most tokens between two regular snapshots."""

LAST_BOUNDARIES = 4
"""Clients rewrite the last few messages. A conversation that grows by turns gets a snapshot at each
message's end anyway, and in one that arrives whole the regular ones serve the rest."""

MIN_GAIN = 32
"""A snapshot that would save fewer tokens than this costs more than reading them."""

LONG_SPAN = SHORT_SPAN + 1
NOWHERE = Kind(0)


class Cutter:
    def __init__(
        self, pace: Pace, recurrent: bool, grain: int, spare_slots: int, spare_outputs: int = 1
    ) -> None:
        self._scored = min(spare_outputs, SHORT_SPAN)
        self.pace = pace
        self._recurrent = recurrent
        self._grain = grain
        self._spare_slots = spare_slots

    def begin(self, sequence: Sequence, match: Match) -> None:
        """Choose the snapshots of a sequence that resumes at `match`."""
        start, sequence.marks = match.tokens, {}
        if not self._recurrent:
            return
        regular = (min(each.end, start) for each in match.passed if Kind.REGULAR in each.kind)
        sequence.due = max(regular, default=0) + INTERVAL
        if sequence.due < start:  # the chain was thinned
            sequence.due = start + INTERVAL - start % INTERVAL
        # The snapshot at the prompt's end can be rewound to those in its last few tokens.
        end = sequence.prompt_length - SHORT_SPAN
        boundaries = [each for each in sequence.boundaries if each < end]
        wanted = dict.fromkeys([*boundaries[-LAST_BOUNDARIES:], match.shared], Kind.TURN)
        wanted |= dict.fromkeys(boundaries[:1], Kind.SYSTEM)
        for position in sorted(wanted):
            if start + MIN_GAIN <= position < end:
                sequence.marks[start := position] = wanted[position]

    def snapshot_here(self, sequence: Sequence) -> Kind:
        """Why a snapshot is wanted where it stands, if one is. Each wish is reported once."""
        read = sequence.read
        kind = Kind.TURN if read == sequence.prompt_length else NOWHERE
        if not self._recurrent:
            return kind
        # One that is too near to end a span at, or to take inside one, is taken now.
        horizon = read + max(self._grain, LONG_SPAN) if sequence.prefilling else read + 1
        if sequence.marks:
            for position in [each for each in sequence.marks if each < horizon]:
                kind |= sequence.marks.pop(position)
        if sequence.due < horizon:
            kind |= Kind.REGULAR
            sequence.due = read + INTERVAL
        return kind if read else NOWHERE

    def reads_long(self, sequence: Sequence) -> bool:
        """A prompt's last few tokens round as they do in a cold run, wherever it resumes."""
        return (
            sequence.prefilling
            and not sequence.scoring
            and self.pace.chunk(sequence.read) > SHORT_SPAN
        )

    def next_span(self, sequence: Sequence) -> tuple[int, dict[int, Kind]]:
        """How many tokens to read next, and the snapshots to take among them."""
        if not sequence.prefilling:
            # More than one only after pre-emption: short spans give the bits that decoding gave.
            return min(sequence.length - sequence.read, SHORT_SPAN), {}
        if sequence.scoring:
            return min(sequence.prompt_length - sequence.read, self._scored), {}
        end = sequence.prompt_length
        if self._recurrent and not self._grain:
            stops = [*sequence.marks, sequence.due]
            end = min((each for each in stops if each < end - SHORT_SPAN), default=end)
        left = end - sequence.read
        most = self.pace.chunk(sequence.read)
        count = min(left, most)
        if left > most >= SHORT_SPAN:
            # A short last span would round as decoding does, and could not be rewound as far.
            count = min(count, left - min(LONG_SPAN, most))
        if self._recurrent and self._grain:
            return self._with_snapshots(sequence, count)
        return count, {}

    def _with_snapshots(self, sequence: Sequence, count: int) -> tuple[int, dict[int, Kind]]:
        start = sequence.read
        last = start + count - SHORT_SPAN

        def round_down(position: int) -> int:
            return position - (position - start) % self._grain

        inside: dict[int, Kind] = {}
        due = sequence.due
        while due <= last:
            inside[round_down(due)] = Kind.REGULAR
            due = round_down(due) + INTERVAL
        for mark, kind in sequence.marks.items():
            if mark <= last:
                inside[round_down(mark)] = inside.get(round_down(mark), NOWHERE) | kind

        # Each needs a slot. Ending the span early is dear, so the least needed are left out first.
        optional = sorted(position for position, kind in inside.items() if kind == Kind.TURN)
        for position in optional[: max(0, len(inside) - self._spare_slots)]:
            del inside[position]
        positions = sorted(inside)
        if len(positions) > self._spare_slots:
            count = positions[self._spare_slots] - start
            last = start + count - 1
        inside = {position: inside[position] for position in positions[: self._spare_slots]}

        sequence.marks = {mark: kind for mark, kind in sequence.marks.items() if mark > last}
        for position, kind in inside.items():
            if Kind.REGULAR in kind:
                sequence.due = position + INTERVAL
        return count, inside
