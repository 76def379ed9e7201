"""Runs requests on an engine in a repeatable order, and checks its accounting afterwards."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN, Capacity
from pintpot.engine import Engine, Finish, Handle, Request, Sampling, Token
from pintpot.engine.prefix_cache.tree import descendants
from pintpot.engine.request import Event

PATIENCE = 120  # seconds; only a hang takes this long


def capacity_for(ctx_size: int, parallel: int, ubatch_size: int, snapshots: int) -> Capacity:
    """With no spare page, which is the hardest case."""
    short = parallel * SHORT_SPAN
    pages = -(-ctx_size // PAGE_TOKENS)
    return Capacity(pages, parallel + snapshots, ubatch_size + short, parallel, short)


def greedy(prompt: list[int], max_tokens: int | None = 4, **fields: object) -> Request:
    return Request(prompt, Sampling(temperature=0), max_tokens, **fields)


@dataclass
class Run:
    """One request's events. `react` sees each of them, on the engine's thread."""

    request: Request
    react: Callable[["Run"], object] = lambda run: None
    events: list[Event] = field(default_factory=list)
    handle: Handle | None = None
    done: threading.Event = field(default_factory=threading.Event)

    @property
    def ids(self) -> list[int]:
        return [event.id for event in self.events if isinstance(event, Token)]

    @property
    def finish(self) -> Finish:
        assert self.done.wait(PATIENCE), "the request hangs"
        assert [type(event) for event in self.events] == [Token] * len(self.ids) + [Finish]
        return self.events[-1]

    def start(self, engine: Engine) -> None:
        self.handle = engine.submit(self.request, self._receive)

    def _receive(self, event: Event) -> None:
        self.events.append(event)
        if isinstance(event, Finish):
            self.done.set()
        self.react(self)


def together(engine: Engine, *requests: Request | Run) -> list[Run]:
    """Queue all before the engine sees any, and wait for them."""
    runs = [each if isinstance(each, Run) else Run(each) for each in requests]
    with engine._changed:
        for run in runs:
            run.start(engine)
    for run in runs:
        assert run.finish.generated_tokens == len(run.ids)
    return runs


def alone(engine: Engine, request: Request | Run) -> Run:
    return together(engine, request)[0]


def reused(engine: Engine, prompt: list[int], max_tokens: int = 4, **fields: object) -> int:
    return alone(engine, greedy(prompt, max_tokens, **fields)).finish.cached_tokens


def assert_no_leaks(engine: Engine) -> None:
    """In an idle engine, the tree, each tier's index and the back end's pools all agree."""
    tiers = engine._tiers
    nodes = descendants(tiers.tree.root)
    snapshots = [snapshot for node in nodes for snapshot in node.snapshots]
    blocks = {*nodes, *snapshots}
    indexes = tiers.device, tiers.ram, tiers.disk
    on_device, in_ram, on_disk = ({*tier.pages, *tier.snapshots} for tier in indexes)
    assert on_device == {block for block in blocks if block.device is not None}
    assert in_ram == {block for block in blocks if block.data is not None}
    assert on_device | in_ram | on_disk == blocks
    assert all(tier.used <= tier.limit for tier in indexes)
    assert all(node.parent.priority >= node.priority for node in nodes if node.start)
    for pool, held in ((tiers.pages, nodes), (tiers.slots, snapshots)):
        ids = np.array([block.device for block in held if block.device is not None], int)
        ref_counts = np.bincount(ids, minlength=pool.size)
        assert ref_counts.max() <= 1
        assert pool.ref_counts.tolist() == ref_counts.tolist()
        assert sorted(pool._free) == np.flatnonzero(ref_counts == 0).tolist()
