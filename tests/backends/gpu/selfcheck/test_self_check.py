"""What the first start checks and compiles. It must pass a sound GPU, and catch a faulty one."""

import re
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from pintpot.backends.gpu import CUDA
from pintpot.backends.gpu.cuda import compiler
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.selfcheck import run
from pintpot.backends.gpu.selfcheck.cases import model_cases
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.core.placement import Placement, Share
from pintpot.core.step import SHORT_SPAN
from pintpot.errors import SettingsError
from tests.backends.gpu.cuda.fake_driver import COARSE_CUDA
from tests.backends.gpu.executor.test_memory import RTX_3090, WHOLE_CONTEXT
from tests.backends.gpu.steps import CAPACITY, span


@pytest.fixture
def first_start(library, gpu_info, monkeypatch):
    def check(one_layer, **capacity):
        capacity = replace(CAPACITY, step_tokens=1, **capacity)
        (plan,) = plan_stages(one_layer, capacity, Placement((Share(gpu_info, 1),)), COARSE_CUDA)
        run.check_first_start(plan, COARSE_CUDA, 1)

    return check


def whole(full_size, **capacity):
    placement, capacity = Placement((Share(RTX_3090, 40),)), replace(WHOLE_CONTEXT, **capacity)
    return plan_stages(full_size, capacity, placement, CUDA)[0]


def quantised_attention():
    make = RandomWeights()
    one = make.model(make.attention(4, 2, 128, True))
    return replace(one, inputs=[make.tensor("Q8_0", *each.shape) for each in one.inputs])


def test_a_sound_gpu_passes_with_the_coarsest_cache(first_start, caplog):
    with caplog.at_level("INFO"):
        first_start(quantised_attention(), key_codec="turbo2", value_codec="turbo2")
    assert "the turbo2/turbo2 cache" in caplog.text and "layer 0" in caplog.text


@pytest.mark.full
def test_a_miscompiled_codec_is_refused(first_start, monkeypatch):
    from pintpot.backends.gpu.cuda import emulation
    from pintpot.backends.gpu.cuda.kernels import ptx

    monkeypatch.setitem(emulation._INSTRUCTIONS, ptx.PERMUTE.value, lambda low, high, picks: [low])
    with pytest.raises(SettingsError, match="computes attention with the f16/turbo4 cache wrongly"):
        first_start(quantised_attention(), value_codec="turbo4")


def test_a_coarse_cache_is_checked_on_the_kernels_that_serve(tiny):
    plan = whole(tiny("full", sparse=True), key_codec="turbo8", value_codec="turbo4")
    case, *_ = model_cases(plan)
    served, checked = (
        {part for kernel in kernels for part in kernel.parts or [kernel]}
        for kernels in (plan.kernels(case.shapes()), case.kernels(CUDA))
    )
    attention = {kernel for kernel in served if kernel.name.startswith("attention.")}
    assert attention and attention <= checked


@pytest.mark.full
def test_wrong_drafts_give_a_warning_until_they_are_right(
    first_start, mtp_model, monkeypatch, caplog
):
    from pintpot.backends.gpu.cuda.kernels import mtp

    with monkeypatch.context() as broken:
        broken.setattr(mtp, "emit", lambda *_: None)
        first_start(mtp_model())
    assert "computes the MTP layer wrongly" in caplog.text
    caplog.clear()
    with caplog.at_level("INFO"):
        first_start(mtp_model())
    assert "the MTP layer on" in caplog.text and "wrongly" not in caplog.text


def test_several_requests_that_check_drafts_compile_nothing_new(mtp_model):
    plan = whole(mtp_model("full", "ud_iq4_xs", slice(None), sparse=True))
    shapes = {
        StepShape.of([span(9, count)] * requests + prompt, WHOLE_CONTEXT)
        for prompt in ([], [span(0, 20, outputs=1)], [span(0, 2048, outputs=0)])
        for requests in range(1, WHOLE_CONTEXT.step_spans + 1 - len(prompt))
        for count in range(1, SHORT_SPAN + 1)
    }
    assert plan.kernels(shapes) - plan.kernels() == set()


def test_a_change_to_any_module_that_kernels_read_compiles_them_again():
    read = set()
    for kernel in Path(compiler.__file__).parent.glob("kernels/*.py"):
        for module, names in re.findall(
            r"^from (pintpot\S*) import (.+)", kernel.read_text(), re.M
        ):
            is_package = find_spec(module).submodule_search_locations
            read |= {f"{module}.{name}" for name in names.split(", ")} if is_package else {module}
    assert "pintpot.formats.turboquant" in read
    assert {Path(find_spec(module).origin) for module in read} <= set(compiler.sources())
