"""Full-size stand-ins, planned from their headers alone."""

import json
import re

import pytest

from pintpot.backends import measure
from pintpot.cli import main
from pintpot.core.step import Capacity
from pintpot.core.units import MIB
from pintpot.loader import load_model, open_headers
from pintpot.plan.inventory import weights_in
from tests.support.paths import ROOT

KIB = 1024
# Billions of weights, as the makers count them without any vision encoder; the f16 KV of a token;
# and the bytes that a sequence needs for its windows or its recurrent state.
PUBLISHED = {
    "qwen3.8-27b": (26.9, 64 * KIB, 144 * MIB),
    "qwen3.5-9b": (8.95, 32 * KIB, 48 * MIB),
    "qwen3.5-122b": (122, 24 * KIB, 144 * MIB),
    "qwen3-0.6b": (0.596, 112 * KIB, 0),
    "qwen3-coder-30b": (30.5, 96 * KIB, 0),
    "qwen3-coder-next": (79.7, 24 * KIB, 72 * MIB),
    "gemma4-26b": (25.2, 20 * KIB, 200 * MIB),
    "gemma4-31b": (30.7, 80 * KIB, 800 * MIB),
    "gpt-oss-20b": (20.9, 24 * KIB, 3 * MIB),
    "gpt-oss-120b": (116.8, 36 * KIB, 4.5 * MIB),
}
QUICK = ("gemma4-26b",)


@pytest.mark.parametrize(
    "size",
    [each if each in QUICK else pytest.param(each, marks=pytest.mark.full) for each in PUBLISHED],
)
def test_each_has_its_published_size_and_is_planned_by_it(standin, capsys, size):
    billions, per_token, per_sequence = PUBLISHED[size]
    path = standin(size, "", sparse=True)
    assert weights_in(open_headers(path).tensors.values()) / 1e9 == pytest.approx(
        billions, rel=0.003
    )

    flags = "--device cpu --ram 256GiB -c 32768 -np 1 -ctk f16 -ctv f16 --cache-ram 0 --no-repack"
    assert main(["plan", "-m", str(path), "--json", *flags.split()]) == 0
    parts = json.loads(capsys.readouterr().out)["memory"]["devices"][0]["parts"]
    assert 1 <= parts["kv"] / (32768 * per_token) < 1.04  # with a few spare pages
    assert parts["weights"] == pytest.approx(path.stat().st_size, rel=0.015)
    slot = measure(load_model(open_headers(path)), Capacity(1, 1, 1, 1, 1), "cpu", 1).slot_bytes
    # More, for rewinding: DeltaNet's journal and convolution inputs, or two pages in each ring.
    assert per_sequence <= slot <= max(4 / 3 * per_sequence, per_sequence + 5 * MIB)
    assert parts.get("state", 0) >= slot


@pytest.mark.full
def test_the_guides_figures_are_those_of_the_stand_ins(standin):
    page = (ROOT / "docs" / "guide" / "choose-a-model.md").read_text("utf-8")
    rows = re.findall(r"(?m) \| ([\d.]+) \| ([\d.]+) \| ([\d.]+) \| (\d+) \|$", page)
    sizes = ["full", *(size for size in PUBLISHED if size != "qwen3-0.6b")]
    for size, row in zip(sizes, rows, strict=True):
        model = load_model(open_headers(path := standin(size, "", sparse=True)))
        cache = measure(model, Capacity(1, 1, 1, 1, 1), "cpu", 1)
        gigabytes = path.stat().st_size, model.decode_bytes, 512 * cache.page_bytes
        assert row == (
            *(f"{each / 1e9:.1f}" for each in gigabytes),
            f"{cache.slot_bytes / 1e6:.0f}",
        )
