"""The code that talks to the CUDA driver, against a stand-in for it."""

from dataclasses import replace
from unittest.mock import Mock

import numpy as np
import pytest

from benchmarks.gpu.kernel_times import profile
from pintpot.backends import create_backend, gpu
from pintpot.backends.gpu.commands import Buffer
from pintpot.backends.gpu.cuda import driver
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.core.placement import Placement, Share
from pintpot.core.step import PAGE_TOKENS
from pintpot.errors import SettingsError
from tests.backends.gpu.cuda.fake_driver import COARSE_CUDA
from tests.backends.gpu.steps import CAPACITY, feed, span


@pytest.fixture(scope="module")
def model():
    make = RandomWeights()
    return make.model(make.attention(1, 1, 32, True), "Q4_0")


def test_gpus_are_found(library):
    (gpu_info,) = gpu.find_gpus()
    assert (gpu_info.name, gpu_info.capability, gpu_info.total_bytes) == ("Fake", 86, 1 << 30)


def test_a_graph_hands_experts_to_the_cpu_and_a_long_step_streams_them(library, start, model):
    counts = [300, 1, 1, 1]
    expected = feed(start(model, CAPACITY, cpu_moe=1), counts)
    backend = start(model, CAPACITY, cpu_moe=1, platform=COARSE_CUDA)
    np.testing.assert_array_equal(feed(backend, counts), expected)
    assert library.graph_launches == 1 + 3  # with the probe
    assert backend.describe()["graphs"]
    backend.close()
    assert not library.alive


def test_it_says_so_and_carries_on_when_capture_fails(library, start, model, caplog):
    library.can_capture = False
    backend = start(model, CAPACITY, platform=COARSE_CUDA)
    np.testing.assert_array_equal(feed(backend, [1, 2]), feed(start(model, CAPACITY), [1, 2]))
    assert caplog.text.count("CUDA graphs cannot be captured") == 1
    assert not backend.describe()["graphs"]


def test_blocking_launches_turn_graphs_off(library, start, model, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    backend = start(model, CAPACITY, cpu_moe=1, platform=COARSE_CUDA)
    assert np.isfinite(feed(backend, [1])).all()
    assert (library.graph_launches, backend.describe()["graphs"]) == (0, False)


@pytest.mark.full
def test_a_profile_and_the_bandwidth_are_timed_by_the_gpu(library, start, model):
    backend = start(model, CAPACITY, platform=COARSE_CUDA)
    times = {kind.name: kind for kind in profile(backend, [span(0, 1)])}
    assert sum(kind.launches for kind in times.values()) == backend.kernel_launches
    assert times["attend"].bytes == backend.page_bytes // PAGE_TOKENS
    (stage,) = backend._stages
    weights = stage.plan.arena_bytes()["weights"]
    # The kernel's sum of other weights would overflow, which the interpreter refuses.
    stage.memory.write(Buffer("weights", 0, "u8"), np.zeros(weights, np.uint8))
    # The stand-in says that everything takes a millisecond.
    assert backend.read_bandwidth() == pytest.approx(1000 * weights, rel=0.02)


def test_a_full_gpu_gives_a_message_and_keeps_nothing(library, start, model):
    library.free = 8 << 20
    with pytest.raises(SettingsError, match=r"no room for another .* lower -c"):
        start(model, CAPACITY, platform=COARSE_CUDA)
    assert not library.alive


def test_a_driver_that_refuses_our_code_gives_a_message(library, start, model):
    library.refused.add("cuModuleLoadData")
    with pytest.raises(SettingsError, match=r"cuModuleLoadData: it went wrong .* --device cpu"):
        start(model, CAPACITY, platform=COARSE_CUDA)
    assert not library.alive


def test_experts_that_cannot_be_pinned_still_run(library, start, model, caplog):
    library.refused.add("cuMemHostRegister_v2")
    backend = start(model, CAPACITY, cpu_moe=1, platform=COARSE_CUDA)
    np.testing.assert_array_equal(feed(backend, [1]), feed(start(model, CAPACITY, cpu_moe=1), [1]))
    assert "cannot be page-locked" in caplog.text
    assert not backend.describe()["experts_pinned"]


def test_a_kernel_that_faults_fails_its_step_and_hangs_nothing(library, start, model):
    backend = start(model, CAPACITY, cpu_moe=1, platform=COARSE_CUDA)
    library.kept, library.gpu._blocks = library.gpu._blocks, []  # every access is out of bounds
    with pytest.raises(driver.CudaError):
        backend.step([span(0, 1)])


def test_an_interrupted_step_leaves_the_gpu_ready_for_the_next(library, start, model, monkeypatch):
    backend = start(model, CAPACITY, cpu_moe=1, platform=COARSE_CUDA)
    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(backend._stages[0].device, "is_idle", Mock(side_effect=KeyboardInterrupt))
        backend.step([span(0, 1, slot=1)])
    np.testing.assert_array_equal(feed(backend, [1]), feed(start(model, CAPACITY, cpu_moe=1), [1]))


@pytest.mark.full
def test_the_first_start_refuses_a_miscompiled_kernel(library, gpu_info, model, monkeypatch):
    from pintpot.backends.gpu.cuda import emulation
    from pintpot.backends.gpu.cuda.kernels import ptx

    def first_start():
        capacity, placement = replace(CAPACITY, step_tokens=1), Placement((Share(gpu_info, 1),))
        create_backend(model, capacity, "cuda", 1, placement).close()

    monkeypatch.setattr(gpu, "CUDA", COARSE_CUDA)
    with monkeypatch.context() as broken:
        broken.setattr("pintpot.backends.gpu.selfcheck.run._LEAST_MISSED_FIRST", ())  # no retries
        broken.setitem(emulation._INSTRUCTIONS, ptx.DP4A.value, lambda a, b, total: [total + 1])
        with pytest.raises(SettingsError, match="computes layer 0 wrongly"):
            first_start()
    first_start()
    launches = library.graph_launches
    first_start()
    assert library.graph_launches == launches, "a GPU that passed is not checked again"
