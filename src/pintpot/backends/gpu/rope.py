"""RoPE as a table of integers, whose angles stay exact at any position."""

from fractions import Fraction
from math import tau

import numpy as np
from numpy.typing import NDArray

from pintpot.core.ops import Rope


def rope_table(rope: Rope, size: int) -> NDArray[np.int64]:
    """[3, size]: each dimension's partner, axis, and turn in 2^-64 of a circle.

    The first of a pair turns the other way.
    """
    pairs = np.arange(len(rope.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if rope.adjacent else (pairs, pairs + len(pairs))
    table = np.zeros((3, size), np.int64)
    table[0] = np.arange(size)
    table[0, first], table[0, second] = second, first
    table[1, first] = table[1, second] = rope.axes
    turns = [round(Fraction(float(f)) / Fraction(tau) * 2**64) % 2**64 for f in rope.frequencies]
    table[2, second] = np.array(turns, np.uint64).view(np.int64)
    table[2, first] = -table[2, second]
    return table
