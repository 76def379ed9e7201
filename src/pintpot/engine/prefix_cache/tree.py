"""The radix tree: where a prompt can resume, and the value of each snapshot.

It is only an index. `TieredCache` accounts for the memory behind it.
"""

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN
from pintpot.engine.pool import Ids
from pintpot.engine.prefix_cache.blocks import (
    DIGEST_BYTES,
    TOKEN_BYTES,
    Node,
    Snapshot,
    SnapshotKind,
    common_tokens,
    prefix_digest,
)

HEAT_DECAY = 1 / 3
"""Each new snapshot of a conversation multiplies the heat of the earlier ones by this."""

LENGTH_BONUS = 8
"""A conversation's pages outlast those of one half as long by this many requests."""


@dataclass
class MatchResult:
    path: list[Node] = field(default_factory=list)  # the pages that hold the shared tokens
    shared: int = 0  # tokens in common with an earlier sequence
    tokens: int = 0  # of those, how many need not be computed
    snapshot: Snapshot | None = None  # the state to resume from, rewound to `tokens`
    passed: list[Snapshot] = field(default_factory=list)  # every one that it could resume from


def reuse_probability(kind: SnapshotKind, heat: float) -> float:
    """An estimate of how likely a conversation's next prompt is to resume at a snapshot."""
    base = 0.1 if SnapshotKind.SYSTEM in kind else 0.02 if SnapshotKind.PERIODIC in kind else 0.01
    return heat + base


def priority_at(clock: int, length: int) -> float:
    return clock + LENGTH_BONUS * math.log2(length)


