"""Replays a router's choices through the expert cache, and through others to compare it with.

Each reads a prompt, and then is counted over one-token steps.
"""

import math
from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from benchmarks.routing.trace import Choices
from pintpot.backends.gpu.moe_offload.buffers import HOST_ROWS, MAX_ADMISSIONS
from pintpot.backends.gpu.moe_offload.expert_cache import DECAY, MARGIN, ExpertCache

PROMPT = HOST_ROWS
QWEN_USES = 40 * 8
"""For each token. A trace with fewer may copy as many fewer experts after a step."""


class Rates(NamedTuple):
    """For each use of an expert."""

    hits: float
    copies: float


def ours(
    choices: Choices, experts: int, size: int, decay: float = DECAY, margin: float = MARGIN
) -> Rates:
    """As `RamExperts` runs it when each step's copies end during the next step."""
    cache, copies = ExpertCache(experts, size, decay, margin), 0
    most = math.ceil(MAX_ADMISSIONS * choices[0].size / QWEN_USES)
    cache.admit(size)
    cache.arrived()
    cache.observe(choices[:PROMPT].ravel(), PROMPT, count_hits=False)
    cache.admit(most)
    for used in choices[PROMPT:]:
        cache.observe(used.ravel(), 1)
        cache.arrived()
        copies += len(cache.admit(most).experts)
    uses = cache.hits + cache.misses
    return Rates(cache.hits / uses, copies / uses)


def most_used(choices: Choices, experts: int, size: int, earlier: Choices) -> float:
    """The hit rate of a fixed list: the favourites of an `earlier` text."""
    held = np.argsort(-np.bincount(earlier.ravel(), minlength=experts), kind="stable")[:size]
    return float(np.isin(choices[PROMPT:], held).mean())


def lru(choices: Choices, size: int) -> float:
    """The hit rate if every miss is copied at once, in place of the least recently used."""
    held: OrderedDict[int, None] = OrderedDict()
    hits = []
    for expert in choices.ravel().tolist():
        hits.append(expert in held)
        held[expert] = None
        held.move_to_end(expert)
        if len(held) > size:
            held.popitem(last=False)
    return float(np.mean(hits[choices[:PROMPT].size :]))


def optimum(choices: Choices, experts: int, size: int) -> float:
    """Belady's hit rate: after each step, keep those at hand that will be needed soonest."""
    steps = choices.reshape(len(choices), -1)
    needed_at, again_at = np.full(experts, len(steps)), np.empty_like(steps)
    for step in reversed(range(len(steps))):
        again_at[step], needed_at[steps[step]] = needed_at[steps[step]], step
    held, hits = np.zeros(experts, bool), []
    for used, again in zip(steps, again_at, strict=True):
        hits.append(held[used].mean())
        held[used], needed_at[used] = True, again
        at_hand = np.flatnonzero(held)
        held[at_hand[np.argsort(needed_at[at_hand], kind="stable")[size:]]] = False
    return float(np.mean(hits[PROMPT:]))
