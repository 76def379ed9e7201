"""These tests run under Triton's interpreter and on lavapipe, or with --gpu on the first GPU."""

from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends import gpu
from pintpot.backends.gpu.cuda.kernel_set import TritonKernels
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.vulkan import platform as vulkan_platform
from pintpot.backends.reference import ReferenceBackend
from pintpot.core.placement import Gpu, Placement, Share
from pintpot.loader import load_model, open_checkpoint
from pintpot.plan.hardware import vulkan
from tests.backends.gpu.cuda.fake_driver import FakeLibrary
from tests.backends.gpu.steps import CAPACITY, INT8, errors, feed
from tests.oracles.required import missing
from tests.support import lavapipe
from tests.support.levels import decode_with_levels


def pytest_generate_tests(metafunc):
    """A test that starts a back end runs on each platform, unless it is about one of them."""
    folder, fixtures = metafunc.definition.path.parent.name, set(metafunc.fixturenames)
    is_shared = {"start", "lending"} & fixtures and "library" not in fixtures
    if folder == "vulkan" and "device" in fixtures:
        metafunc.parametrize("device", ["vulkan"], indirect=True)
    elif is_shared and not metafunc.definition.get_closest_marker("cuda"):
        # lavapipe takes seconds over each kernel that it has not met.
        platforms = ["triton", pytest.param("vulkan", marks=pytest.mark.full)]
        metafunc.parametrize("device", platforms, indirect=True)


@pytest.fixture
def device(request):
    if getattr(request, "param", None) == "vulkan":
        if not request.config.getoption("--gpu"):
            request.getfixturevalue("validation_log")
        elif obstacle := vulkan.detect().obstacle:
            pytest.skip(obstacle)
        return "vulkan"
    if problem := gpu.missing():
        missing(problem)
    return "cuda" if request.config.getoption("--gpu") else "interpret"


@pytest.fixture
def validation_log(request, monkeypatch, tmp_path_factory):
    """Starts lavapipe, and fails the test if it leaves anything in the log unread."""
    if request.config.getoption("--gpu"):
        pytest.skip("needs lavapipe")
    with lavapipe.validated(monkeypatch, tmp_path_factory.getbasetemp()) as log:
        yield log


@pytest.fixture
def gpu_info(device):
    if device == "vulkan":
        return replace(vulkan_platform.find_gpus()[0], unified=False)  # so that steps overlap
    return gpu.find_gpus()[0] if device == "cuda" else Gpu(0, "emulated", 1 << 33, 1 << 33, 86, 4)


@pytest.fixture
def start(device, gpu_info):
    """`start(model, capacity, layers=(4, 4))`: two shares of the one GPU act as two GPUs."""
    with ExitStack() as stack:

        def create(model, capacity, layers=None, cpu_moe=0, cache=0, tiling=None, platform=None):
            platform = platform or gpu.platform_for(device)
            if tiling and device != "vulkan":
                platform = replace(platform, kernel_set=lambda _: TritonKernels(tiling))
            shares = tuple(Share(gpu_info, count, cache) for count in layers or [len(model.mixers)])
            plans = plan_stages(model, capacity, Placement(shares, cpu_moe), platform)
            return stack.enter_context(closing(gpu.GpuBackend(model, capacity, plans, platform, 2)))

        yield create


@pytest.fixture
def compare(emulate, monkeypatch):
    """Each step against the reference, on the emulator that the test's module supplies."""
    decode_with_levels(monkeypatch)

    def steps(model, counts, limit=INT8, capacity=CAPACITY, **options):
        found = feed(emulate(model, capacity, **options), counts)
        apart = errors(found, feed(ReferenceBackend(model, capacity), counts))
        assert max(map(np.median, np.split(apart, np.cumsum(counts[:-1])))) < limit

    return steps


@pytest.fixture
def tiny(standin):
    """`tiny(size, mix, layers)`: a stand-in, cut to some of its layers."""

    def load(size="tiny", mix="ud_iq4_xs", layers=slice(None), **options):
        model = load_model(open_checkpoint(standin(size, mix, **options)))
        model.layers, model.mixers = model.layers[layers], model.mixers[layers]
        return model

    return load


@pytest.fixture
def mtp_model(standin):
    """As `tiny`, with an MTP layer."""

    def load(size="tiny-dense", mix="f32", layers=slice(3, 4), mtp=True, **options):
        model = load_model(open_checkpoint(standin(size, mix, mtp=True, **options)), mtp=mtp)
        model.layers, model.mixers = model.layers[layers], model.mixers[layers]
        return model

    return load


@pytest.fixture
def library(device, monkeypatch, tmp_path):
    """A fake in place of the CUDA driver."""
    if device == "cuda":
        pytest.skip("the other tests meet the real driver")
    fake = FakeLibrary()
    fake.install(monkeypatch.setattr)
    monkeypatch.setenv("PINTPOT_CACHE", str(tmp_path))
    return fake
