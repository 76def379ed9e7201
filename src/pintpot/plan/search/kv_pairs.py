"""Pairs of KV codecs, for keys and for values: what each costs in quality, and which to take."""

from collections.abc import Collection, Iterator
from typing import Any

from pintpot.core.kv_codecs import CODECS, codec_for
from pintpot.errors import SettingsError
from pintpot.options.declared import FitOptions

Pair = tuple[str, str]

EXACT = ("f16", "f16")

MEASURED: dict[Pair, float] = {
    EXACT: 0,
    ("bf16", "bf16"): 0.0000372,
    ("turbo8", "turbo8"): 0.000278,
    ("had_q8_0", "had_q8_0"): 0.000281,
    ("q8_0", "q8_0"): 0.00194,
    ("q8_0", "q5_0"): 0.00337,
    ("turbo8", "turbo4"): 0.00491,
    ("had_q5_0", "had_q5_0"): 0.00959,
    ("fp8", "fp8"): 0.0103,
    ("turbo8", "turbo3"): 0.0166,
    ("q5_0", "q5_0"): 0.0543,
    ("had_q4_0", "had_q4_0"): 0.0697,
    ("turbo4", "turbo4"): 0.0705,
    ("turbo8", "turbo2"): 0.0743,
    ("turbo4", "turbo8"): 0.0771,
    ("q4_0", "q4_0"): 0.164,
    ("turbo3", "turbo3"): 0.212,
    ("turbo2", "turbo2"): 0.994,
}
"""Mean KL divergence from an f16 cache on SmolLM2-1.7B, as docs/reference/quality.md gives it."""

NEARLY_EXACT = 0.0005
ACCEPTABLE = 0.01  # the most that a plan chooses by itself
HARMFUL = 0.05
LEAST_SAVING = 0.2  # of its bytes, for a pair to be worth a place below another

_ROTATED = "had_"


def divergence(pair: Pair) -> float:
    """As measured, or else the sum of what its keys and its values were measured to cost."""
    return MEASURED.get(pair, _key_cost(pair[0]) + _value_cost(pair[1]))


def bits(pair: Pair) -> float:
    return sum(CODECS[name].bits_per_value for name in pair)


def ranking(head_sizes: Collection[int]) -> list[Pair]:
    """From the most exact to the smallest, each the best measured at its size."""
    ranked = [EXACT]
    for pair in sorted(MEASURED, key=divergence):
        is_smaller = bits(pair) <= bits(ranked[-1]) * (1 - LEAST_SAVING)
        if is_smaller and _fits(pair, head_sizes) and divergence(pair) <= ACCEPTABLE:
            ranked.append(pair)
    return ranked


def ladder(given: FitOptions, head_sizes: Collection[int], most: float = ACCEPTABLE) -> list[Pair]:
    """The ranking down to a divergence of `most`, with what the flags say in place of ours."""
    keys = _given("k", given.cache_type_k, given.k_cache_hadamard, head_sizes)
    values = _given("v", given.cache_type_v, given.v_cache_hadamard, head_sizes)
    pairs = (
        (
            keys or _rotated(k, given.k_cache_hadamard),
            values or _rotated(v, given.v_cache_hadamard),
        )
        for k, v in ranking(head_sizes)
        if divergence((k, v)) <= most
    )
    return list(dict.fromkeys(pairs))


def as_options(pair: Pair) -> dict[str, Any]:
    """For exactly this pair, under the names that other servers know: had_q4_0 is their q4_0."""
    fields: dict[str, Any] = {}
    for side, name in zip("kv", pair, strict=True):
        fields[f"cache_type_{side}"] = name.removeprefix(_ROTATED)
        fields[f"{side}_cache_hadamard"] = False if _can_rotate(name) else None
    return fields


def as_flags(pair: Pair) -> str:
    sides = list(zip("kv", pair, strict=True))
    types = [f"-ct{side} {name.removeprefix(_ROTATED)}" for side, name in sides]
    return " ".join(types + [f"--no-{s}-cache-hadamard" for s, name in sides if _can_rotate(name)])


def warnings(pair: Pair, head_sizes: Collection[int]) -> Iterator[str]:
    """Of a pair that harms answers, or that spends its bits on the values."""
    loss, swapped = divergence(pair), (pair[1], pair[0])
    if loss < HARMFUL and not (loss > ACCEPTABLE and divergence(swapped) < loss / 2):
        return
    usable = [(k, v) for k in CODECS for v in CODECS if _fits((k, v), head_sizes)]
    better = min((each for each in usable if bits(each) <= bits(pair)), key=divergence)
    advice = f"{as_flags(better)} takes no more memory, and gives {_figure(better)}"
    if divergence(better) >= min(HARMFUL, loss / 2):
        better = ranking(head_sizes)[-1]
        more = bits(better) / bits(pair) - 1
        advice = f"{as_flags(better)} takes {more:.0%} more memory, and gives {_figure(better)}"
    yield (
        f"A {'/'.join(pair)} KV cache harms answers, mostly through its "
        f"{'keys' if _key_cost(pair[0]) > _value_cost(pair[1]) else 'values'}: on a small model "
        f"its KL divergence is {_figure(pair)}. {advice}. `pintpot eval --kv` measures yours."
    )


def _figure(pair: Pair) -> str:
    return f"{'' if pair in MEASURED else 'about '}{divergence(pair):.2g}"


def _value_cost(name: str) -> float:
    """Attention is linear in the values, so their cost follows the codec's squared error."""
    measured = MEASURED["turbo8", "turbo4"] - MEASURED["turbo8", "turbo8"]
    return min(measured * CODECS[name].error / CODECS["turbo4"].error, MEASURED[name, name])


def _key_cost(name: str) -> float:
    return MEASURED[name, name] - _value_cost(name)


def _fits(pair: Pair, head_sizes: Collection[int]) -> bool:
    return all(CODECS[name].fits(size) for name in pair for size in head_sizes)


def _can_rotate(name: str) -> bool:
    return _ROTATED + name in CODECS


def _rotated(name: str, wanted: bool | None) -> str:
    """Unless told not to: it costs no bytes, and loses less."""
    plain = name.removeprefix(_ROTATED)
    return _ROTATED + plain if wanted is not False and _can_rotate(plain) else plain


def _given(side: str, name: str | None, rotate: bool | None, head_sizes: Collection[int]) -> str:
    if name is None:
        return ""
    for size in head_sizes:
        try:
            codec_for(name, size)
        except ValueError as error:
            raise SettingsError(f"-ct{side}: {error}.") from None
    return _rotated(name, rotate)
