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
    cpu, ours = CpuBackend(model, CAPACITY, 2), start(model, CAPACITY, **PLACEMENTS[placement])
    reference = ReferenceBackend(model, CAPACITY)
    expected, found = feed(reference, COUNTS), feed(ours, COUNTS)
    # Rounding grows from layer to layer, so the yardstick is the CPU's own int8 error.
    assert typical(found[35:], expected[35:]) < 2 * typical(feed(cpu, [5] * 8), expected) < 0.15

    def prompts(backend):
        """Three, since one token that takes another expert moves all those after it."""
        return np.concatenate([feed(backend, [35], slot=slot) for slot in range(3)])

    expected = prompts(reference)
    assert typical(prompts(ours), expected) < typical(prompts(cpu), expected)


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
