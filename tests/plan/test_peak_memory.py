"""A real server with its context filled takes between 95% and 100% of the planned memory."""

import base64
import io
import json
import os
import re
import sys
from pathlib import Path

import httpx
import pytest
from PIL import Image

from tests.support.command import pintpot, served
from tools.vision_standin import write_mmproj

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
FAMILIES = ["gemma4-26b", "gemma4-31b", "gpt-oss-20b"]
FAMILIES += ["qwen3.8-27b", "qwen3-coder-30b", "qwen3-coder-next"]


def fill_with_tokens(url, ctx_size):
    prompt = [index * 7 % 700 for index in range(ctx_size - 8)]
    body = {"prompt": prompt, "n_predict": 7, "ignore_eos": True}
    assert httpx.post(f"{url}/completion", json=body, timeout=3600).json()["tokens_predicted"] == 7


def end_with_the_largest_image(url, ctx_size):
    Image.new("RGBA", (8320, 6240), "teal").save(file := io.BytesIO(), "PNG", compress_level=1)
    address = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    fill_with_tokens(url, ctx_size)
    content = [{"type": "image_url", "image_url": {"url": address}}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    answer = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=3600).json()
    assert answer["usage"]["prompt_tokens"] > 0.8 * ctx_size, answer


def planned_and_measured(model, *flags, fill=fill_with_tokens, **options):
    flags = ("-m", model, "--device", "cpu", "-t", 2, "--cache-disk", 0, *flags)
    plan = json.loads(pintpot("plan", "--json", *flags).stdout)
    ctx_size = plan["settings"]["ctx_size"]
    with served(*flags, **options) as (url, process):
        fill(url, ctx_size)
        status = Path(f"/proc/{process.pid}/status").read_text()
    return plan["memory"], 1024 * int(re.search(r"VmHWM:\s*(\d+)", status)[1])


def check(model, *flags, **options):
    memory, peak = planned_and_measured(model, *flags, **options)
    print(f"{peak / memory['ram']:.1%} of {memory['ram'] / 2**30:.2f} GiB")
    assert 0.95 <= peak / memory["ram"] <= 1, (peak, memory["devices"][0]["parts"])


def test_a_slice(standin):
    # Zero weights route to a few experts, so mapped ones might not all be read in yet.
    check(standin("slice", "apex_compact", sparse=True), "-c", 256, "--no-mmap")


def test_a_tiny_model_with_one_request(standin):
    check(standin(), "-c", 1024)


@pytest.mark.full
def test_a_slice_that_drafts(standin):
    model = standin("slice", "apex_compact", sparse=True, mtp=True)
    check(model, "-c", 256, "--no-mmap", "--spec-type", "mtp", "-ctk", "turbo8", "-ctv", "turbo4")


@pytest.mark.full
def test_the_largest_image_in_a_full_context_stays_within_the_plan(standin, tmp_path):
    flags = "-c", 640, "--image-max-tokens", 560, "--mmproj", write_mmproj(tmp_path / "v.gguf")
    memory, peak = planned_and_measured(standin(), *flags, fill=end_with_the_largest_image)
    parts = memory["devices"][0]["parts"]
    assert memory["ram"] - parts["vision"] < peak <= memory["ram"], (peak, parts)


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
@pytest.mark.parametrize("size", ["tiny-gemma4", "tiny-gpt-oss", "tiny-qwen3next", "tiny-qwen3moe"])
def test_tiny_models_of_other_families(standin, size):
    check(standin(size, ""), "-c", 4096)


@pytest.mark.full
@pytest.mark.parametrize("size", ["slice", *(f"slice-{name}" for name in FAMILIES)])
def test_each_familys_slice_with_its_whole_context(standin, size):
    skimming = os.environ | {"PYTHONPATH": str(Path(__file__).with_name("skimming"))}
    check(standin(size, "", sparse=True), "--no-mmap", env=skimming)


@pytest.mark.full
@pytest.mark.parametrize("flags", ["-c 2048", "", "-c 4096 -ctk q8_0 -ctv q8_0 -np 1 -ub 512"])
def test_the_demo(demo_model, flags):
    check(demo_model, *flags.split())
