"""Moves the tree's pages and snapshots between the device, RAM and disk, within their bounds.

Room is made before anything is copied. A block that loses its last copy leaves the tree.
"""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np

from pintpot.core.step import PAGE_TOKENS, Backend
from pintpot.engine.pool import Pool
from pintpot.engine.prefix_cache.blocks import Bytes, Node, Snapshot
from pintpot.engine.prefix_cache.disk import Disk
from pintpot.engine.prefix_cache.folder import Folder
from pintpot.engine.prefix_cache.tier_index import Shelf
from pintpot.engine.prefix_cache.tree import Tree


class Tiers:
    def __init__(self, backend: Backend, ram_bytes: int, folder: Folder | None) -> None:
        self._backend = backend
        self.tree = Tree(backend.recurrent)
        self.pages = Pool(backend.capacity.pages)
        self.slots = Pool(backend.capacity.slots)
        sizes = backend.page_bytes, backend.slot_bytes
        self.device = Shelf(self.pages.size * sizes[0] + self.slots.size * sizes[1], *sizes)
        self.disk = Disk(folder, *sizes)
        self.ram = Shelf(max(0, ram_bytes - self.disk.transit_bytes), *sizes)
        self._owners: dict[int, Node] = {}  # of the device's pages
        self._pinned: Collection[Node | Snapshot] = ()

    @contextmanager
    def pinning(self, blocks: Collection[Node | Snapshot]) -> Iterator[None]:
        """Meanwhile these stay in RAM and on disk."""
        self._pinned = blocks
        try:
            yield
        finally:
            self._pinned = ()
            self.ram.wake()
            self.disk.wake()

    def take_page(self) -> int | None:
        """A page of the device's, or None if running sequences hold them all."""
        if not self.pages.free:
            if not self.device.lowest_page(self._in_use):
                self.device.wake()
            if not (victim := self.device.lowest_page(self._in_use)):
                return None
            self._demote(victim)
        return self.pages.take()

    def surrender(self, page: int) -> None:
        """Give up the cache's hold on a page that a running sequence shares."""
        if node := self._owners.get(page):
            self._demote(node)

    def take_slot(self, worth: float = math.inf) -> int | None:
        """A slot, unless that would lose a snapshot worth more than `worth`."""
        if not self.slots.free:
            if not (victim := min(self.device.snapshots, key=self.tree.worth, default=None)):
                return None
            if not self.stow(victim, victim.device) and self.tree.worth(victim) > worth:
                return None
            self.evict(self.device, victim)
        return self.slots.take()

    def place(self, block: Node | Snapshot, where: int) -> None:
        """Record a page or slot as the block's. The caller's hold on it passes to the cache."""
        block.device = where
        self.device.add(block)
        if isinstance(block, Node):
            self._owners[where] = block
            self._release(self.ram, block)

    def stow(self, block: Node | Snapshot, source: int | None) -> bool:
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
            page = self.take_page()
            assert page is not None
            self.place(node, page)
            self._backend.import_page(page, data)
        except Exception:
            self.discard(node)
            raise
        return True

    def make_room(self, shelf: Shelf, block: Node | Snapshot, density: float) -> bool:
        """Evict what is worth less for each byte, until the block fits."""
        size = shelf.size(block)
        while block.alive and size <= shelf.limit:
            if shelf is self.disk:
                self.disk.reclaim(size)
            if shelf.used + size <= shelf.limit and not shelf.crowded(block):
                return True
            victim = self.cheapest(shelf, snapshots_only=shelf.crowded(block))
            if isinstance(victim, Node) and isinstance(block, Node) and density < math.inf:
                if victim.order > block.order:
                    break
            elif victim is None or self._density(victim) >= density:
                break
            if shelf is self.ram:
                self._spill(victim, None)
            self.evict(shelf, victim)
        return False

    def cheapest(self, shelf: Shelf, snapshots_only: bool = False) -> Node | Snapshot | None:
        unpinned = (each for each in shelf.snapshots if each not in self._pinned)
        snapshot = min(unpinned, key=self.tree.worth, default=None)
        page = None if snapshots_only else shelf.lowest_page(self._pinned.__contains__)
        if snapshot and page:
            return snapshot if self._density(snapshot) <= self._density(page) else page
        return snapshot or page

    def evict(self, shelf: Shelf, block: Node | Snapshot) -> None:
        """Drop one copy."""
        self._release(shelf, block)
        if not (block in self.device or block in self.ram or block in self.disk):
            self.discard(block)

    def discard(self, block: Node | Snapshot) -> None:
        """Drop every copy, with whatever is useless without the block."""
        if not block.alive:
            return
        if isinstance(block, Snapshot):
            self.tree.remove_snapshot(block)
            self.empty(block)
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

    def empty(self, block: Node | Snapshot) -> None:
        """Drop every copy, and leave the tree as it is."""
        for shelf in (self.device, self.ram, self.disk):
            self._release(shelf, block)

    def audit_disk(self) -> None:
        """Forget files that were deleted or never written, and drop what the disk cannot hold."""
        disk = self.disk
        for block in disk.audit():
            self.evict(disk, block)
        while disk.used > disk.limit and (victim := self.cheapest(disk)):
            self.evict(disk, victim)
        disk.reclaim(0)

    def _remove_branch(self, node: Node) -> None:
        for block in self.tree.remove_branch(node):
            self.empty(block)

    def _demote(self, node: Node) -> None:
        self.stow(node, node.device)
        self.evict(self.device, node)

    def _spill(self, block: Node | Snapshot, source: int | None) -> bool:
        if block not in self.disk and self.make_room(self.disk, block, self._density(block)):
            self.disk.write(block, self.export(block, source))
        return block in self.disk

    def _release(self, shelf: Shelf, block: Node | Snapshot) -> None:
        if block not in shelf:
            return
        shelf.remove(block)
        if shelf is self.ram:
            block.data = None
        elif shelf is self.device:
            assert block.device is not None
            if isinstance(block, Node):
                del self._owners[block.device]
            (self.pages if isinstance(block, Node) else self.slots).release(block.device)
            block.device = None

    def _in_use(self, node: Node) -> bool:
        return bool(self.pages.holders[node.device] > 1)

    def _density(self, block: Node | Snapshot) -> float:
        """Worth for each byte. A page takes its snapshots with it, so it is worth no less."""
        if isinstance(block, Snapshot):
            return self.tree.worth(block) / self.ram.slot_bytes
        own = PAGE_TOKENS / self.tree.age(block) / self.ram.page_bytes
        return max([own, *map(self._density, block.snapshots)])
