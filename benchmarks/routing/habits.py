"""Statistics of a router's choices, and made-up choices to set beside them."""

import numpy as np

from benchmarks.routing.trace import Choices


def repeats(choices: Choices, distance: int) -> float:
    """The share of a token's experts that the token this far before it used too."""
    same = choices[distance:, :, :, None] == choices[:-distance, :, None, :]
    return float(same.any(axis=-1).mean())


def busiest(choices: Choices, experts: int, share: float) -> float:
    """The share of all uses that goes to this share of the experts."""
    uses = np.sort(np.bincount(choices.ravel(), minlength=experts))[::-1]
    return float(uses[: int(share * experts)].sum() / choices.size)


def distinct(choices: Choices, tokens: int) -> float:
    """The experts that a step of this many tokens uses, over those that one token does."""
    steps = choices[: len(choices) // tokens * tokens].reshape(-1, tokens * choices[0].size)
    changes = np.count_nonzero(np.diff(np.sort(steps), prepend=-1), axis=1)
    return float(changes.mean() / choices[0].size)


def renumbered(choices: Choices, experts: int, every: int) -> Choices:
    """With each layer's experts shuffled anew after every so many tokens."""
    random, numbers = np.random.default_rng(0), np.arange(experts).reshape(choices.shape[1], -1)
    runs = (choices[start : start + every] for start in range(0, len(choices), every))
    return np.concatenate([random.permuted(numbers, axis=1).ravel()[run] for run in runs])
