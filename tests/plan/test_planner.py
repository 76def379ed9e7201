import re
from dataclasses import replace

import pytest

from pintpot.errors import SettingsError
from pintpot.plan import Hardware, make_plan
from pintpot.settings import Settings
from pintpot.step import PAGE_TOKENS, Capacity, Footprint

MIB, GIB = 2**20, 2**30
CONTEXT, WEIGHTS = 262_144, 16 * GIB


def qwen(capacity, threads):
    """Near the real model: 20 KiB a token in f16, and 63 MiB a slot."""
    half = {"f16": 10240, "q8_0": 5440}
    page = PAGE_TOKENS * (half[capacity.key_codec] + half[capacity.value_codec])
    return Footprint(page, 63 * MIB, capacity.step_tokens * 200_000 + threads * MIB)


def plan(ram=64 * GIB, measure=qwen, **fields):
    return make_plan(Settings("model", **fields), CONTEXT, WEIGHTS, measure, Hardware(8, int(ram)))


def refusal(**arguments):
    with pytest.raises(SettingsError) as caught:
        plan(**arguments)
    return str(caught.value)


def test_the_defaults_hold_the_whole_context():
    made = plan()
    assert (made.ctx_size, made.threads, made.warnings) == (CONTEXT, 8, ())
    assert made.capacity == Capacity(4096 + 8, 4 + 12, 1024 + 32, 4, 32)


def test_snapshots_are_bounded_and_need_recurrent_state():
    def stateless(capacity, threads):
        return replace(qwen(capacity, threads), slot_bytes=0)

    assert plan(cache_ram=0).capacity.slots == 4
    assert plan(cache_ram=10**6).capacity.slots == 4 + 64
    assert plan(measure=stateless).capacity.slots == 4


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("ctx_size", 0, "-c"),
        ("threads", 0, "-t"),
        ("threads", 10**6, "-t"),
        ("parallel", -1, "-np"),
        ("ubatch_size", 0, "-ub"),
        ("cache_ram", -5, "--cache-ram"),
        ("cache_type_k", "q3", "-ctk.*f16, q8_0"),
        ("cache_type_v", "", "-ctv"),
        ("device", "tpu", "--device"),
    ],
)
def test_bad_settings_name_their_flag(field, value, message):
    assert re.search(message, refusal(**{field: value}))


def test_a_refusal_says_by_how_much_and_its_advice_fits():
    message = refusal(ram=3 * GIB)
    assert "need 6.2 GiB at -c 262144, and 3.0 GiB is available: 3.2 GiB short" in message
    wide, narrow = map(int, re.search(r"fit: -c (\d+), or -c (\d+) -ctk q8_0", message).groups())
    plan(ram=3 * GIB, ctx_size=wide)
    plan(ram=3 * GIB, ctx_size=narrow, cache_type_k="q8_0", cache_type_v="q8_0")
    assert "Not enough memory" in refusal(ram=3 * GIB, ctx_size=int(wide * 1.2))


def test_when_no_context_fits_the_advice_cuts_the_rest():
    ctx_size = re.search(r"-c (\d+) -np 1 -ub 128 --cache-ram 0", refusal(ram=GIB / 2))[1]
    plan(ram=GIB / 2, ctx_size=int(ctx_size), parallel=1, ubatch_size=128, cache_ram=0)
    assert "Close other programs" in refusal(ram=MIB)


def test_weights_beyond_memory_warn_if_mapped_and_are_refused_if_not():
    (warning,) = plan(ram=12 * GIB).warnings
    assert "by 10.2 GiB" in warning
    assert "without --no-mmap" in refusal(ram=12 * GIB, mmap=False)


def test_more_threads_than_cores_warns():
    assert "8 physical cores" in plan(threads=9).warnings[0]


def test_more_context_than_the_model_has_is_capped_with_a_warning():
    capped = plan(ctx_size=2 * CONTEXT)
    assert capped.ctx_size == CONTEXT
    assert "Using its whole context, -c 262144" in capped.warnings[0]
