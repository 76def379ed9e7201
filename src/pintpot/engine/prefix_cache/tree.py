"""The radix tree: where a prompt can resume, and what each snapshot is worth.

It is an index only. `Tiers` accounts for the memory behind it.
"""

import math
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field

from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN
from pintpot.engine.pool import Ids
from pintpot.engine.prefix_cache.blocks import (
    DIGEST_BYTES,
    TOKEN_BYTES,
    Kind,
    Node,
    Snapshot,
    chain,
    common_tokens,
)

COOLING = 1 / 3
"""What each later snapshot of a conversation leaves of an earlier one's heat."""

GRACE = 8
"""A conversation's pages outlast those of one half as long by this many requests."""


@dataclass
class Match:
    path: list[Node] = field(default_factory=list)  # the pages that hold the shared tokens
    shared: int = 0  # tokens in common with an earlier sequence
    tokens: int = 0  # of those, how many need no reading
    snapshot: Snapshot | None = None  # the state to resume from, rewound to `tokens`
    passed: list[Snapshot] = field(default_factory=list)  # every one that it could resume from


def chance(kind: Kind, heat: float) -> float:
    """A guess at how likely a conversation's next prompt is to resume at a snapshot."""
    return heat + (0.1 if Kind.SYSTEM in kind else 0.02 if Kind.REGULAR in kind else 0.01)


def rank_at(clock: int, length: int) -> float:
    return clock + GRACE * math.log2(length)


class Tree:
    def __init__(self, recurrent: bool) -> None:
        self.recurrent = recurrent
        self.root = Node(None, -PAGE_TOKENS, b"", bytes(DIGEST_BYTES))  # type: ignore[arg-type]
        self.root.parent = self.root
        self.clock = 0  # counts requests, so that an idle hour ages nothing
        self._version = 0  # changes with the set of snapshots

    def match(self, tokens: Ids, limit: int) -> Match:
        """The furthest that `tokens` can resume, up to `limit`. Changes nothing."""
        match, node = Match(), self.root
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
                    _offer(match, child.snapshots, min(start + same, limit))
                if PAGE_TOKENS - SHORT_SPAN <= same < PAGE_TOKENS:  # rewound from the next page
                    for later in child.children.values():
                        _offer(match, later.snapshots, min(start + same, limit))
            if best:
                match.path.append(node := best)
            if match.shared < start + PAGE_TOKENS:
                break
        if not self.recurrent:
            match.tokens = min(match.shared, limit)
        return match

    def touch(self, path: Iterable[Node], length: int) -> None:
        """Note that a sequence of this length uses these pages."""
        clock = self.clock
        rank = rank_at(clock, length)
        for node in path:
            node.last_used = clock
            if node.rank < rank:
                node.rank = rank

    def holder(self, parent: Node, tokens: bytes) -> Node | None:
        """A child that starts with these tokens."""
        return parent.children.get(tokens) or next(
            (child for child in parent.children.values() if child.tokens.startswith(tokens)), None
        )

    def grow(self, parent: Node, tokens: bytes) -> Node:
        """A child with these tokens: a leaf that held the first of them, or else a new one."""
        digest = chain(parent.digest, tokens)
        if shorter := self.shorter(parent, tokens):
            node = parent.children.pop(shorter.tokens)
            node.tokens, node.digest = tokens, digest
        else:
            node = Node(parent, parent.start + PAGE_TOKENS, tokens, digest)
        parent.children[tokens] = node
        return node

    def shorter(self, parent: Node, tokens: bytes) -> Node | None:
        return next((c for c in parent.children.values() if tokens.startswith(c.tokens)), None)

    def twin(self, node: Node, end: int) -> Snapshot | None:
        """The snapshot after the same `end` tokens, which a sibling may hold."""
        tokens = node.tokens[: (end - node.start) * TOKEN_BYTES]
        held = (each for sibling in node.parent.children.values() for each in sibling.snapshots)
        return next((each for each in held if each.end == end and each.tokens == tokens), None)

    def add(self, snapshot: Snapshot) -> None:
        snapshot.node.snapshots.append(snapshot)
        self._version += 1

    def renew(self, snapshot: Snapshot, kind: Kind) -> None:
        """Count it as just taken, for this reason too."""
        snapshot.kind |= kind
        snapshot.heat, snapshot.last_used = 1.0, self.clock
        self._version += 1

    def cool_before(self, snapshot: Snapshot) -> None:
        for earlier in self._before(snapshot):
            earlier.heat *= COOLING
            earlier.last_used = self.clock

    def remove_snapshot(self, snapshot: Snapshot) -> None:
        self._bequeath(snapshot)
        snapshot.node.snapshots.remove(snapshot)
        snapshot.alive = False
        self._version += 1

    def remove_branch(self, top: Node) -> list[Node | Snapshot]:
        """Cut off a node and all that needs it, and return them."""
        del top.parent.children[top.tokens]
        top.parent.trimmed = True
        for snapshot in list(top.snapshots):
            if sibling := self.holder(top.parent, snapshot.tokens):
                top.snapshots.remove(snapshot)
                snapshot.node = sibling
                sibling.snapshots.append(snapshot)
        nodes = [top, *below(top)]
        removed: list[Node | Snapshot] = [*nodes, *(s for node in nodes for s in node.snapshots)]
        for block in reversed(removed):
            if isinstance(block, Snapshot):
                self._bequeath(block)
            block.alive = False
        for node in nodes:  # without cycles, they are freed at once
            node.children, node.snapshots = {}, []
        self._version += 1
        return removed

    def age(self, block: Node | Snapshot) -> int:
        return self.clock - block.last_used + 1

    def worth(self, snapshot: Snapshot) -> float:
        """The tokens that only it saves, times the chance that they are wanted, over its age.

        A regular snapshot is measured from the regular one before, so that the others go first.
        """
        if snapshot.saves[0] != self._version:
            wanted = snapshot.kind & Kind.REGULAR
            before = (s.end for s in self._before(snapshot) if s.kind & wanted == wanted)
            snapshot.saves = self._version, snapshot.end - next(before, 0)
        return snapshot.saves[1] * chance(snapshot.kind, snapshot.heat) / self.age(snapshot)

    def _bequeath(self, snapshot: Snapshot) -> None:
        """An idle conversation will now resume at the snapshot before."""
        if snapshot.last_used < self.clock and (heir := next(self._before(snapshot), None)):
            heir.heat = max(heir.heat, snapshot.heat)

    def _before(self, snapshot: Snapshot) -> Iterator[Snapshot]:
        """The earlier snapshots on its path, nearest first."""
        node = snapshot.node
        while node is not self.root:
            if node.snapshots:
                earlier = (each for each in node.snapshots if each.end < snapshot.end)
                yield from sorted(earlier, key=lambda each: -each.end)
            node = node.parent


def below(top: Node) -> list[Node]:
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


def _offer(match: Match, snapshots: Iterable[Snapshot], agreed: int) -> None:
    for snapshot in snapshots:
        reach = min(snapshot.end, agreed)
        if reach >= snapshot.earliest:
            match.passed.append(snapshot)
            # Of equals, one that needs no rewinding has the very bits that this prefix gave before.
            if reach > match.tokens or reach == match.tokens == snapshot.end:
                match.tokens, match.snapshot = reach, snapshot
