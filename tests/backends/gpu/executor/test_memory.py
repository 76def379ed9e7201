"""The allocator's arithmetic: a dry run at full size, and the truth at a small one."""

import subprocess
import sys
from dataclasses import replace

import pytest

from pintpot.backends import gpu
from pintpot.backends.gpu import CUDA
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.core.placement import DRIVER_BYTES, Gpu, Placement, Share
from pintpot.core.step import Capacity, pages_for
from pintpot.errors import ModelError
from tests.backends.gpu.steps import CAPACITY

GIB = 2**30
RTX_3090 = Gpu(0, "RTX 3090", 24 * GIB, 24 * GIB, 86, 82)
WHOLE_CONTEXT = Capacity(pages_for(262_144) + 8, 8, 2080, 4, 32)


def test_ud_iq4_xs_with_its_whole_context_fits_23_gib_and_does_not_grow(tiny):
    model = tiny("full", "ud_iq4_xs", sparse=True)
    ram, vram = gpu.measure(model, WHOLE_CONTEXT, Placement((Share(RTX_3090, 40),)), CUDA, 8)
    assert vram.pages >= 5 * GIB
    assert vram.total + DRIVER_BYTES < 23 * GIB
    assert ram.weights == model.embedding.data.nbytes
    assert vram.weights + ram.weights == pytest.approx(model.weight_bytes, rel=1e-4)


def test_apex_compact_with_its_whole_context_fits_a_laptop(tiny):
    model = tiny("full", "apex_compact", sparse=True)
    capacity = replace(WHOLE_CONTEXT, step_tokens=4128, key_codec="q8_0", value_codec="q8_0")
    ram, vram = gpu.measure(model, capacity, Placement((Share(RTX_3090, 40, GIB),), 40), CUDA, 8)
    assert 0.99 * GIB < vram.expert_cache <= GIB
    assert vram.total + DRIVER_BYTES < 7.5 * GIB
    assert ram.total < 20 * GIB


def test_scratch_space_grows_with_depth_only_by_the_page_tables(tiny):
    model, placement = tiny("full", sparse=True), Placement((Share(RTX_3090, 40),))
    shallow, deep = (
        gpu.measure(model, replace(WHOLE_CONTEXT, pages=pages), placement, CUDA, 8)[1]
        for pages in (64, 4160)
    )
    tables = 2 * WHOLE_CONTEXT.step_spans  # the largest shape has that many short and long spans
    assert deep.scratch - shallow.scratch == tables * 4096 * 4


def test_no_shape_outgrows_the_arenas(tiny):
    model = tiny("full", sparse=True)
    placement = Placement((Share(RTX_3090, 40, GIB),), cpu_moe_layers=2)
    (plan,) = plan_stages(model, WHOLE_CONTEXT, placement, CUDA)
    sizes = plan.arena_bytes()
    for rows in (1, 3, 8, 16, 32, 256, 512, 2048, 2080):
        for outputs in {0, 1, min(rows, 7), min(rows, 32)}:
            plan.record(StepShape(rows, outputs, 3, 8, int(rows > 8)), plan.distinct_layers)
    assert plan.arena_bytes() == sizes


def test_a_emulated_gpu_holds_what_was_measured(start, tiny, gpu_info, device):
    if device != "interpret":
        pytest.skip("a real driver takes memory too")
    model = tiny(layers=slice(2, 4))
    backend = start(model, CAPACITY, cpu_moe=1, cache=1 << 20)
    _, usage = gpu.measure(model, CAPACITY, Placement((Share(gpu_info, 2, 1 << 20),), 1), CUDA, 2)
    pinned = backend._stages[0].plan.host_bytes
    assert backend.memory_used() == (usage.total + pinned,)


def test_a_model_that_the_kernels_cannot_run_is_refused_by_name():
    make = RandomWeights()
    model = make.model(make.attention(2, 1, 96, False))
    with pytest.raises(ModelError, match=r"heads are 96 wide\. Use --device cpu"):
        gpu.measure(model, CAPACITY, Placement((Share(RTX_3090, 1),)), CUDA, 1)


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"heads": 130}, "over 64 query heads share a KV head"),
        ({"key_norm": None}, "its query and key norms differ"),
        ({"head_size": 1024}, "its heads are 1024 wide"),
    ],
)
def test_the_kernels_say_what_they_cannot_run(change, problem):
    kernels, attention = CUDA.kernel_set(RTX_3090), RandomWeights().attention(2, 1, 64, True)
    assert kernels.unsupported(attention) is None
    assert kernels.unsupported(replace(attention, **change)) == problem


def test_the_engine_and_the_gpu_back_end_import_no_server_and_no_compiler():
    modules = "pintpot.backends.gpu, pintpot.engine, pintpot.runtime.loading"
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", code], text=True).split())
    assert not loaded & {"fastapi", "pydantic", "starlette", "uvicorn", "torch", "triton"}
