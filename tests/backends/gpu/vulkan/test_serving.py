"""The commands on Vulkan, with the planner's choices and the first start's check."""

import httpx
import pytest

from tests.support.command import pintpot, served


@pytest.mark.full
def test_the_demo_answers_as_on_the_cpu(device, demo_model):
    asked = {"prompt": "The capital of France is", "n_predict": 4, "temperature": 0}
    answers = {}
    for name in ("cpu", device):
        with served("-m", demo_model, "-c", 256, "-ub", 32, "-np", 1, "--device", name) as (url, _):
            reply = httpx.post(f"{url}/completion", json=asked, timeout=600)
            answers[name] = reply.json()["content"]
            assert httpx.get(f"{url}/props").json()["device"] == name
    assert answers[device] == answers["cpu"] and "Paris" in answers[device]


def test_auto_leaves_a_software_device_alone(device, standin, validation_log):
    def planned(*flags):
        return pintpot("plan", "-m", standin(), *flags, check=True).stdout

    assert "llvmpipe" not in planned()
    assert "llvmpipe" in planned("--device", "vulkan")
