"""The published files on the usual machines: no flags beat the plan, by its own prediction."""

import itertools

import pytest

from pintpot.core.kv_codecs import CODECS
from pintpot.errors import SettingsError
from pintpot.plan.hardware.host import Hardware
from tests.support.sample import sampled

WHOLE = 262_144
F16, EIGHT_BITS = ("f16", "f16"), ("turbo8", "turbo8")
GPUS = ("RTX 4060", "RTX 3060", "RTX 4070 Ti Super", "RTX 3090", "RTX 5090")  # 8 to 32 GB
RAMS = (16, 24, 32, 64)
FILES = (
    "ud_iq4_xs",
    *(
        pytest.param(name, marks=pytest.mark.full)
        for name in (
            "ud_q4_k_xl",
            "ud_iq3_xxs",
            "ud_q3_k_xl",
            "ud_iq4_xs_mtp",
            "apex_compact",
            "apex_quality",
            "config_i",
            "q8_0",
        )
    ),
)


def cache(name):
    return {"cache_type_k": name, "cache_type_v": name}


CACHES = [cache(name) for name in ("f16", "had_q8_0", "turbo8")]
BATCHES = [
    {"ubatch_size": u, "parallel": p} for u, p in ((256, 1), (1024, 1), (2048, 2), (4096, 4))
]
PLACEMENTS = [{"n_cpu_moe": layers} for layers in (0, 10, 20, 30, 40)]


def is_whole(made):
    return made.ctx_size == WHOLE and not made.paged_out


def speed(made):
    """Without lent pages, as the planner chooses: a full context lends none."""
    return made.predictor.predict(made.layout._replace(lends_pages=False))


def turn_seconds(made):
    layout = made.layout._replace(lends_pages=False)
    return made.predictor.prefill_seconds(layout, 0, 4096) + 512 / speed(made).decode_empty


def whole_plans(plan, path, machine, choices):
    for flags in choices:
        try:
            made = plan(path, **machine, **flags)
        except SettingsError:
            continue
        if is_whole(made):
            yield made


@pytest.mark.full
@pytest.mark.parametrize("gpu", sampled(GPUS, ["RTX 4060", "RTX 3090"]))
@pytest.mark.parametrize("name", FILES)
def test_no_plan_with_8_bits_or_more_is_5_percent_faster(plan, published, name, gpu):
    path = published(name)
    for ram in RAMS:
        machine = {"vram": None, "gpu": (gpu,), "ram": ram}
        made = plan(path, **machine)
        others = list(whole_plans(plan, path, machine, CACHES))
        if not others:
            continue
        assert is_whole(made), ram
        assert min(CODECS[codec].bits for codec in made.layout.codecs) >= 8, ram
        assert speed(made).decode_empty >= 0.95 * speed(others[-1]).decode_empty, ram
        assert speed(made).prefill >= 0.95 * speed(others[-1]).prefill, ram
        by_hand = (cache("turbo8") | flags for flags in (*BATCHES, *PLACEMENTS))
        others += whole_plans(plan, path, machine | {"ctx_size": WHOLE}, by_hand)
        assert min(map(turn_seconds, others)) >= 0.95 * turn_seconds(made), ram


@pytest.mark.full
@pytest.mark.parametrize("name", FILES)
def test_f16_is_not_kept_at_a_cost_on_two_slow_cores(plan, published, name):
    slow = {"hardware": Hardware(2, 2**36), "bandwidth": 30e9, "vram": None}
    for gpu, ram in itertools.product(GPUS, RAMS):
        machine = slow | {"gpu": (gpu,), "ram": ram}
        for narrow in whole_plans(plan, published(name), machine, [cache("turbo8")]):
            made = plan(published(name), **machine)
            assert speed(made).decode_empty >= 0.95 * speed(narrow).decode_empty, (gpu, ram)


@pytest.mark.parametrize(
    ("name", "gpu", "ram", "gain"),
    [("ud_q4_k_xl", "RTX 3090", 32, 1.2), ("ud_q3_k_xl", "RTX 4060", 24, 1.2)],
)
def test_f16_is_given_up_where_it_is_slow(plan, published, name, gpu, ram, gain):
    machine = {"vram": None, "gpu": (gpu,), "ram": ram}
    made, exact = (plan(published(name), **machine, **flags) for flags in ({}, cache("f16")))
    assert (is_whole(made), made.layout.codecs) == (True, EIGHT_BITS)
    assert speed(made).decode_empty > gain * speed(exact).decode_empty


@pytest.mark.parametrize("name", ["ud_iq4_xs", "ud_iq4_xs_mtp"])
@pytest.mark.parametrize("free", [23, 24])
def test_ud_iq4_xs_keeps_f16_on_24_gb(plan, published, name, free):
    made = plan(published(name), [free], 32, gpu=("RTX 3090",))
    assert (is_whole(made), made.layout.codecs, made.route) == (True, F16, "gpus")


def test_the_cache_goes_below_8_bits_only_to_fit_the_context(plan, full):
    narrower = 0
    for vram, ram in ((3, 32), (4, 32), (5, 32), (6, 32), (8, 8), (8, 12.5), (0, 19.25)):
        made = plan(full, [vram], ram)
        if made.layout.codecs != EIGHT_BITS:
            narrower += 1
            assert not made.paged_out
            eight = plan(full, [vram], ram, **cache("turbo8"))
            assert eight.paged_out or eight.ctx_size < made.ctx_size
    assert narrower == 2
