"""The code that talks to the CUDA driver, against a stand-in for it."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from pintpot.backends import gpu
from pintpot.backends.gpu.cuda import device as cuda
from pintpot.backends.gpu.cuda import driver
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.executor.memory_plan import draw
from pintpot.backends.gpu.selfcheck import run
from pintpot.backends.gpu.selfcheck.test_models import Maker
from pintpot.core.placement import Placement, Share
from pintpot.errors import SettingsError
from tests.backends.gpu.steps import CAPACITY, feed, span

COARSE = Tiling(4, coarse=True)


@pytest.fixture
def library(device, monkeypatch, tmp_path):
    if device == "cuda":
        pytest.skip("the other tests meet the real driver")
    from tests.backends.gpu.fake_driver import FakeLibrary

    fake = FakeLibrary()
    loaded = driver.Driver(fake)
    monkeypatch.setattr(driver, "load", lambda: loaded)
    monkeypatch.setattr(cuda, "compile_kernels", fake.compile_kernels)
    monkeypatch.setenv("PINTPOT_CACHE", str(tmp_path))
    return fake


@pytest.fixture(scope="module")
def model():
    make = Maker()
    return make.specimen(make.attention(1, 1, 32, True), "Q4_0")


def test_gpus_are_found(library):
    (gpu_info,) = gpu.find_gpus()
    assert (gpu_info.name, gpu_info.capability, gpu_info.total_bytes) == ("Fake", 86, 1 << 30)


def test_a_graph_hands_experts_to_the_cpu_and_a_long_step_streams_them(library, start, model):
    counts = [300, 1, 1, 1]
    expected = feed(start(model, CAPACITY, cpu_moe=1), counts)
    backend = start(model, CAPACITY, cpu_moe=1, device="cuda", tiling=COARSE)
    np.testing.assert_array_equal(feed(backend, counts), expected)
    assert library.graph_launches == 3
    assert backend.describe()["graphs"]
    backend.close()
    assert not library.alive


def test_it_says_so_and_carries_on_when_capture_fails(library, start, model, caplog):
    library.can_capture = False
    backend = start(model, CAPACITY, device="cuda", tiling=COARSE)
    np.testing.assert_array_equal(feed(backend, [1, 2]), feed(start(model, CAPACITY), [1, 2]))
    assert caplog.text.count("CUDA graphs cannot be captured") == 1
    assert not backend.describe()["graphs"]


def test_a_full_gpu_gives_a_message_and_keeps_nothing(library, start, model):
    library.free = 8 << 20
    with pytest.raises(SettingsError, match=r"no room for another .* lower -c"):
        start(model, CAPACITY, device="cuda", tiling=COARSE)
    assert not library.alive


def test_a_driver_that_refuses_our_code_gives_a_message(library, start, model):
    library.refused.add("cuModuleLoadData")
    with pytest.raises(SettingsError, match=r"cuModuleLoadData: it went wrong .* --device cpu"):
        start(model, CAPACITY, device="cuda", tiling=COARSE)
    assert not library.alive


def test_experts_that_cannot_be_pinned_still_run(library, start, model, caplog):
    library.refused.add("cuMemHostRegister_v2")
    backend = start(model, CAPACITY, cpu_moe=1, device="cuda", tiling=COARSE)
    np.testing.assert_array_equal(feed(backend, [1]), feed(start(model, CAPACITY, cpu_moe=1), [1]))
    assert "cannot be page-locked" in caplog.text
    assert not backend.describe()["experts_pinned"]


def test_a_kernel_that_faults_fails_its_step_and_hangs_nothing(library, start, model):
    backend = start(model, CAPACITY, cpu_moe=1, device="cuda", tiling=COARSE)
    library.kept, library.gpu._blocks = library.gpu._blocks, []  # every access is out of bounds
    with pytest.raises(driver.CudaError):
        backend.step([span(0, 1)])


def test_an_interrupted_step_leaves_the_gpu_ready_for_the_next(library, start, model, monkeypatch):
    backend = start(model, CAPACITY, cpu_moe=1, device="cuda", tiling=COARSE)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(backend._stages[0].device, "is_idle", Mock(side_effect=KeyboardInterrupt))
        backend.step([span(0, 1, slot=1)])
    np.testing.assert_array_equal(feed(backend, [1]), feed(start(model, CAPACITY, cpu_moe=1), [1]))


def test_the_first_start_refuses_a_miscompiled_kernel(library, gpu_info, model, monkeypatch):
    from pintpot.backends.gpu.cuda import emulation
    from pintpot.backends.gpu.cuda.kernels import ptx

    capacity = replace(CAPACITY, step_tokens=1)
    (blueprint,) = draw(model, capacity, Placement((Share(gpu_info, 1),)), [COARSE])
    monkeypatch.setattr(Tiling, "of", lambda *_: COARSE)
    with monkeypatch.context() as broken:
        broken.setitem(emulation._INSTRUCTIONS, ptx.DP4A.value, lambda a, b, total: [total + 1])
        with pytest.raises(SettingsError, match="computes layer 0 wrongly"):
            run.check_first_start(gpu_info, blueprint, 1)
    run.check_first_start(gpu_info, blueprint, 1)
    launches = library.graph_launches
    run.check_first_start(gpu_info, blueprint, 1)
    assert library.graph_launches == launches, "a GPU that passed is not checked again"