class RadixTree:
    def __init__(self, recurrent: bool) -> None:
        self.recurrent = recurrent
        self.root = Node(None, -PAGE_TOKENS, b"", bytes(DIGEST_BYTES))  # type: ignore[arg-type]
        self.root.parent = self.root
        self.clock = 0  # counts requests, so that an idle hour ages nothing
        self._version = 0  # changes with the set of snapshots

    def match(self, tokens: Ids, limit: int) -> MatchResult:
        """The furthest that `tokens` can resume, up to `limit`. Changes nothing."""
        match, node = MatchResult(), self.root
        data = tokens.tobytes()
        for start in range(0, len(tokens) + 1, PAGE_TOKENS):
            piece = data[start * TOKEN_BYTES : (start + PAGE_TOKENS) * TOKEN_BYTES]
            best = None
            for child in node.children.values():
                same = len(piece) // TOKEN_BYTES
                if child.tokens != piece:
                    same = common_tokens(child.tokens, piece)
                if start + same > match.shared:
                    best, match.shared = child, start + same
                if child.snapshots:
                    _consider_snapshots(match, child.snapshots, min(start + same, limit))
                if PAGE_TOKENS - SHORT_SPAN <= same < PAGE_TOKENS:  # rewound from the next page
                    for later in child.children.values():
                        _consider_snapshots(match, later.snapshots, min(start + same, limit))
            if best:
                match.path.append(node := best)
            if match.shared < start + PAGE_TOKENS:
                break
        if not self.recurrent:
            match.tokens = min(match.shared, limit)
        return match

    def touch(self, path: Iterable[Node], length: int) -> None:
        """Mark these pages as just used, by a sequence of this length."""
        clock = self.clock
        priority = priority_at(clock, length)
        for node in path:
            node.last_used = clock
            if node.priority < priority:
                node.priority = priority

    def find_child(self, parent: Node, tokens: bytes) -> Node | None:
        """A child that starts with these tokens."""
        return parent.children.get(tokens) or next(
            (child for child in parent.children.values() if child.tokens.startswith(tokens)), None
        )

    def insert(self, parent: Node, tokens: bytes) -> Node:
        """A child with these tokens: a partial leaf that is extended, or else a new one."""
        digest = prefix_digest(parent.digest, tokens)
        if leaf := self.partial_leaf(parent, tokens):
            node = parent.children.pop(leaf.tokens)
            node.tokens, node.digest = tokens, digest
        else:
            node = Node(parent, parent.start + PAGE_TOKENS, tokens, digest)
        parent.children[tokens] = node
        return node

    def partial_leaf(self, parent: Node, tokens: bytes) -> Node | None:
        return next((c for c in parent.children.values() if tokens.startswith(c.tokens)), None)

    def duplicate(self, node: Node, end: int) -> Snapshot | None:
        """The snapshot after the same `end` tokens, which a sibling may hold."""
        tokens = node.tokens[: (end - node.start) * TOKEN_BYTES]
        held = (each for sibling in node.parent.children.values() for each in sibling.snapshots)
        return next((each for each in held if each.end == end and each.tokens == tokens), None)

    def add(self, snapshot: Snapshot) -> None:
        snapshot.node.snapshots.append(snapshot)
        self._version += 1

    def refresh(self, snapshot: Snapshot, kind: SnapshotKind) -> None:
        """Count it as just taken, for this reason too."""
        snapshot.kind |= kind
        snapshot.heat, snapshot.last_used = 1.0, self.clock
        self._version += 1

    def decay_before(self, snapshot: Snapshot) -> None:
        for earlier in self._before(snapshot):
            earlier.heat *= HEAT_DECAY
            earlier.last_used = self.clock

    def remove_snapshot(self, snapshot: Snapshot) -> None:
        self._pass_heat_back(snapshot)
        snapshot.node.snapshots.remove(snapshot)
        snapshot.alive = False
        self._version += 1

    def remove_branch(self, top: Node) -> list[Node | Snapshot]:
        """Cut off a node and all that needs it, and return them."""
        del top.parent.children[top.tokens]
        top.parent.lost_child = True
        for snapshot in list(top.snapshots):
            if sibling := self.find_child(top.parent, snapshot.tokens):
                top.snapshots.remove(snapshot)
                snapshot.node = sibling
                sibling.snapshots.append(snapshot)
        nodes = [top, *descendants(top)]
        removed: list[Node | Snapshot] = [*nodes, *(s for node in nodes for s in node.snapshots)]
        for block in reversed(removed):
            if isinstance(block, Snapshot):
                self._pass_heat_back(block)
            block.alive = False
        for node in nodes:  # without cycles, they are freed at once
            node.children, node.snapshots = {}, []
        self._version += 1
        return removed

    def age(self, block: Node | Snapshot) -> int:
        return self.clock - block.last_used + 1

    def value(self, snapshot: Snapshot) -> float:
        """The tokens that only it saves, times the probability of their reuse, over its age.

        A periodic snapshot is measured from the periodic one before, so that others go first.
        """
        if snapshot.saves[0] != self._version:
            wanted = snapshot.kind & SnapshotKind.PERIODIC
            before = (s.end for s in self._before(snapshot) if s.kind & wanted == wanted)
            snapshot.saves = self._version, snapshot.end - next(before, 0)
        probability = reuse_probability(snapshot.kind, snapshot.heat)
        return snapshot.saves[1] * probability / self.age(snapshot)

    def _pass_heat_back(self, snapshot: Snapshot) -> None:
        """An idle conversation will now resume at the snapshot before."""
        if snapshot.last_used < self.clock and (previous := next(self._before(snapshot), None)):
            previous.heat = max(previous.heat, snapshot.heat)

    def _before(self, snapshot: Snapshot) -> Iterator[Snapshot]:
        """The earlier snapshots on its path, nearest first."""
        node = snapshot.node
        while node is not self.root:
            if node.snapshots:
                earlier = (each for each in node.snapshots if each.end < snapshot.end)
                yield from sorted(earlier, key=lambda each: -each.end)
            node = node.parent


def descendants(top: Node) -> list[Node]:
    """Its descendants, each after its parent."""
    nodes = list(top.children.values())
    for node in nodes:
        nodes.extend(node.children.values())
    return nodes


def path_to(node: Node, known: Container[Node | Snapshot] = ()) -> list[Node]:
    """The pages that lead to it and itself, from after the last that is `known`."""
    path = []
    while node.parent is not node and node not in known:
        path.append(node)
        node = node.parent
    return path[::-1]


def _consider_snapshots(match: MatchResult, snapshots: Iterable[Snapshot], agreed: int) -> None:
    for snapshot in snapshots:
        reach = min(snapshot.end, agreed)
        if reach >= snapshot.earliest:
            match.passed.append(snapshot)
            # Of equals, one that needs no rewinding has the very bits that this prefix gave before.
            if reach > match.tokens or reach == match.tokens == snapshot.end:
                match.tokens, match.snapshot = reach, snapshot
