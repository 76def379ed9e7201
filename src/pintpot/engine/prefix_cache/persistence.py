"""Carries the cache over a restart: saves it, and indexes the files on starting."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from pintpot.engine.prefix_cache import files
from pintpot.engine.prefix_cache.blocks import TOKEN_BYTES, Node, Snapshot, SnapshotKind
from pintpot.engine.prefix_cache.tiers import TieredCache
from pintpot.engine.prefix_cache.tree import HEAT_DECAY, descendants, path_to, priority_at

log = logging.getLogger(__name__)

SNAPSHOT_SPACING = 8
"""An earlier snapshot is saved whenever the pages since the last reach this many times its size,
so that a save which runs out of time still leaves somewhere to resume."""


def load(tiers: TieredCache) -> None:
    """Put every usable file in the tree, reading headers only, and delete the rest."""
    tree, disk = tiers.tree, tiers.disk
    if not disk.folder:
        return
    unused = set(disk.folder.files())
    children = _read_headers(tiers, sorted(unused))
    nodes = [tree.root]
    for parent in nodes:
        # Pages before their snapshots, and a page before a stale, shorter form of itself.
        for header in sorted(children[parent.digest], key=lambda h: (h.kind, -len(h.tokens))):
            block: Node | Snapshot
            node = tree.find_child(parent, header.tokens)
            if header.kind and node:
                end = node.start + len(header.tokens) // TOKEN_BYTES
                earliest, kind = end - header.rewindable, SnapshotKind(header.kind)
                tree.add(block := Snapshot(node, end, earliest, kind, header.heat))
            elif not header.kind and not node:
                nodes.append(block := tree.insert(parent, header.tokens))
            else:
                continue
            block.last_used = header.last_used
            disk.add(block)
            unused.remove(disk.folder.path / header.name)
    for path in unused:
        with suppress(OSError):
            path.unlink()
    _restore_priorities(tiers, nodes[1:])
    tiers.audit_disk()
    if disk.pages:
        log.info("found %d pages and %d snapshots on disk", len(disk.pages), len(disk.snapshots))


def save(tiers: TieredCache, deadline: float) -> None:
    """Write the most valuable blocks first, until time (by time.monotonic) or space runs out."""
    disk = tiers.disk
    if not disk.folder:
        return
    disk.deadline = deadline
    disk.failing = False  # space may have been freed since
    if not _write(tiers, lambda _: True, lambda: time.monotonic() >= deadline):
        log.warning("time ran out, so only the most useful part of the cache is saved")
    tiers.audit_disk()
    log.info("%d pages and %d snapshots are on disk", len(disk.pages), len(disk.snapshots))


def save_latest(tiers: TieredCache, interrupted: Callable[[], bool]) -> None:
    """Write where conversations are likely to resume. Every snapshot would wear the disk out."""

    def is_latest(snapshot: Snapshot) -> bool:
        return SnapshotKind.SYSTEM in snapshot.kind or snapshot.heat >= HEAT_DECAY / 2

    tiers.disk.failing = False  # space may have been freed since
    _write(tiers, is_latest, interrupted)


def _write(
    tiers: TieredCache, wanted: Callable[[Snapshot], bool], interrupted: Callable[[], bool]
) -> bool:
    """False if it was interrupted. What the disk has is not written again."""
    disk = tiers.disk
    tiers.audit_disk()
    kept: set[Node | Snapshot] = set()
    with tiers.pinning(kept):
        for block in _best_first(tiers, kept, wanted):
            if interrupted():
                return False
            if disk.failing:
                break
            if block not in disk and tiers.make_room(disk, block, math.inf):
                disk.write(block, tiers.export(block, block.device))
    return True


def _read_headers(tiers: TieredCache, paths: list[Path]) -> dict[bytes, list[files.CacheHeader]]:
    """By the digest of the pages before them."""
    assert tiers.disk.folder
    children, damaged = defaultdict(list), 0
    for path in paths:
        if path.suffix in (files.PAGE, files.SNAPSHOT):
            try:
                header, state_bytes = files.read_header(path, tiers.disk.folder.identity)
                tiers.disk.allow_for(header, state_bytes)
                children[header.parent].append(header)
            except (OSError, files.DamagedError):
                damaged += 1
    if damaged:
        log.warning("deleting %d damaged cache files in %s", damaged, tiers.disk.folder.path)
    return children


def _restore_priorities(tiers: TieredCache, nodes: list[Node]) -> None:
    """A file is written once, so a page was last used when the latest page after it was."""
    tree = tiers.tree
    for node in reversed(nodes):
        node.last_used = max([node.last_used, *(each.last_used for each in node.snapshots)])
        node.priority = max(node.priority, priority_at(node.last_used, node.end))
        for snapshot in node.snapshots:
            snapshot.last_used = node.last_used
        node.parent.last_used = max(node.parent.last_used, node.last_used)
        node.parent.priority = max(node.parent.priority, node.priority)
    tree.clock = tree.root.last_used


def _best_first(
    tiers: TieredCache, kept: set[Node | Snapshot], wanted: Callable[[Snapshot], bool]
) -> Iterator[Node | Snapshot]:
    """Each block after the pages that it needs, if they fit. Adds them all to `kept`."""
    tree, disk = tiers.tree, tiers.disk
    nodes = descendants(tree.root)
    if not tree.recurrent:
        nodes.sort(key=lambda node: node.order, reverse=True)
        del nodes[disk.limit // disk.page_bytes :]
        kept.update(nodes)
        yield from nodes
        return
    room = disk.limit
    targets = (snapshot for node in nodes for snapshot in node.snapshots if wanted(snapshot))
    for target in sorted(targets, key=tree.value, reverse=True):
        if target in kept or not target.alive:
            continue
        pages = path_to(target.node, kept)
        if (needed := len(pages) * disk.page_bytes + disk.slot_bytes) > room:
            continue
        room -= needed
        kept.update([*pages, target])  # now, so that making room for one cannot evict the next
        unsaved = 0
        for node in pages:
            yield node
            unsaved += disk.page_bytes
            due = unsaved >= SNAPSHOT_SPACING * disk.slot_bytes and room >= disk.slot_bytes
            if due and node.snapshots and node is not target.node:
                room, unsaved = room - disk.slot_bytes, 0
                kept.add(node.snapshots[0])
                yield node.snapshots[0]
        yield target
