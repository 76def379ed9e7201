"""Says in words why a prompt reuses no more than it does. It never quotes the prompt."""

from bisect import bisect_right
from collections.abc import Sequence

from pintpot.engine.prefix_cache.tree import Match


def explain(match: Match, length: int, boundaries: Sequence[int]) -> str:
    """`boundaries` are in order."""
    if not match.path:
        return "no cached prompt starts as it does"
    last, shared = match.path[-1], match.shared
    if shared == length:
        cause = "all of it was seen before"
    elif shared < last.end or last.children:
        cause = f"it differs from the cache at token {shared}{_place(shared, boundaries)}"
    elif last.trimmed:
        cause = f"the cache ends at token {shared}, and what followed was evicted"
    else:
        cause = f"it continues a cached prompt from token {shared}"
    if (again := min(shared, length - 1) - match.tokens) > 0:
        tokens = "1 shared token is" if again == 1 else f"{again} shared tokens are"
        cause += f"; {tokens} read again, for want of a nearer snapshot"
    return cause


def _place(position: int, boundaries: Sequence[int]) -> str:
    if not boundaries:
        return ""
    passed = bisect_right(boundaries, position)
    if not passed:
        return ", in the tools or the first message"
    beyond = position - boundaries[passed - 1]
    return f", {beyond} tokens after message boundary {passed} of {len(boundaries)}"
