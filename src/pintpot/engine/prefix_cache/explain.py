"""The log line on how much of a prompt is reused, and why no more. It never quotes the prompt."""

from bisect import bisect_right
from collections.abc import Sequence

from pintpot.core.step import pages_for
from pintpot.engine.prefix_cache.tree import MatchResult


def explain(match: MatchResult, length: int, boundaries: Sequence[int], use_cache: bool) -> str:
    """`boundaries` are in order. Call it before the match is brought to the device."""
    used = [*match.path[: pages_for(match.tokens)], *filter(None, [match.snapshot])]
    away = [block for block in used if block.device is None]
    tier = " from disk" if any(b.data is None for b in away) else " from RAM" if away else ""
    why = _cause(match, length, boundaries) if use_cache else "the request turned the cache off"
    return f"prompt of {length} tokens: {match.tokens} reused{tier}; {why}"


def _cause(match: MatchResult, length: int, boundaries: Sequence[int]) -> str:
    if not match.path:
        return "no cached prompt starts as it does"
    last, shared = match.path[-1], match.shared
    if shared == length:
        cause = "all of it was seen before"
    elif shared < last.end or last.children:
        cause = f"it differs from the cache at token {shared}{_place(shared, boundaries)}"
    elif last.lost_child:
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
