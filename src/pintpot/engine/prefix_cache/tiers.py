"""Moves the tree's pages and snapshots between the device, RAM and disk, within their bounds.

Room is made before anything is copied. A block that loses its last copy leaves the tree.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from pintpot.core.step import PAGE_TOKENS, Backend
from pintpot.engine.pool import BlockPool
from pintpot.engine.prefix_cache.blocks import Bytes, Node, Snapshot
from pintpot.engine.prefix_cache.disk import DiskTier
from pintpot.engine.prefix_cache.folder import Folder
from pintpot.engine.prefix_cache.tier_index import TierIndex
from pintpot.engine.prefix_cache.tree import RadixTree
from pintpot.errors import DeviceError


class TieredCache:
    def __init__(self, backend: Backend, ram_bytes: int, folder: Folder | None) -> None:
        self._backend = backend
        self.tree = RadixTree(backend.recurrent)
        on_free = backend.free_pages if backend.lends_pages else None
        self.pages = BlockPool(backend.capacity.pages, on_free)
        self.slots = BlockPool(backend.capacity.slots)
        sizes = backend.page_bytes, backend.slot_bytes
        self.device = TierIndex(self.pages.size * sizes[0] + self.slots.size * sizes[1], *sizes)
        self.disk = DiskTier(folder, *sizes)
        self.ram = TierIndex(max(0, ram_bytes - self.disk.transit_bytes), *sizes)
        self._owners: dict[int, Node] = {}  # of the device's pages
        self._pinned: Collection[Node | Snapshot] = ()

    @contextmanager
    def pinning(self, blocks: Collection[Node | Snapshot]) -> Iterator[None]:
        """Meanwhile these are not evicted from RAM or disk."""
        self._pinned = blocks
        try:
            yield
        finally:
            self._pinned = ()
            self.ram.unpark()
            self.disk.unpark()

    def allocate_page(self) -> int | None:
        """A page of the device's, or None if running sequences hold them all."""
        if not self.pages.free:
            if not self.device.lowest_page(self._in_use):
                self.device.unpark()
            if not (victim := self.device.lowest_page(self._in_use)):
                return None
            self._demote(victim)
        return self.pages.allocate()

    def vacate_page(self) -> None:
        """Move the oldest page that no running sequence reads to RAM, so that it can be lent.

        A RAM tier that could not hold every page would lose recent prompts, so it only fills.
        """
        ram = self.ram
        if ram.limit >= min(ram.used + ram.page_bytes, self.pages.size * ram.page_bytes) and (
            idle := self.device.lowest_page(self._in_use)
        ):
            self._demote(idle)

    def unshare(self, page: int) -> None:
        """Drop the cache's reference to a page that a running sequence shares."""
        if node := self._owners.get(page):
            self._demote(node)

    def allocate_slot(self, value: float = math.inf) -> int | None:
        """A slot, unless that would lose a snapshot of more than this `value`."""
        if not self.slots.free:
            if not (victim := min(self.device.snapshots, key=self.tree.value, default=None)):
                return None
            if not self.offload(victim, victim.device) and self.tree.value(victim) > value:
                return None
            self.evict(self.device, victim)
        return self.slots.allocate()

    def place(self, block: Node | Snapshot, where: int) -> None:
        """Record a page or slot as the block's. The caller's reference passes to the cache."""
        block.device = where
        self.device.add(block)
        if isinstance(block, Node):
            self._owners[where] = block
            self._release(self.ram, block)

    def offload(self, block: Node | Snapshot, source: int | None) -> bool:
        """Copy a page or slot to RAM, or else to disk. False if neither has room for it."""
        if block not in self.ram and self.make_room(self.ram, block, self._density(block)):
            block.data = self.export(block, source)
            self.ram.add(block)
        return block in self.ram or self._spill(block, source)

    def export(self, block: Node | Snapshot, source: int | None) -> Bytes:
        if block.data is not None:
            return block.data
        assert source is not None
        data = np.empty(self.ram.size(block), np.uint8)
        if isinstance(block, Node):
            self._backend.export_page(source, data)
        else:
            self._backend.export_slot(source, data)
        return data

    def fetch(self, block: Node | Snapshot) -> Bytes | None:
        """Its bytes from RAM or disk. If its file is damaged, it is discarded instead."""
        data = self.disk.read(block) if block.data is None else block.data
        if data is None:
            self.discard(block)
        return data

    def restore_page(self, node: Node) -> bool:
        """Bring a page back to the device, which must have room. False if it was damaged."""
        if (data := self.fetch(node)) is None:
            return False
        self._release(self.ram, node)  # first, so that the page it displaces can go there
        try:
            page = self.allocate_page()
            assert page is not None
            self.place(node, page)
            self._backend.import_page(page, data)
        except DeviceError:
            raise  # the block is not at fault, so its file stays
        except Exception:
            self.discard(node)
            raise
        return True

    def make_room(self, tier: TierIndex, block: Node | Snapshot, density: float) -> bool:
        """Evict what has less value for each byte, until the block fits."""
        size = tier.size(block)
        while block.alive and size <= tier.limit:
            if tier is self.disk:
                self.disk.reclaim(size)
            if tier.used + size <= tier.limit and not tier.at_max_snapshots(block):
                return True
            victim = self.next_victim(tier, snapshots_only=tier.at_max_snapshots(block))
            if isinstance(victim, Node) and isinstance(block, Node) and density < math.inf:
                if victim.order > block.order:
                    break
            elif victim is None or self._density(victim) >= density:
                break
            if tier is self.ram:
                self._spill(victim, None)
            self.evict(tier, victim)
        return False

    def next_victim(self, tier: TierIndex, snapshots_only: bool = False) -> Node | Snapshot | None:
        unpinned = (each for each in tier.snapshots if each not in self._pinned)
        snapshot = min(unpinned, key=self.tree.value, default=None)
        page = None if snapshots_only else tier.lowest_page(self._pinned.__contains__)
        if snapshot and page:
            return snapshot if self._density(snapshot) <= self._density(page) else page
        return snapshot or page

    def evict(self, tier: TierIndex, block: Node | Snapshot) -> None:
        """Drop one copy."""
        self._release(tier, block)
        if not (block in self.device or block in self.ram or block in self.disk):
            self.discard(block)

    def discard(self, block: Node | Snapshot) -> None:
        """Drop every copy, with whatever is useless without the block."""
        if not block.alive:
            return
        if isinstance(block, Snapshot):
            self.tree.remove_snapshot(block)
            self.drop_copies(block)
            node = block.node
        else:
            self._remove_branch(block)
            node = block.parent
        # No prompt can resume in pages that lead to no snapshot.
        while self.tree.recurrent and node is not self.tree.root:
            if node.children or node.snapshots or node in self._pinned:
                break
            self._remove_branch(node)
            node = node.parent

    def drop_copies(self, block: Node | Snapshot) -> None:
        """Drop every copy, and leave the tree as it is."""
        for tier in (self.device, self.ram, self.disk):
            self._release(tier, block)

    def audit_disk(self) -> None:
        """Forget files that were deleted or never written, and drop what the disk cannot hold."""
        disk = self.disk
        for block in disk.audit():
            self.evict(disk, block)
        while disk.used > disk.limit and (victim := self.next_victim(disk)):
            self.evict(disk, victim)
        disk.reclaim(0)

    def _remove_branch(self, node: Node) -> None:
        for block in self.tree.remove_branch(node):
            self.drop_copies(block)

    def _demote(self, node: Node) -> None:
        self.offload(node, node.device)
        self.evict(self.device, node)

    def _spill(self, block: Node | Snapshot, source: int | None) -> bool:
        if block not in self.disk and self.make_room(self.disk, block, self._density(block)):
            self.disk.write(block, self.export(block, source))
        return block in self.disk

    def _release(self, tier: TierIndex, block: Node | Snapshot) -> None:
        if block not in tier:
            return
        tier.remove(block)
        if tier is self.ram:
            block.data = None
        elif tier is self.device:
            assert block.device is not None
            if isinstance(block, Node):
                del self._owners[block.device]
            (self.pages if isinstance(block, Node) else self.slots).release(block.device)
            block.device = None

    def _in_use(self, node: Node) -> bool:
        return bool(self.pages.ref_counts[node.device] > 1)

    def _density(self, block: Node | Snapshot) -> float:
        """Value for each byte. Evicting a page loses its snapshots, so it has at least theirs."""
        if isinstance(block, Snapshot):
            return self.tree.value(block) / self.ram.slot_bytes
        own = PAGE_TOKENS / self.tree.age(block) / self.ram.page_bytes
        return max([own, *map(self._density, block.snapshots)])
