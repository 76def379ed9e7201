"""The index of one tier: what it holds, how many bytes that is, and which page to evict next."""

import heapq
import itertools
from collections.abc import Callable

from pintpot.engine.prefix_cache.blocks import Node, Snapshot
from pintpot.engine.stats import TierStats

MAX_SNAPSHOTS = 1024
"""Each eviction scans a tier's snapshots, and a small model's would be too many for that."""


class TierIndex:
    def __init__(self, limit: int, page_bytes: int, slot_bytes: int) -> None:
        self.limit = limit
        self.page_bytes = page_bytes
        self.slot_bytes = slot_bytes
        self.pages: dict[Node, int] = {}  # each one's ticket: other entries in the heap are stale
        self.snapshots: dict[Snapshot, None] = {}  # ordered, so that ties break the same each run
        self._heap: list[tuple[tuple[float, int], int, Node]] = []
        self._parked: list[Node] = []
        self._tickets = itertools.count()

    def __contains__(self, block: Node | Snapshot) -> bool:
        return block in self.pages or block in self.snapshots

    @property
    def used(self) -> int:
        return len(self.pages) * self.page_bytes + len(self.snapshots) * self.slot_bytes

    def size(self, block: Node | Snapshot) -> int:
        return self.page_bytes if isinstance(block, Node) else self.slot_bytes

    def at_max_snapshots(self, block: Node | Snapshot) -> bool:
        return isinstance(block, Snapshot) and len(self.snapshots) >= MAX_SNAPSHOTS

    def add(self, block: Node | Snapshot) -> None:
        if isinstance(block, Snapshot):
            self.snapshots[block] = None
            return
        if len(self._heap) > 2 * len(self.pages) + 64:
            self._heap = [entry for entry in self._heap if self.pages.get(entry[2]) == entry[1]]
            heapq.heapify(self._heap)
        self.pages[block] = ticket = next(self._tickets)
        heapq.heappush(self._heap, (block.order, ticket, block))

    def remove(self, block: Node | Snapshot) -> None:
        if isinstance(block, Node):
            del self.pages[block]
        else:
            del self.snapshots[block]

    def lowest_page(self, busy: Callable[[Node], bool]) -> Node | None:
        """Busy pages are parked until `unpark`, so that each is looked at only once."""
        while self._heap:
            order, ticket, node = self._heap[0]
            if self.pages.get(node) != ticket:
                heapq.heappop(self._heap)
            elif order != node.order:
                heapq.heapreplace(self._heap, (node.order, ticket, node))
            elif busy(node):
                self._parked.append(heapq.heappop(self._heap)[2])
            else:
                return node
        return None

    def unpark(self) -> None:
        parked, self._parked = self._parked, []
        for node in parked:
            if node in self.pages:
                self.add(node)

    def report(self) -> TierStats:
        return TierStats(len(self.pages), len(self.snapshots), self.used, self.limit)
