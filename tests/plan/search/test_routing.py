"""The planner's image of a router, against what trained ones were seen to do."""

import re
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from pintpot.plan.search import routing
from tests.support.routing import PAGE, measured
from tools import standin as tool


def test_hit_rates_are_within_nine_points_of_granites():
    rows = list(measured())
    assert {row.used for row in rows} == {1 / 32, 1 / 4}
    for row in rows:
        assert routing.hit_rate(row.cached, row.used) == pytest.approx(row.predicted, abs=5e-4)
        assert row.predicted == pytest.approx(row.hits, abs=0.09)


def test_hit_rates_are_within_six_points_of_the_reports_on_qwen():
    rows = re.findall(r"(?m)^\| Qwen3.6.* \| ([\d.]+)% \| (\d+) \| (\d+) \|", PAGE)
    assert len(rows) == 4
    for cached, reported, predicted in rows:
        found = 100 * routing.hit_rate(float(cached) / 100, 8 / 256)
        assert round(found) == int(predicted) and abs(found - int(reported)) < 6


@pytest.mark.parametrize("used", [1 / 512, 1 / 32, 1 / 4, 1])
def test_no_prediction_is_impossible(used):
    for cached in np.linspace(0, 1, 41):
        assert cached - 1e-9 <= routing.hit_rate(cached, used) <= min(1, 1.001 * cached / used)
    assert routing.touched_share(1, used) == pytest.approx(used)
    assert routing.touched_share(4, used, skew=0) == pytest.approx(1 - (1 - used) ** 4)


def test_a_plan_expects_fewer_hits_where_a_token_uses_more_experts(plan, standin):
    """Both models use as many bytes a token, and have a quarter of their experts cached."""

    def seconds_saved(experts):
        with mock.patch.dict(tool.SIZES, {f"of-{experts}": replace(tool.Shape(), experts=experts)}):
            path = standin(f"of-{experts}", "q8_0", sparse=True)
        mebibytes = int(40 * experts * 3 * 2048 * 512 * 34 / 32 / 4) >> 20
        flags = {"vram": [24], "ctx_size": 4096, "n_cpu_moe": 40, "spec_type": "none"}
        without, cached = (plan(path, expert_cache=n, **flags).speed for n in (0, mebibytes))
        return 1 / without.decode_full - 1 / cached.decode_full  # so no pages are lent

    assert seconds_saved(32) / seconds_saved(256) == pytest.approx(0.538 / 0.793, rel=0.02)
