"""A driver that lacks a feature, fails or hangs, and WSL2's limits, on the stand-in driver."""

import gc
import mmap
import re
import subprocess
import sys
import threading
from contextlib import closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from pintpot.backends import gpu
from pintpot.backends.gpu import waiting
from pintpot.backends.gpu.cuda import device as cuda_device
from pintpot.backends.gpu.device import MEMORY_OPERATIONS
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.core.placement import Placement, Share
from pintpot.errors import DeviceError, GpuFullError, GpuStartError
from tests.backends.gpu import steps
from tests.backends.gpu.cuda.fake_driver import COARSE_CUDA, FakeLibrary
from tests.backends.gpu.steps import feed

CAPACITY = replace(steps.CAPACITY, step_tokens=8, step_outputs=8)


@pytest.fixture(scope="module")
def model():
    make = RandomWeights()
    return make.model(make.attention(1, 1, 32, True), "Q4_0")


@pytest.fixture
def offloading(library, start, model):
    return partial(start, model, CAPACITY, cpu_moe=1, platform=COARSE_CUDA)


def held(library):
    gc.collect()
    cuda_device._free_dropped()
    return [*library.alive, *library.pinned, *range(library.contexts)]


@pytest.mark.parametrize(
    "flaw",
    ["WSL2", *(pytest.param(x, marks=pytest.mark.full) for x in ("lost writes", "no waits"))],
)
def test_without_memory_operations_events_give_the_same_answer(
    library, offloading, start, model, caplog, flaw
):
    if flaw == "WSL2":
        library.as_wsl2(pinnable=1 << 30)
    else:
        library.ignored.add(
            "cuStreamWriteValue32_v2" if "writes" in flaw else "cuStreamWaitValue32_v2"
        )
    backend = offloading()
    launches = library.graph_launches
    np.testing.assert_array_equal(feed(backend, [1]), feed(start(model, CAPACITY, cpu_moe=1), [1]))
    assert caplog.text.count("events are used instead") == 1
    assert library.graph_launches - launches > 1, "the parts of a step are still graphs"


def test_closing_gives_back_every_kind_of_memory(library, offloading):
    backend = offloading()
    feed(backend, [1])
    assert backend.describe()["experts_pinned"]
    backend.close()
    assert not held(library)


@pytest.fixture
def arrays():
    whole = np.zeros(9 * mmap.PAGESIZE, np.uint8)
    return [whole[at * mmap.PAGESIZE :][:1] for at in (1, 4, 7)]


def test_a_failed_pin_leaves_nothing_pinned(library, gpu_info, arrays, caplog):
    library.as_wsl2(pinnable=2 * mmap.PAGESIZE)
    with closing(COARSE_CUDA.open(gpu_info)) as device:
        assert not device.pin(arrays)
        assert library.calls.count("cuMemHostRegister_v2") == 3 and not library.pinned
        assert device.pin(arrays[:2]) and len(library.pinned) == 2
    assert not library.pinned and "cannot be page-locked" in caplog.text


def test_what_is_known_not_to_fit_is_never_pinned(library, gpu_info, arrays):
    with closing(COARSE_CUDA.open(replace(gpu_info, pinnable_bytes=3 * mmap.PAGESIZE))) as device:
        device.allocate_host(mmap.PAGESIZE)
        assert not device.pin(arrays)
    assert "cuMemHostRegister_v2" not in library.calls


@pytest.mark.parametrize(
    ("free", "pinnable", "message"),
    [(8 << 20, 1 << 30, "no room for another"), (1 << 30, 1 << 20, "cannot be page-locked")],
)
def test_wsl2_running_out_of_either_memory_says_so(library, offloading, free, pinnable, message):
    library.as_wsl2(pinnable)
    library.free = free
    with pytest.raises(GpuFullError, match=message):
        offloading()
    assert not held(library)


@pytest.mark.parametrize("without", [set(), {MEMORY_OPERATIONS}])
def test_a_gpu_that_hangs_fails_the_step_and_can_be_closed(
    library, offloading, monkeypatch, without
):
    backend = offloading(platform=COARSE_CUDA.without(without))
    monkeypatch.setattr(waiting, "WAIT_SECONDS", 0.2)
    library.running.clear()
    with pytest.raises(DeviceError, match="gave no answer"):
        feed(backend, [1])
    backend.close()
    assert "cuMemFree_v2" not in library.calls, "that would wait for the GPU"


@pytest.mark.parametrize("without", [set(), {MEMORY_OPERATIONS}])
def test_host_experts_that_fail_leave_no_gpu_waiting(offloading, monkeypatch, without):
    backend = offloading(platform=COARSE_CUDA.without(without))
    (stage,) = backend._stages
    monkeypatch.setattr(stage.experts.cpu, "serve", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        feed(backend, [1])
    assert stage.device.is_idle("compute")


HANGING = """
import itertools, time
from pintpot.backends.gpu import waiting
waiting.WAIT_SECONDS = 0.1
waiting.watchdog().watched("Slow work", time.sleep, itertools.count().__next__)(0.6)
waiting.watchdog().watched("Stuck work", time.sleep)(100)
"""


@pytest.mark.full
def test_native_code_that_makes_no_progress_ends_the_process():
    done = subprocess.run(
        [sys.executable, "-c", HANGING], capture_output=True, text=True, timeout=60
    )
    assert done.returncode == 1 and done.stderr.startswith("Stuck work has hung")


def test_hung_host_experts_are_watched(offloading, monkeypatch):
    backend, exited = offloading(), threading.Event()
    monkeypatch.setattr(waiting, "WAIT_SECONDS", 0.1)
    dog = waiting.Watchdog()
    monkeypatch.setattr("pintpot.backends.gpu.executor.replay.watchdog", lambda: dog)

    def leave(status):
        exited.set()
        threading.Event().wait()

    def hang(*_):
        assert exited.wait(30)
        monkeypatch.setattr(waiting, "WAIT_SECONDS", 120)
        raise KeyboardInterrupt

    monkeypatch.setattr(waiting.os, "_exit", leave)
    monkeypatch.setattr(backend._stages[0].experts.cpu, "serve", hang)
    with pytest.raises(KeyboardInterrupt):
        feed(backend, [1])


@pytest.mark.full
@pytest.mark.parametrize("sticky", [False, True])
def test_whichever_call_fails_there_is_a_message_and_no_leak(
    library, gpu_info, model, monkeypatch, sticky
):
    """Each call of a start, a step and a close in turn."""
    placement = Placement((Share(gpu_info, 1, 1 << 20),), 1)
    plans = plan_stages(model, CAPACITY, placement, COARSE_CUDA)

    def run(failing):
        fake = FakeLibrary()
        fake.install(monkeypatch.setattr)
        fake.gpu.run, fake.failing_call, fake.sticky = lambda *_: None, failing, sticky
        try:
            with closing(gpu.GpuBackend(model, CAPACITY, plans, COARSE_CUDA, 1)) as backend:
                feed(backend, [1])
        except (GpuStartError, DeviceError) as error:
            return fake, str(error)
        return fake, ""

    calls, message = run(None)
    calls, failed = calls.calls.copy(), 0
    assert len(calls) > 100 and not message
    for number in range(len(calls)):
        fake, message = run(number)
        name = fake.calls[number] if number < len(fake.calls) else ""  # polling varies
        failed += bool(message)
        assert not message or "it went wrong" in message
        releases = re.search("Free|Destroy|Unload|Unregister|Release|CtxPush", name)
        assert sticky or releases or not held(fake), name
    assert failed > 50
