"""What the compiler makes of the real model's kernels, for GPUs that are not at hand."""

import re
from collections import defaultdict
from dataclasses import replace

import pytest

from benchmarks.gpu.occupancy import inspect, resources
from pintpot.backends.gpu import CUDA, missing, plan_stages
from pintpot.backends.gpu.cuda.compiler import CompileTarget, compile_kernels
from pintpot.backends.gpu.cuda.kernel_set import TritonKernels
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.selfcheck.models import RandomWeights, random_models
from pintpot.core.placement import Gpu, Placement, Share
from pintpot.core.step import Capacity
from pintpot.loader import load_model, open_checkpoint
from tests.oracles import required
from tests.support.sample import sampled

NVIDIA = [CompileTarget("cuda", arch) for arch in (86, 89, 90, 120)]
# Triton's disassembler cannot read these three, so they need only compile.
TARGETS = [
    *NVIDIA,
    CompileTarget("cuda", 121),
    CompileTarget("hip", "gfx1100"),
    CompileTarget("hip", "gfx1103"),
]

SHARED_BYTES = 101_376  # what a consumer NVIDIA GPU allows one block
READS_WEIGHTS = ("matvec", "unpack_matrix")
each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: str(target.arch))


@pytest.fixture(autouse=True)
def needs_triton(request):
    if problem := missing():
        required.missing(problem)
    if request.config.getoption("--gpu"):
        pytest.skip("needs no GPU")


def kernels_of(model, capacity, target, cpu_moe=0, shapes=None, fused=True):
    gpu_info = Gpu(0, "", 24 << 30, 24 << 30, target.arch, 82)
    placement = Placement((Share(gpu_info, len(model.mixers), 1 << 30),), cpu_moe)
    tiling = Tiling(82, hopper=target.arch == 90, fused=fused)
    platform = replace(CUDA, kernel_set=lambda _: TritonKernels(tiling))
    (plan,) = plan_stages(model, capacity, placement, platform)
    return plan.kernels(shapes)


@pytest.fixture
def served(standin, target):
    """Every configuration that the 24 GB and the 8 GB recipes compile at their first start."""
    kernels = set()
    for mix, codec, cpu_moe in (("ud_iq4_xs", "f16", 0), ("apex_compact", "q8_0", 40)):
        model = load_model(open_checkpoint(standin("full", mix, sparse=True)))
        kernels |= kernels_of(model, Capacity(4104, 4, 4128, 4, 32, codec, codec), target, cpu_moe)
    return sorted(kernels, key=repr)


def instructions(binary):
    code = inspect(binary, "nvdisasm", "-c")
    names = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\d\s+)?([A-Z0-9_.]+)", code)
    return [name for name in names if name != "NOP"]


def faults(kernels, target):
    found = []
    for kernel, binary in compile_kernels(kernels, target).items():
        assert binary.code.startswith(b"\x7fELF")
        if target not in NVIDIA:
            continue
        names, used = instructions(binary), resources(binary, kernel.warps)
        # Hopper has more shared memory, and the vision encoder keeps its large tiles.
        is_shared = target.arch != 90 and not kernel.name.startswith("vit.")
        problems = {
            f"{binary.shared_bytes} bytes of shared memory": binary.shared_bytes > SHARED_BYTES,
            f"{used.spilled_bytes} bytes of spills": used.spilled_bytes > 0,
            f"one block to an SM, with {used}": used.blocks_per_sm < 2 and is_shared,
            "narrow weight loads": kernel.name.endswith(READS_WEIGHTS)
            and not any(name.startswith("LDG.E.128") for name in names),
            "no tensor cores": kernel.name.endswith(("gemm", "attend", "chunks"))
            and not any("MMA" in name for name in names),
        }
        constants = [part.constants for part in kernel.parts or [kernel]]
        found += [f"{kernel.name} {constants}: {p}" for p, bad in problems.items() if bad]
    return found


@pytest.mark.full
@pytest.mark.parametrize("target", sampled(TARGETS, TARGETS[:1]), ids=lambda each: str(each.arch))
def test_each_kernel_fits_each_gpu(served, target):
    """Of each kernel, every target takes another configuration."""
    by_name = defaultdict(list)
    for kernel in served:
        by_name[kernel.name].append(kernel)
    turn = TARGETS.index(target)
    sample = [each[turn * len(each) // len(TARGETS)] for each in by_name.values()]
    assert len(sample) >= 20
    assert faults(sample, target) == []


@pytest.mark.full
@each_target
def test_each_configuration_fits_each_gpu(served, target):
    assert faults(served, target) == []


@pytest.mark.full
@pytest.mark.parametrize("target", [TARGETS[0], TARGETS[5]], ids=lambda each: str(each.arch))
def test_each_quant_type_compiles(target):
    shapes, kernels = [StepShape(1, 1, 1, 2, 0), StepShape(128, 128, 0, 2, 1)], set()
    for _, model in random_models():
        kernels |= kernels_of(model, Capacity(4, 1, 128, 1, 128), target, shapes=shapes)
    assert faults(kernels, target) == []


@pytest.mark.parametrize("target", sampled(NVIDIA, NVIDIA[:1]), ids=lambda each: str(each.arch))
def test_experts_with_no_shared_one_compile(target):
    model, shapes = dict(random_models())["experts with no shared one"], [StepShape(1, 1, 1, 2, 0)]
    kernels = kernels_of(model, Capacity(4, 1, 128, 1, 128), target, cpu_moe=1, shapes=shapes)
    chosen = [each for each in kernels if "experts.route" in each.name]
    assert len(chosen) == 1
    assert faults(chosen, target) == []


@pytest.mark.parametrize("target", NVIDIA, ids=lambda target: str(target.arch))
def test_the_plain_four_bit_matvec_keeps_to_its_budget(target):
    """At this width a thread takes exactly 128 weights, and the kernel has no loop."""
    make = RandomWeights()
    model = make.model(make.attention(8, 1, 256, False))
    model.output = make.tensor("Q4_0", 256, 2048)
    kernels = kernels_of(model, Capacity(1, 1, 1, 1, 1), target, fused=False)
    (kernel,) = [each for each in kernels if "Q4_0" in repr(each)]
    names = instructions(compile_kernels([kernel], target)[kernel])
    assert sum(name.startswith("IDP.4A") for name in names) == 128 // 4
    assert sum(name.startswith("LDG.E.128") for name in names) == 4 + 8 + 1  # weights, x, scales
    assert len(names) <= 250


@pytest.mark.parametrize("target", sampled(TARGETS, []), ids=lambda each: str(each.arch))
def test_sampling_compiles_for_each_type_of_embedding(standin, target):
    model = load_model(
        open_checkpoint(standin("full", "ud_iq4_xs", sparse=True, mtp=True)), mtp=True
    )
    kernels, make = kernels_of(model, Capacity(4, 1, 8, 1, 8), target), RandomWeights()
    for name in ("F16", "Q8_0", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS", "IQ2_XS"):
        model = make.model(make.attention(1, 1, 32, False))
        model.embedding = make.tensor(name, 256, 256)
        kernels |= kernels_of(model, Capacity(1, 1, 1, 1, 1), target)
    chosen = [each for each in kernels if each.name.startswith("sampling.")]
    assert len({each.name for each in chosen}) == 4
    assert faults(chosen, target) == []
