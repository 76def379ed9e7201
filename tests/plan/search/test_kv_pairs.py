"""KV pairs are ranked by what was measured, and a harmful one is named."""

import itertools
import re

import pytest

from pintpot.core.kv_codecs import CODECS
from pintpot.errors import SettingsError
from pintpot.options import Options
from pintpot.plan.search import kv_pairs
from tests.support.paths import ROOT

PAIRS = list(itertools.product(CODECS, repeat=2))
BY_FLAGS = {kv_pairs.as_flags(pair): pair for pair in PAIRS}


def test_the_planners_figures_are_the_manuals():
    page = (ROOT / "docs" / "reference" / "quality.md").read_text()
    rows = re.findall(r"(?m)^\| BF16 \| `(\w+)/(\w+)` \|[^|]*\|[^|]*\| ([\d.]+) ±", page)
    assert {(k, v): float(mean) for k, v, mean in rows} | {kv_pairs.EXACT: 0} == kv_pairs.MEASURED


@pytest.mark.parametrize("head_size", [64, 96, 256])
def test_the_ranking_spends_bits_on_keys_first(head_size):
    ranked = kv_pairs.ranking([head_size])
    assert ranked[0] == kv_pairs.EXACT and len(ranked) == 3
    assert ranked == sorted(ranked, key=kv_pairs.divergence)
    assert ranked == sorted(ranked, key=kv_pairs.bits, reverse=True)
    for keys, values in ranked:
        assert CODECS[keys].bits >= CODECS[values].bits and CODECS[values].fits(head_size)
        assert not list(kv_pairs.warnings((keys, values), [head_size]))


@pytest.mark.parametrize(
    ("keys", "values", "blamed"),
    [
        ("turbo3", "q8_0", "keys"),
        ("q4_0", "f16", "keys"),
        ("turbo2", "turbo2", "keys"),
        ("f16", "turbo2", "values"),
        ("q8_0", "turbo3", None),
        ("q8_0", "q5_0", None),
        ("fp8", "fp8", None),
    ],
)
def test_a_harmful_pair_is_kept_with_a_warning(plan, standin, keys, values, blamed):
    made = plan(standin(), **kv_pairs.as_options((keys, values)))
    assert made.layout.codecs == (keys, values)
    assert [f"through its {blamed}" in each for each in made.warnings] == [True] * bool(blamed)


def test_the_pair_that_a_warning_suggests_gets_none():
    for pair in PAIRS:
        for warning in kv_pairs.warnings(pair, [256]):
            better = BY_FLAGS[re.search(r"(-ctk .*?) takes", warning)[1]]
            assert not list(kv_pairs.warnings(better, [256])), warning
            assert ("no more memory" in warning) == (kv_pairs.bits(better) <= kv_pairs.bits(pair))


@pytest.mark.parametrize("name", ["q8_0", "q5_0", "q4_0"])
def test_a_q_type_is_rotated_unless_a_flag_says_not(plan, standin, name):
    for rotate, values in ((None, f"had_{name}"), (True, f"had_{name}"), (False, name)):
        made = plan(standin(), cache_type_k=name, cache_type_v=name, v_cache_hadamard=rotate)
        assert (made.layout.capacity.key_codec, made.layout.capacity.value_codec) == (
            f"had_{name}",
            values,
        )


def test_a_codec_that_cannot_hold_the_heads_is_refused():
    with pytest.raises(SettingsError, match=r"-ctv: .* multiple of 64 .* are 96"):
        kv_pairs.ladder(Options.of("", cache_type_v="turbo4").fit, [96])
