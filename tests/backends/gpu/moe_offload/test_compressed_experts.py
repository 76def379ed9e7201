"""Experts that need rotated inputs or scales of their own, wherever they are put."""

from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends.cpu import CpuBackend
from pintpot.backends.gpu import CUDA
from pintpot.backends.gpu.commands import KernelLaunch
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.selfcheck.models import WIDTH, RandomWeights
from pintpot.backends.reference import ReferenceBackend
from pintpot.core.ops import FeedForward
from pintpot.core.placement import Placement, Share
from pintpot.core.tensor import materialized
from pintpot.formats.stored_tensor import StoredTensor
from pintpot.loader import load_model, open_checkpoint
from tests.backends.gpu.steps import CAPACITY, INT8, errors, feed, typical

MIXES = [
    ("TQ4_1S", "NVFP4", "FP8"),
    pytest.param(("FP8", "TQ3_1S", "NVFP4"), marks=pytest.mark.full),
    pytest.param(("NVFP4", "FP8", "TQ4_1S"), marks=pytest.mark.full),
]
each_mix = pytest.mark.parametrize("kinds", MIXES, ids="-".join)


def mixed(kinds):
    """Gate, up and down each have their own type, and the shared expert has them the other way."""
    make = RandomWeights()
    model = make.model(make.attention(1, 1, 32, False), "F32")
    routed = FeedForward(*(make.tensor(kind, 4, WIDTH, WIDTH, gain=1.5) for kind in kinds))
    block = FeedForward(*(make.tensor(kind, WIDTH, WIDTH, gain=1.2) for kind in kinds[::-1]))
    shared = replace(model.feed_forward.shared, block=block)
    return replace(model, feed_forward=replace(model.feed_forward, routed=routed, shared=shared))


@each_mix
def test_cached_experts_keep_their_own_scales(start, kinds):
    """Two of four are cached, so that a place on the GPU is not the expert's number."""
    model, counts = mixed(kinds), [33, 5]
    expected = feed(ReferenceBackend(model, CAPACITY), counts)
    half = sum(stack.data.nbytes for stack in model.feed_forward.routed.matrices) // 2
    backend = start(model, CAPACITY, cpu_moe=1, cache=half)
    for found in (feed(backend, counts), feed(CpuBackend(model, CAPACITY, 2), counts)):
        assert errors(found, expected).max() < INT8
    facts = backend.describe()
    assert facts["experts_cached"] == 2 and facts["expert_cache_hits"] > 0


@pytest.mark.full
@each_mix
def test_streamed_experts_give_the_bits_of_resident_ones(start, monkeypatch, kinds):
    monkeypatch.setattr("pintpot.backends.gpu.moe_offload.buffers.STREAM_BYTES", 140_000)
    model = mixed(kinds)
    resident = feed(start(model, CAPACITY), [260])
    assert typical(resident, feed(ReferenceBackend(model, CAPACITY), [260])) < INT8
    np.testing.assert_array_equal(feed(start(model, CAPACITY, cpu_moe=1), [260]), resident)


def test_a_deferred_matrix_reaches_the_gpu_and_leaves_ram(start):
    make = RandomWeights()
    model = make.model(make.attention(1, 1, 32, False))
    stored = make.tensor("NVFP4", WIDTH, WIDTH)
    model.head = replace(StoredTensor.of("head", stored, stored.scales), in_place=None).tensor()
    found = feed(start(model, CAPACITY), [2])
    assert not model.head.data.any()
    with materialized([model.head]):
        assert errors(found, feed(ReferenceBackend(model, CAPACITY), [2])).max() < INT8


@pytest.mark.parametrize("shape", [StepShape(1, 1, 1, 2, 0), StepShape(64, 1, 0, 2, 1)])
def test_config_i_rotates_each_input_once(standin, gpu_info, shape):
    model = load_model(open_checkpoint(standin("tiny", "config_i", sparse=True)))
    (plan,) = plan_stages(model, CAPACITY, Placement((Share(gpu_info, 8),)), CUDA)
    labels = [each.label for each in plan.record(shape, [3]) if isinstance(each, KernelLaunch)]
    # For q, k and v; the output; every gate and up; the shared expert's down.
    assert " ".join(labels).count("rotate") == 4
