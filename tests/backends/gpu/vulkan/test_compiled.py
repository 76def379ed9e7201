"""The kernels of full-size models as other drivers would build them. None of them is run."""

import os
import pickle
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from pintpot.backends.gpu.commands import KernelLaunch
from pintpot.backends.gpu.executor.batch import StepShape, usual_shapes
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.vulkan import spirv
from pintpot.backends.gpu.vulkan.pipelines import PUSH_BYTES, Build
from pintpot.backends.gpu.vulkan.platform import VULKAN
from pintpot.backends.gpu.vulkan.variants import Variant, Variants
from pintpot.core.placement import Placement, Share
from pintpot.loader import load_model, open_checkpoint
from tests.backends.gpu.executor.test_memory import GIB, WHOLE_CONTEXT
from tests.backends.gpu.vulkan.test_limits import RADEON_780M
from tests.oracles.required import missing
from tests.support import lavapipe
from tools.building.shaders import SOURCES

RADV = Path("/usr/share/vulkan/icd.d/radeon_icd.x86_64.json")
MODELS = {
    "ud_iq4_xs": ("full", "ud_iq4_xs", ("f16", "f16"), {"mtp": True}),
    "apex_compact": ("full", "apex_compact", ("turbo8", "turbo4"), {}),
    "q4_k_m": ("full", "q4_k_m", ("q8_0", "q8_0"), {}),
    "gemma4": ("gemma4-26b", "", ("f16", "f16"), {}),
    "gpt-oss": ("gpt-oss-20b", "", ("f16", "f16"), {}),
}


@pytest.fixture
def kernels(standin):
    """`kernels(name)`: all that serving that model needs, with some of its experts in RAM."""
    lavapipe.build_shaders()

    def of(name):
        size, mix, (keys, values), options = MODELS[name]
        model = load_model(open_checkpoint(standin(size, mix, sparse=True, **options)), **options)
        capacity = replace(WHOLE_CONTEXT, key_codec=keys, value_codec=values)
        placement = Placement((Share(RADEON_780M, len(model.mixers), GIB),), 4)
        (plan,) = plan_stages(model, capacity, placement, VULKAN)
        steps = [plan.record(shape, plan.distinct_layers) for shape in usual_shapes(capacity)]
        steps.append([plan.kernel_set.read_weights(GIB)])
        ops = plan.kernel_set.recorder(plan.layout, StepShape(1, 1, 1, 2, 0))
        x = ops.receive(plan.host_input, model.hidden_size)
        ops.embed_guesses(x, x.buffer, x.buffer, model.embedding.type, 1)
        launches = (each for step in [*steps, ops.commands] for each in step)
        return plan.kernels() | {each.kernel for each in launches if isinstance(each, KernelLaunch)}

    return of


def builds(kernels, method, width):
    own, floats = Variant(method, width), Variant("floats", width)
    found = {Build.of(each, Variants(own, own, floats, floats), None) for each in kernels}
    return sorted(found)


def test_every_shaders_arguments_fit_the_least_that_vulkan_promises():
    lavapipe.build_shaders()
    for path in spirv.folder().glob("*.spv"):
        offset, kind = max(spirv.shader(path.stem).arguments.values())
        assert offset + (8 if kind.startswith("2") else 4) <= PUSH_BYTES


@pytest.mark.full
def test_every_shader_translates_to_metal(kernels, tmp_path):
    """As MoltenVK has it: Apple's subgroups of 32, with neither dot products nor matrices."""
    if not (program := shutil.which("spirv-cross")):
        missing("needs Debian's spirv-cross")
    wanted = builds({each for name in MODELS for each in kernels(name)}, "floats", 32)
    assert {each.file for each in wanted} == {path.stem for path in SOURCES.glob("*.comp")}
    for build in wanted:
        (path := tmp_path / "shader.spv").write_bytes(build.code())
        line = [program, "--msl", "--msl-version", "30000", path]
        run = subprocess.run(line, capture_output=True, text=True)
        assert (run.stderr, "kernel void main0" in run.stdout) == ("", True), build
    print(len(wanted), "kernels")


COMPILE = """
import pickle, sys
from pintpot.backends.gpu.vulkan import context, physical
pipelines = context.context_of(physical.physical_devices()[0]).pipelines
for build in pickle.load(sys.stdin.buffer):
    pipelines.compile(build)
"""


@pytest.mark.full
@pytest.mark.parametrize(("method", "width"), [("dot", 32), ("dot", 64), ("floats", 64)])
@pytest.mark.parametrize("name", MODELS)
def test_no_kernel_spills_on_rdna3(kernels, tmp_path, name, method, width):
    """RADV compiles for a GPU that is not there. Debian 12's has no cooperative matrices."""
    if not RADV.exists():
        missing("needs Debian's mesa-vulkan-drivers")
    wanted = builds(kernels(name), method, width)
    settings = {"RADV_FORCE_FAMILY": "gfx1100", "RADV_DEBUG": "shaderstats,nocache"}
    settings |= {"VK_DRIVER_FILES": str(RADV), "PINTPOT_CACHE": str(tmp_path)}
    settings["PINTPOT_VULKAN_LIBRARY"] = str(lavapipe.PREFIX / "lib/libvulkan.so.1")
    run = subprocess.run(
        [sys.executable, "-c", COMPILE],
        input=pickle.dumps(wanted),
        env=os.environ | settings,
        capture_output=True,
    )
    assert run.returncode == 0, run.stderr.decode()[-2000:]
    reports = run.stderr.decode().split("*** SHADER STATS ***")[-len(wanted) :]
    for build, report in zip(wanted, reports, strict=True):
        figures = {name: int(n) for name, n in re.findall(r"^([\w ]+): (\d+)", report, re.M)}
        print(build.file, dict(build.constants).get("TOKENS"), figures)
        assert figures["Spilled VGPRs"] == figures["Scratch size"] == 0, build
        assert figures["LDS size"] <= 32768, build
