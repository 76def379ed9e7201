"""A whole tiny model gives the reference's logits wherever its parts are put."""

import numpy as np
import pytest

from pintpot.backends.cpu import CpuBackend
from pintpot.backends.reference import ReferenceBackend
from tests.backends.gpu.steps import CAPACITY, HALF, errors, feed, typical

COUNTS = [35, 4, 1]
PLACEMENTS = {
    "whole": {},
    "first layers on the CPU": {"layers": (2,)},
    "experts in RAM": {"cpu_moe": 4},
    "two GPUs, some experts in RAM and cached": {"layers": (2, 2), "cpu_moe": 3, "cache": 1 << 20},
}


@pytest.mark.full
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_logits_match_in_each_placement(start, tiny, placement):
    model = tiny(mix="every", layers=slice(4))
    expected = feed(ReferenceBackend(model, CAPACITY), COUNTS)
    found = feed(start(model, CAPACITY, **PLACEMENTS[placement]), COUNTS)
    # Rounding grows from layer to layer, so the yardstick is the CPU's own int8 error.
    prefilled, on_cpu = (feed(CpuBackend(model, CAPACITY, 2), each) for each in ([35], [5] * 8))
    assert typical(found[:35], expected[:35]) < typical(prefilled, expected[:35])
    assert typical(found[35:], expected[35:]) < 2 * typical(on_cpu, expected) < 0.15


def test_a_llama_model_matches(start, tiny):
    model = tiny("tiny-llama", "f16", slice(2))
    expected = feed(ReferenceBackend(model, CAPACITY), COUNTS)
    assert errors(feed(start(model, CAPACITY), COUNTS), expected).max() < 3 * HALF


@pytest.mark.full
def test_streamed_experts_give_the_bits_of_resident_ones(start, tiny, monkeypatch):
    """In runs of three experts, from a file that has gates and ups in one tensor."""
    monkeypatch.setattr("pintpot.backends.gpu.moe_offload.buffers.STREAM_BYTES", 110_000)
    model = tiny(layers=slice(2, 4), fused=True)
    expected = feed(start(model, CAPACITY), [290])
    np.testing.assert_array_equal(feed(start(model, CAPACITY, cpu_moe=2), [290]), expected)
