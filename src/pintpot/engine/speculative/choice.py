"""Which drafts are worth a step's while.

A step's worth is the tokens that it is expected to give, over its cost. Drafts are added from the
likeliest down, to where that is highest.
"""

from collections.abc import Container

from pintpot.engine.sequence import Sequence
from pintpot.engine.speculative.costs import DraftCosts

Chances = dict[Sequence, list[float]]
"""For every decoding sequence, the chance that each of its drafts is accepted."""

MARGIN = 1.03
"""Drafts must promise this gain: the estimates are no finer."""

HOPELESS = 0.05


def hopeful(chances: list[float]) -> list[float]:
    """Without the drafts that could pay on no machine."""
    return [chance for chance in chances if chance > HOPELESS]


def rank(chances: Chances) -> list[tuple[float, Sequence]]:
    pairs = [(chance, sequence) for sequence, own in chances.items() for chance in own]
    return sorted(pairs, key=lambda pair: -pair[0])


def best(
    chances: Chances,
    costs: DraftCosts,
    room: int,
    undrafted: Container[Sequence] = (),
) -> tuple[float, list[Sequence]]:
    """The most tokens for a unit of cost, and whose drafts give that.

    Each depth of those that are `undrafted` costs a pass of the MTP layer too.
    """
    tokens = float(len(chances))
    highest, count, passes = tokens * MARGIN, 0, 0
    order: list[Sequence] = []
    for chance, sequence in rank(chances)[:room]:
        order.append(sequence)
        tokens += chance
        if sequence in undrafted:
            passes = max(passes, order.count(sequence))
        if (worth := tokens / (costs.steps[len(order)] + passes * costs.mtp_pass)) > highest:
            highest, count = worth, len(order)
    return highest, order[:count]


def surplus(chances: list[float], price: float) -> float:
    """The tokens that these drafts should gain, if each costs `price` of one."""
    return sum(chance - price for chance in chances if chance > price)
