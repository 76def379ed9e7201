"""Rotary frequencies, with linear or YaRN scaling for contexts longer than the trained one."""

import math

import numpy as np
from numpy.typing import NDArray

from pintpot.core.ops import Floats, Rope
from pintpot.models.weights import Weights


def load_rope(weights: Weights, head_size: int, rounded_ramp: bool = True) -> Rope:
    """With one position for a token, and each pair half the rope's width apart."""
    return plain_rope(*load_frequencies(weights, head_size, rounded_ramp))


def plain_rope(frequencies: Floats, magnitude: float = 1) -> Rope:
    return Rope(frequencies, np.zeros(len(frequencies), np.int32), False, magnitude)


def unscaled_frequencies(base: float, width: int) -> NDArray[np.float64]:
    return base ** -(np.arange(0, width, 2) / width)


def load_frequencies(
    weights: Weights, head_size: int, rounded_ramp: bool = True
) -> tuple[Floats, float]:
    """Radians that each pair turns from one position to the next, and the pairs' magnitude.

    `rounded_ramp` is whether YaRN's ramp starts and ends at whole pairs.
    """
    width = weights.size("rope.dimension_count", head_size)
    weights.require(width % 2 == 0 and width <= head_size, f"its rope is {width} wide")
    base = weights.number("rope.freq_base", 10_000)
    frequencies = unscaled_frequencies(base, width)
    if weights.has("rope_freqs.weight"):
        divisors = weights.floats("rope_freqs.weight", width // 2)
        weights.require(bool((divisors > 0).all()), "rope_freqs.weight is not positive")
        frequencies /= divisors

    kind, factor = _scaling(weights)
    magnitude = 1.0
    if kind == "linear":
        frequencies /= factor
    elif kind == "yarn":
        weights.require(base > 1, "YaRN needs a rope.freq_base over 1")
        kept = 1 - _yarn_ramp(weights, width, base, rounded_ramp)
        interpolated = 1 - kept * weights.number("rope.scaling.yarn_ext_factor", 1)
        frequencies *= 1 - interpolated + interpolated / factor
        magnitude = 1 + 0.1 * math.log(max(factor, 1))
        magnitude *= weights.number("rope.scaling.attn_factor", 1)
    return frequencies.astype(np.float32), magnitude


def load_context_length(weights: Weights) -> int:
    """Files with YaRN state either the extended length or the original one."""
    stated = weights.size("context_length")
    kind, factor = _scaling(weights)
    if kind != "yarn":
        return stated
    return max(stated, int(_original_length(weights) * factor))


def _scaling(weights: Weights) -> tuple[str, float]:
    stated = weights.checkpoint.hyperparameters
    kind = str(stated.get("rope.scaling.type", "linear"))  # a bare factor means linear
    if kind in ("none", "default"):
        return "none", 1
    if kind not in ("linear", "yarn"):
        raise weights.unsupported(f"rope scaling ({kind:.20})")
    unset = np.array_equal(stated.get("rope.scaling.factor", 0), 0)  # GGUF's "no factor"
    factor = 1 if unset else weights.number("rope.scaling.factor")
    weights.require(1 / 1024 <= factor <= 1024, f"its rope is scaled by {factor:g}")
    return kind, factor


def _original_length(weights: Weights) -> int:
    stated = weights.size("rope.scaling.original_context_length", 0, minimum=0)
    return stated or weights.size("context_length")


def _yarn_ramp(weights: Weights, width: int, base: float, rounded: bool) -> NDArray[np.float64]:
    """0 for the fast pairs, which keep their speed, up to 1 for the slow ones."""

    def pair_that_turns(times: float) -> float:
        wavelength = _original_length(weights) / times
        return width / 2 * math.log(wavelength / math.tau, base)

    first = max(pair_that_turns(weights.number("rope.scaling.yarn_beta_fast", 32)), 0)
    last = pair_that_turns(weights.number("rope.scaling.yarn_beta_slow", 1))
    if rounded:
        first, last = math.floor(first), math.ceil(last)
    span = min(last, width - 1) - first
    ramp: NDArray[np.float64] = (np.arange(width // 2) - first) / max(span, 0.001)
    return ramp.clip(0, 1)
