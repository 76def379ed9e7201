"""A real server with its context filled takes between 95% and 100% of the planned memory."""

import json
import re
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.command import pintpot, served

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")


def planned_and_measured(model, *flags):
    flags = ("-m", model, "--device", "cpu", "-t", 2, *flags)
    plan = json.loads(pintpot("plan", "--json", *flags).stdout)
    ctx_size = plan["settings"]["ctx_size"]
    with served(*flags) as (url, process):
        prompt = [index * 7 % 700 for index in range(ctx_size - 8)]
        body = {"prompt": prompt, "n_predict": 7, "ignore_eos": True}
        assert (
            httpx.post(f"{url}/completion", json=body, timeout=3600).json()["tokens_predicted"] == 7
        )
        status = Path(f"/proc/{process.pid}/status").read_text()
    return plan["memory"], 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def check(model, *flags):
    memory, peak = planned_and_measured(model, *flags)
    assert 0.95 <= peak / memory["ram"] <= 1, (peak, memory["devices"][0]["parts"])


def test_a_slice(standin):
    # Zero weights route to a few experts, so mapped ones might not all be read in yet.
    check(standin("slice", "apex_compact", hollow=True), "-c", 256, "--no-mmap")


def test_a_tiny_model_with_one_request(standin):
    check(standin(), "-c", 1024)


@pytest.mark.full
@pytest.mark.parametrize("flags", ["-c 4096", "-c 12288", "-c 2048 -np 8", "-c 8192 -np 1 -ub 256"])
def test_tiny_models(standin, flags):
    check(standin(), *flags.split())


@pytest.mark.full
@pytest.mark.parametrize(
    ("mix", "flags"),
    [
        ("ud_iq4_xs", "-c 8192"),
        ("ud_q4_k_xl", "-c 4096 -np 1 -ub 256 -ctk q8_0 -ctv q8_0"),
        ("apex_compact", "-c 4096 --no-mmap --cache-ram 0"),
    ],
)
def test_slices(standin, mix, flags):
    check(standin("slice", mix), *flags.split())


@pytest.mark.full
@pytest.mark.parametrize("flags", ["-c 2048", "", "-c 4096 -ctk q8_0 -ctv q8_0 -np 1 -ub 512"])
def test_the_demo(demo_model, flags):
    check(demo_model, *flags.split())
