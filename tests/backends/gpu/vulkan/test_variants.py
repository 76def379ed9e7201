"""Each way in which a device can run the shaders, against the reference.

The tests of the folders beside this one run on Vulkan too, with dot products and no matrices.
"""

import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.backends.gpu.vulkan import platform, variants
from pintpot.backends.gpu.vulkan.physical import physical_devices
from pintpot.backends.gpu.vulkan.variants import PLAIN, Variants
from pintpot.backends.reference import ReferenceBackend
from pintpot.core.step import Capacity, Span, pages_for
from pintpot.formats.quants import QUANT_TYPES
from tests.backends.gpu.steps import CAPACITY, HALF, INT8, errors, feed, typical
from tests.support.levels import decode_with_levels
from tests.support.sample import sampled

full = pytest.mark.full

# The methods that each choice may use. Without subgroups, there is only one.
CHOICES = {
    "everything": ("matrices", "dot", "floats"),
    "no matrices": ("dot", "floats"),
    "no dot products": ("matrices", "floats"),
    "only subgroups": ("floats",),
    "nothing": (),
}


def platform_with(choice, gpu_info):
    device, methods = physical_devices()[gpu_info.index], CHOICES[choice]
    if not methods:
        return platform.with_variants(PLAIN)
    allowed = (
        next(each for each in variants.candidates(device, family) if each.method in methods)
        for family in Variants._fields
    )
    return platform.with_variants(Variants(*allowed))


@pytest.mark.parametrize("choice", sampled(CHOICES, ["everything"]))
def test_delta_net_and_experts_match_the_reference(start, gpu_info, choice):
    make, counts = RandomWeights(), [40, 1]
    model = make.model(make.delta_net(1, 2, 128), "Q4_K")
    model = replace(model, output=make.tensor("Q8_0", 256, 256))
    found = feed(start(model, CAPACITY, platform=platform_with(choice, gpu_info)), counts)
    expected = feed(ReferenceBackend(model, CAPACITY), counts)
    rounds_to_int8 = choice == "no matrices"
    assert typical(found[:40], expected[:40]) < (INT8 if rounds_to_int8 else HALF)
    assert typical(found[40:], expected[40:]) < (INT8 if "dot" in CHOICES[choice] else HALF)


@pytest.mark.parametrize("choice", sampled(CHOICES, ["only subgroups"]))
def test_attention_matches_the_reference(start, gpu_info, choice):
    make, counts = RandomWeights(), [70, 1]
    model, capacity = make.model(make.attention(8, 1, 64, True)), CAPACITY
    if choice != "only subgroups":
        model = make.model(make.attention(8, 1, 256, True))
        capacity, counts = replace(CAPACITY, key_codec="turbo8", value_codec="q8_0"), [70, 3, 1]
    found = feed(start(model, capacity, platform=platform_with(choice, gpu_info)), counts)
    expected = feed(ReferenceBackend(model, capacity), counts)
    # A key that differs in its last float16 bit may round to the next of 255 steps.
    assert errors(found, expected).max() < (HALF if capacity == CAPACITY else 0.01)


@full
@pytest.mark.parametrize("width", [4, 16])
def test_other_subgroups(device, request, width):
    """lavapipe has a lane for each 32 bits of its vectors. See `lavapipe.manifest`."""
    if request.config.getoption("--gpu"):
        pytest.skip("the first start has checked each of a real GPU's widths")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", "", __file__, "-k", "match and only"],
        env=os.environ | {"LP_NATIVE_VECTOR_WIDTH": str(32 * width)},
        capture_output=True,
        text=True,
    )
    assert "2 passed" in run.stdout, run.stdout


@full
def test_a_prompt_of_32768_tokens(start):
    """Its last steps take several passes, and lavapipe would cut a longer loop short."""
    make, depth, step = RandomWeights(), 32_768, 2048
    model, pages = make.model(make.attention(1, 1, 32, True)), pages_for(depth + 1)
    capacity = Capacity(pages, 1, step, 1, 8)
    table = np.random.default_rng(0).permutation(pages).astype(np.int32)
    tokens = np.random.default_rng(1).integers(256, size=depth + 1, dtype=np.int32)
    ours, reference = start(model, capacity), ReferenceBackend(model, capacity)
    for first in range(0, depth + 1, step):
        own = tokens[first : first + step]
        spans = [Span(own, first, table, 0, min(len(own), 8))]
        assert errors(ours.step(spans), reference.step(spans)).max() < HALF


@full
def test_delta_net_carries_its_state_from_pass_to_pass(start):
    make = RandomWeights()
    model, capacity = make.model(make.delta_net(1, 1, 32)), Capacity(40, 1, 2304, 1, 64)
    tokens = np.random.default_rng(1).integers(256, size=2100, dtype=np.int32)
    spans = [Span(tokens, 0, np.arange(40, dtype=np.int32), 0, 64)]
    found, expected = (
        start(model, capacity).step(spans),
        ReferenceBackend(model, capacity).step(spans),
    )
    assert errors(found, expected).max() < HALF


@full
@pytest.mark.parametrize("quant", QUANT_TYPES)
def test_each_type_unpacks_to_codes_and_to_floats(start, monkeypatch, quant):
    """Only the head has that type, so little is compiled. Its rows fill no tile."""
    decode_with_levels(monkeypatch)
    make, counts = RandomWeights(), [40, 1]
    model = make.model(make.delta_net(1, 2, 128))
    heads = {"embedding": make.tensor("F32", 259, 256), "head": make.tensor(quant, 259, 256)}
    model = replace(model, **heads)
    found = feed(start(model, CAPACITY), counts)
    apart = errors(found, feed(ReferenceBackend(model, CAPACITY), counts))
    assert apart[:40].max() < HALF and apart[40] < INT8
