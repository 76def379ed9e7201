"""Recordings of the full-size model against real devices' limits. None of this needs a driver."""

from dataclasses import replace

import pytest

from pintpot.backends import gpu
from pintpot.backends.gpu.commands import KernelLaunch
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.vulkan.launch import MAX_SECONDS, SECONDS
from pintpot.backends.gpu.vulkan.memory import cut
from pintpot.backends.gpu.vulkan.ops.attention import LONGEST_SPLIT
from pintpot.backends.gpu.vulkan.platform import VULKAN
from pintpot.core.placement import Gpu, Placement, Share
from pintpot.core.step import PAGE_TOKENS
from tests.backends.gpu.executor.test_memory import GIB, WHOLE_CONTEXT

RADEON_780M = Gpu(0, "Radeon 780M", 32 * GIB, 32 * GIB, 0, 12, unified=True, api="vulkan")
DECODE = StepShape(1, 1, 1, 2, 0)


@pytest.fixture
def model(tiny):
    return tiny("full", sparse=True)


def planned(model, share=None, cpu_moe=0):
    placement = Placement((share or Share(RADEON_780M, 40),), cpu_moe)
    return plan_stages(model, WHOLE_CONTEXT, placement, VULKAN)[0]


def launches(plan, shape, layers=None):
    return [each for each in plan.record(shape, layers) if isinstance(each, KernelLaunch)]


def test_a_decode_step_is_few_dispatches_that_read_little_but_the_weights(model):
    plan = planned(model)
    step = launches(plan, plan.sampling.shapes()[-1])
    assert len(step) <= 260
    assert sum(each.arguments[SECONDS] for each in step) < MAX_SECONDS  # so it is one submission
    weights = sum(each.weight_bytes for each in step)
    assert weights == pytest.approx(model.decode_bytes, rel=0.002)
    assert weights + plan.layout.slot_bytes <= 1.05 * model.decode_bytes


def test_a_ninth_token_takes_the_same_kernels_as_eight(model):
    plan = planned(model)
    eight, nine = (
        {each.kernel for each in launches(plan, shape, plan.distinct_layers)}
        for shape in (StepShape(8, 8, 2, 8, 0), StepShape(16, 16, 2, 8, 0))
    )
    assert {kernel.name for kernel in nine - eight} == {"gather_rows"}


def test_an_experts_tile_fits_its_share_of_a_prompt(model):
    step = launches(planned(model), StepShape(256, 1, 0, 2, 1), [0])
    grouped = [dict(each.kernel.constants) for each in step if each.label.startswith("grouped")]
    assert [each["TOKENS"] for each in grouped] == [16] * 3


@pytest.mark.parametrize("shape", [DECODE, StepShape(32, 32, 4, 8, 0), StepShape(2080, 4, 3, 8, 1)])
def test_attention_reaches_the_whole_depth_in_dispatches_far_from_the_watchdog(model, shape):
    step, reached = launches(planned(model), shape, [3]), {}
    for each in (each for each in step if each.kernel.name == "attention"):
        splits, keys = each.arguments["splits"], each.arguments["longest"]
        reached[each.label] = reached.get(each.label, 0) + splits * keys
        rows = shape.rows if "long" in each.label else min(shape.rows, 8 * shape.short_spans)
        assert 4 * rows * 16 * 256 * splits * keys < 0.25e12  # a 780M does 2e12 a second
        assert keys <= LONGEST_SPLIT
    assert min(reached.values()) >= WHOLE_CONTEXT.pages * PAGE_TOKENS


@pytest.mark.parametrize("lends", [False, True])
def test_no_allocation_is_over_1_gib_and_no_expert_lies_across_two(model, lends):
    plan = planned(model, Share(RADEON_780M, 40, 3 * GIB, lends), cpu_moe=30)
    sizes, boundaries = plan.arena_bytes(), plan.boundaries()
    sizes["cache"] += sizes.pop("pages")
    blocks = {name: list(cut(size, boundaries.get(name, ()), GIB)) for name, size in sizes.items()}
    assert max(end - start for each in blocks.values() for start, end in each) <= GIB
    assert len(blocks["cache"]) > 8
    for pool in plan.layout.offload.pools:
        starts = pool.places.astype(int) * 256
        for seam, _ in blocks["cache"]:
            assert not ((starts < seam) & (seam < starts + pool.entry_length * 256)).any()


def test_no_shape_outgrows_the_arenas_and_scratch_space_does_not_grow_with_depth(model):
    plan = planned(model, Share(RADEON_780M, 40, GIB), cpu_moe=2)
    sizes = plan.arena_bytes()
    for rows in (1, 3, 8, 16, 32, 64, 256, 512, 2048, 2080):
        for outputs in {0, 1, min(rows, 7), min(rows, 32)}:
            plan.record(StepShape(rows, outputs, 3, 8, int(rows > 8)), plan.distinct_layers)
    assert plan.arena_bytes() == sizes
    placement = Placement((Share(RADEON_780M, 40),))
    shallow, deep = (
        gpu.measure(model, replace(WHOLE_CONTEXT, pages=pages), placement, VULKAN, 8)[1].scratch
        for pages in (64, 4160)
    )
    assert deep - shallow < 1 << 20
