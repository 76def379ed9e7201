"""How many drafts to verify: the likeliest, up to where expected tokens over cost is highest."""

from collections.abc import Container

from pintpot.engine.sequence import Sequence
from pintpot.engine.speculative.costs import DraftCosts

Probabilities = dict[Sequence, list[float]]
"""For every decoding sequence, the probability that each of its draft tokens is accepted."""

MIN_SPEEDUP = 1.03
"""Drafts must promise this gain, since the estimates are no finer."""

MIN_PROBABILITY = 0.05
"""A draft token that is less likely than this pays on no machine."""


def prune(probabilities: list[float]) -> list[float]:
    return [each for each in probabilities if each > MIN_PROBABILITY]


def rank(drafts: Probabilities) -> list[tuple[float, Sequence]]:
    pairs = [(each, sequence) for sequence, own in drafts.items() for each in own]
    return sorted(pairs, key=lambda pair: -pair[0])


def best_throughput(
    drafts: Probabilities,
    costs: DraftCosts,
    budget: int,
    undrafted: Container[Sequence] = (),
    pass_cost: float = 0,
) -> tuple[float, list[Sequence]]:
    """The most tokens for a unit of cost, and the owner of each draft token that gives it.

    The drafts of `undrafted` are yet to be made, at `pass_cost` for each depth.
    """
    tokens = float(len(drafts))
    highest, count, passes = tokens * MIN_SPEEDUP, 0, 0
    order: list[Sequence] = []
    for probability, sequence in rank(drafts)[:budget]:
        order.append(sequence)
        tokens += probability
        if sequence in undrafted:
            passes = max(passes, order.count(sequence))
        if (throughput := tokens / (costs.steps[len(order)] + passes * pass_cost)) > highest:
            highest, count = throughput, len(order)
    return highest, order[:count]


def net_gain(probabilities: list[float], cost: float) -> float:
    """The tokens that a draft should gain, if each of its own costs `cost` of one."""
    return sum(each - cost for each in probabilities if each > cost)
