"""Shares the back end's pages and slots among running sequences and the prefix cache.

A page is written only by its sole owner, so neither another sequence nor a failed step can change
what the cache holds.
"""

from collections.abc import Collection

import numpy as np

from pintpot.core.step import PAGE_TOKENS, Backend, pages_for
from pintpot.engine.chunking import INTERVAL
from pintpot.engine.prefix_cache.blocks import TOKEN_BYTES, Node, Snapshot, SnapshotKind
from pintpot.engine.prefix_cache.tiers import TieredCache
from pintpot.engine.prefix_cache.tree import MatchResult, path_to, reuse_probability
from pintpot.engine.sequence import PendingSnapshot, Sequence, SnapshotPoints
from pintpot.errors import DeviceError


class KvManager:
    def __init__(self, backend: Backend, tiers: TieredCache) -> None:
        self._backend = backend
        self._tiers = tiers
        self._tree = tiers.tree
        self.pages = tiers.pages
        self.slots = tiers.slots

    def match(self, sequence: Sequence, limit: int) -> MatchResult:
        if self._tiers.disk.needs_audit:
            self._tiers.audit_disk()
        return self._tree.match(sequence.tokens, limit) if sequence.use_cache else MatchResult()

    def pages_needed(
        self, sequence: Sequence, match: MatchResult, running: Collection[Sequence]
    ) -> tuple[int, int]:
        """How many pages `running` hold, and how many more its tokens so far would take."""
        held = np.zeros(self.pages.size, bool)
        for other in running:
            held[other.pages] = True
        whole = match.path[: match.tokens // PAGE_TOKENS]
        shared = int(held[[node.device for node in whole if node.device is not None]].sum())
        return int(held.sum()), pages_for(sequence.length) - shared

    def attach(self, sequence: Sequence, match: MatchResult) -> bool:
        """Give the sequence a slot, and the pages and state of its match.

        False, with nothing given, if a file was damaged: a new match will do without it.
        """
        tree, path = self._tree, match.path[: pages_for(match.tokens)]
        tree.clock += 1
        tree.touch(match.path, sequence.length)
        if match.snapshot:  # perhaps in a page beside the path
            tree.touch(path_to(match.snapshot.node), sequence.length)
        for snapshot in match.passed:
            snapshot.last_used = tree.clock
        with self._tiers.pinning(set(path)):
            slot = self._restore_state(match)
            if slot is None:
                return False
            restored = False
            try:
                restored = self._restore_pages(sequence, path)
            finally:
                if not restored:
                    self.slots.release(slot)
        if restored:
            sequence.slot = slot
            sequence.computed = sequence.inserted = match.tokens
            sequence.earliest = match.snapshot.earliest if match.snapshot else 0
        return restored

    def reserve(self, sequence: Sequence, count: int) -> bool:
        """Give it pages of its own for `count` more tokens. False if the cache cannot free them."""
        if self._shares_next_page(sequence) and not self._copy_next_page(sequence):
            return False
        for _ in range(pages_for(sequence.computed + count) - len(sequence.pages)):
            if (page := self._tiers.allocate_page()) is None:
                return False
            sequence.pages = np.append(sequence.pages, np.int32(page))
        return True

    def reserve_drafts(self, sequence: Sequence, count: int) -> int:
        """How many of these drafts it gets pages for. None is worth pre-empting a request."""
        if self.reserve(sequence, 1 + count):
            return count
        return len(sequence.pages) * PAGE_TOKENS - sequence.length

    def rewind(self, sequence: Sequence, tokens: int) -> None:
        """After a step that verified drafts, forget the rejected ones."""
        sequence.computed -= tokens
        # As after a plain step. More would let drafts decide what a later prompt reuses, and
        # generated tokens are rounded otherwise than those that are prefilled.
        sequence.earliest = sequence.computed - 1
        if tokens and self._backend.recurrent:
            self._backend.rewind(sequence.slot, tokens)

    def reserve_snapshots(self, sequence: Sequence, snapshots: SnapshotPoints) -> None:
        """Find slots for snapshots inside its next span, unless that evicts more valuable ones."""
        for position, kind in snapshots.items():
            value = min(position, INTERVAL) * reuse_probability(kind, heat=0)
            if (slot := self._tiers.allocate_slot(value)) is not None:
                sequence.pending.append(PendingSnapshot(position, kind, slot))

    def record(self, sequence: Sequence, kind: SnapshotKind) -> None:
        """Cache what a running sequence has computed: with a `kind`, its present state too."""
        self._record_pending(sequence)
        if self._backend.lends_pages and not sequence.prefilling:
            self._tiers.vacate_page()  # one a token, so that a short request displaces little
        if not kind:
            if sequence.prefilling and sequence.computed - sequence.inserted >= PAGE_TOKENS:
                self._insert_pages(sequence, sequence.computed - sequence.computed % PAGE_TOKENS)
            return
        if not (snapshot := self._insert(sequence, sequence.computed, sequence.earliest, kind)):
            return
        tiers = self._tiers
        try:
            # With no slot free, one copy to RAM is quicker than moving another snapshot there.
            if tiers.slots.free or not tiers.offload(snapshot, sequence.slot):
                slot = tiers.allocate_slot(self._tree.value(snapshot)) if snapshot.alive else None
                if slot is not None and snapshot.alive:
                    tiers.place(snapshot, slot)
                    self._backend.copy_slot(sequence.slot, slot)
                    return
                if slot is not None:
                    self.slots.release(slot)
                tiers.discard(snapshot)
        except DeviceError:
            raise  # the block is not at fault, so its file stays
        except Exception:
            tiers.discard(snapshot)
            raise

    def detach(self, sequence: Sequence, keep: bool) -> None:
        """Take back its memory. With `keep`, what it has computed goes to the cache."""
        snapshot = None
        if keep and (end := sequence.computed):
            self._record_pending(sequence)
            snapshot = self._insert(sequence, end, sequence.earliest, SnapshotKind.TURN)
        self._donate_slot(snapshot, sequence.slot)
        while sequence.pending:
            self.slots.release(sequence.pending.pop().slot)
        self.pages.release(sequence.pages)
        self._tiers.device.unpark()
        sequence.pages = np.empty(0, np.int32)
        sequence.computed = sequence.earliest = 0
        sequence.embeddings = {}

    def _restore_state(self, match: MatchResult) -> int | None:
        snapshot, data = match.snapshot, None
        source = snapshot.device if snapshot else None
        if snapshot and source is None and (data := self._tiers.fetch(snapshot)) is None:
            return None
        slot = self._tiers.allocate_slot()  # this may evict the snapshot, but leaves its bytes be
        assert slot is not None
        try:
            if data is not None:
                self._backend.import_slot(slot, data)
            elif source is not None and source != slot:
                self._backend.copy_slot(source, slot)
            if snapshot and snapshot.end > match.tokens:
                self._backend.rewind(slot, snapshot.end - match.tokens)
        except DeviceError:
            raise  # the block is not at fault, so its file stays
        except Exception:
            self.slots.release(slot)
            if snapshot:  # or every retry of this prompt would fail the same way
                self._tiers.discard(snapshot)
            raise
        return slot

    def _restore_pages(self, sequence: Sequence, path: list[Node]) -> bool:
        # Those on the device are held first, so that they are not evicted for the others.
        held = [node.device for node in path if node.device is not None]
        self.pages.share(np.array(held, np.int32))
        try:
            for node in path:
                if node.device is None:
                    if not self._tiers.restore_page(node):
                        return False
                    assert node.device is not None
                    held.append(self.pages.share_one(node.device))
            sequence.pages = self.pages.share(np.array([node.device for node in path], np.int32))
        finally:
            self.pages.release(np.array(held, np.int32))
        return True

    def _shares_next_page(self, sequence: Sequence) -> bool:
        index, used = divmod(sequence.computed, PAGE_TOKENS)
        return bool(used and self.pages.ref_counts[sequence.pages[index]] > 1)

    def _copy_next_page(self, sequence: Sequence) -> bool:
        index = sequence.computed // PAGE_TOKENS
        shared = int(sequence.pages[index])
        if (own := self._tiers.allocate_page()) is None:
            self._tiers.unshare(shared)
            return not self._shares_next_page(sequence)
        sequence.pages[index] = own
        try:
            self._backend.copy_page(shared, own)
        finally:  # only now: making room may have dropped the cache's reference
            self.pages.release(shared)
        return True

    def _record_pending(self, sequence: Sequence) -> None:
        while sequence.pending and sequence.pending[0].position < sequence.computed:
            position, kind, slot = sequence.pending.pop(0)
            self._donate_slot(self._insert(sequence, position, position, kind), slot)

    def _donate_slot(self, snapshot: Snapshot | None, slot: int) -> None:
        if snapshot:
            self._tiers.place(snapshot, slot)
        else:
            self.slots.release(slot)

    def _insert(
        self, sequence: Sequence, end: int, earliest: int, kind: SnapshotKind
    ) -> Snapshot | None:
        """Insert `end` tokens. Returns a snapshot that needs its state, unless there is one."""
        tree, node = self._tree, self._insert_pages(sequence, end)
        if not tree.recurrent:
            return None
        duplicate = tree.duplicate(node, end)
        if duplicate and duplicate.earliest <= earliest:
            tree.refresh(duplicate, kind)
            return None
        snapshot = Snapshot(node, end, earliest, kind, last_used=tree.clock)
        tree.add(snapshot)
        tree.decay_before(snapshot)
        if duplicate:
            snapshot.kind |= duplicate.kind
            self._tiers.discard(duplicate)
        return snapshot

    def _insert_pages(self, sequence: Sequence, end: int) -> Node:
        """Put its pages in the tree, wherever the device has none for the same tokens."""
        tree, tiers = self._tree, self._tiers
        data, step = sequence.tokens[:end].tobytes(), PAGE_TOKENS * TOKEN_BYTES
        node, path = tree.root, []
        for index in range(pages_for(end)):
            tokens = data[index * step : (index + 1) * step]
            was_saved = False
            if not (child := tree.find_child(node, tokens)):
                if outgrown := tree.partial_leaf(node, tokens):
                    was_saved = outgrown in tiers.disk
                    tiers.drop_copies(outgrown)
                child = tree.insert(node, tokens)
            if child.device is None and child.tokens == tokens:
                tiers.place(child, self.pages.share_one(int(sequence.pages[index])))
            if was_saved:  # or a crash would leave its snapshots on disk with no page
                tiers.disk.write(child, tiers.export(child, child.device))
            path.append(node := child)
        tree.touch(path, sequence.length)
        sequence.inserted = end
        return node
