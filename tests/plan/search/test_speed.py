"""Predictions: against what was measured, against each other, and from run to run."""

import itertools
import json
import re
import time
from types import SimpleNamespace

import pytest

from pintpot import backends
from pintpot.cli import bench, main
from pintpot.plan import planner
from pintpot.plan.hardware import rates
from pintpot.plan.hardware.host import Hardware
from tests.support.manual import ROOT

MIB, GIB = 2**20, 2**30
PAGE = (ROOT / "docs" / "reference" / "planning.md").read_text("utf-8")


ROWS = re.findall(r"(?m)^\| `(\w+)` slice \| ([\d,]+) \| (.*) \|$", PAGE)


def test_the_manual_has_measurements_to_check_against():
    assert len(ROWS) == 4


@pytest.mark.parametrize(("mix", "depth", "cells"), ROWS)
def test_predictions_are_within_a_fifth_of_what_bench_measured(plan, standin, mix, depth, cells):
    """The manual's rows for the stand-ins with no flags, at the rates that each run measured."""
    bandwidth, multiply_rate, *speeds = map(float, cells.split(" | "))
    ice_lake = Hardware(2, 22 * GIB, instruction_set="avx512")
    machine = ice_lake, bandwidth * 1e9, multiply_rate * 1e9
    made = plan(standin("slice", mix, sparse=True), [0], None, *machine, ctx_size=33_024)
    predicted = bench._predict(made, int(depth.replace(",", "")), 256, 32)
    assert predicted == pytest.approx(speeds[::2], rel=0.015)
    assert predicted == pytest.approx(speeds[1::2], rel=0.2)


def test_the_wait_for_a_first_prompt_is_that_of_its_steps(plan, full):
    made = plan(full, ram=32, ubatch_size=700)
    starts = range(0, 30_000, 700)
    steps = [made.predictor.prefill_seconds(made.layout, n, min(700, 30_000 - n)) for n in starts]
    assert made.speed.first_prompt_tokens == 30_000
    assert made.speed.first_prompt_seconds == pytest.approx(sum(steps), rel=0.005)
    assert made.speed.prefill == pytest.approx(700 / steps[0], rel=0.005)
    assert steps[-2] > 1.5 * steps[0]
    assert plan(full, ctx_size=8192).speed.first_prompt_tokens == 8192


def test_prefill_on_a_gpu_is_bound_by_its_tensor_cores_or_by_the_bus(plan, full):
    def prefill(gpu_info, **flags):
        return plan(full, None, gpu=(gpu_info,), **flags).speed.prefill

    assert prefill("RTX 3090") < prefill("RTX 4090") < 82.6e12 / 2.4e9
    streamed = [prefill("RTX 3090", n_cpu_moe=40, ubatch_size=size) for size in (512, 1024)]
    assert streamed[1] == pytest.approx(2 * streamed[0], rel=0.01)
    assert streamed[1] < 1024 * 32e9 / 15e9


def test_a_slower_core_is_predicted_slower(plan, full):
    fast, slow = (plan(full, multiply_rate=rate).speed for rate in (50e9, 25e9))
    assert slow.prefill == pytest.approx(fast.prefill / 2, rel=0.1)
    assert fast.decode_empty / 2 < slow.decode_empty < fast.decode_empty


def test_what_is_measured_changes_no_choice(plan, full):
    for vram in (0, 8, 16):
        slow, fast = (plan(full, [vram], 24, bandwidth=rate) for rate in (5e9, 500e9))
        assert slow.choices == fast.choices
        assert slow.speed.decode_empty < fast.speed.decode_empty


@pytest.fixture
def restless(own_rates, monkeypatch):
    """A machine whose free RAM and measured bandwidth differ at every look."""
    looks = itertools.count(1)
    monkeypatch.setattr(backends, "ram_bandwidth", lambda threads, size: 1e9 * next(looks))
    monkeypatch.setattr(planner, "probe", lambda: Hardware(2, 22 * GIB + next(looks) * 20 * MIB))


def test_two_runs_give_one_plan(restless, full, capsys):
    def run(*arguments):
        assert main([*arguments, "--json", "--device", "cpu"]) == 0
        return json.loads(capsys.readouterr().out)

    first = run("plan", "-m", str(full))
    assert first["predicted_speed"]["prefill"] > first["predicted_speed"]["decode_empty"]
    assert run("plan", "-m", str(full)) == first
    run("doctor")
    again = run("plan", "-m", str(full))
    assert again["predicted_speed"] != first["predicted_speed"]
    assert again["settings"] == first["settings"]


@pytest.mark.parametrize(
    "damage", [b"", b"[1]", b"\xff", b'{"KEY": [0, 9, 1e99]}', b'{"KEY": ["a", 9, 1e99]}']
)
def test_damaged_rates_are_measured_again(restless, tmp_path, damage):
    first = rates.measured(1)
    (path,) = tmp_path.iterdir()
    (key,) = json.loads(path.read_text())
    path.write_bytes(damage.replace(b"KEY", key.encode()))
    second = rates.measured(1)
    assert second.bandwidth > first.bandwidth
    assert rates.measured(1) == second


@pytest.mark.parametrize(("share", "is_kept"), [(1, True), (0.5, False)])
def test_a_busy_machines_rates_are_not_kept_for_long(restless, monkeypatch, share, is_kept):
    monkeypatch.setattr(rates, "_multiply", lambda: (40e9 * share, share))
    first, later = rates.measured(1), time.time() + 3600
    assert first.multiply_rate == 40e9 and rates.measured(1) == first
    monkeypatch.setattr(rates, "time", SimpleNamespace(time=lambda: later))
    assert (rates.measured(1) == first) == is_kept


def test_rates_that_cannot_be_kept_are_still_measured(restless, tmp_path):
    tmp_path.rmdir()
    assert rates.measured(1).multiply_rate > 1e8
