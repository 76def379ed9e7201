"""--device auto when a GPU fails to start, and plans under WSL2."""

from contextlib import closing
from dataclasses import replace
from types import SimpleNamespace

import pytest

from pintpot import backends
from pintpot.core.placement import Gpu
from pintpot.errors import GpuFullError, GpuStartError, GpuVisionError, SettingsError
from pintpot.loader import load_model, open_headers
from pintpot.options import Options
from pintpot.plan import fallback
from pintpot.plan.hardware import nvidia, wsl
from pintpot.plan.hardware.host import Hardware
from pintpot.plan.planner import plan_to_run, this_machine
from pintpot.runtime.loading import load_backend

GIB = 2**30
CARD = Gpu(0, "RTX 4060", 8 * GIB, 8 * GIB, 89, 24)
WRONG = GpuStartError("RTX 4060 computes layer 0 wrongly", "Update the driver.")


@pytest.fixture(autouse=True)
def card(monkeypatch):
    monkeypatch.setattr(nvidia, "detect", lambda: nvidia.DetectedGpus((CARD,)))


@pytest.fixture
def attempts(monkeypatch):
    """The failures to raise, and then the device and the GPUs' budgets of each attempt."""
    failures, tried, create = [], [], backends.create_backend

    def flaky(model, capacity, device, threads, placement, pin):
        tried.append((device, [share.gpu.free_bytes for share in placement.shares]))
        if failures and placement:
            raise failures.pop(0)
        return create(model, capacity, "cpu", threads)

    monkeypatch.setattr(backends, "create_backend", flaky)
    monkeypatch.setattr(fallback, "_through_vulkan", lambda *_: None)
    return failures, tried


def load(standin, **fields):
    with closing(load_backend(Options.of(str(standin()), ctx_size=256, **fields))) as loaded:
        return loaded.plan


@pytest.mark.parametrize("flags", [{}, {"n_gpu_layers": 99, "n_cpu_moe": 2}])
def test_a_gpu_that_fails_gives_way_to_the_cpu_loudly(standin, attempts, flags):
    attempts[0].append(WRONG)
    plan = load(standin, **flags)
    assert [device for device, _ in attempts[1]] == ["cuda", "cpu"]
    assert plan.warnings[0].startswith(f"{WRONG.cause}. Running on the CPU, WITHOUT THE GPU")


def test_a_device_that_was_named_is_not_replaced(standin, attempts):
    attempts[0].append(WRONG)
    with pytest.raises(GpuStartError, match="wrongly"):
        load(standin, device="cuda")


@pytest.fixture
def scripted(monkeypatch):
    """Plans that only say where they run. Returns that for each start, and the last's warnings."""
    other = replace(CARD, name="the same through Vulkan")

    def machine_for(options):
        return replace(this_machine(Options.of("m")), gpus=(other,))

    def plan_on(options, machine):
        device = "cpu" if not machine.gpus else "vulkan" if machine.gpus == (other,) else "cuda"
        free = [gpu.free_bytes for gpu in machine.gpus]
        if device == "cpu" and options.fit.ctx_size:
            raise SettingsError("Not enough memory.")
        plan = SimpleNamespace(warnings=(), free=free, on_cpu=options.fit.no_mmproj_offload)
        plan.backend = SimpleNamespace(device=device, placement=free)
        plan.fit = SimpleNamespace(memories=[None, *(SimpleNamespace(peak=x) for x in free)])
        plan.with_warnings = lambda *warnings: (plan, warnings)
        return plan

    def run(*failures, **fields):
        failures, plans, options = list(failures), [], Options.of("m", **fields)

        def start(planned):
            plans.append(planned[0])
            if failures:
                raise failures.pop(0)
            return planned[1]

        return plans, fallback.start_or_fall_back(options, this_machine(options), plan_on, start)

    monkeypatch.setattr(fallback, "this_machine", machine_for)
    monkeypatch.setattr(fallback.vulkan, "detect", lambda: nvidia.DetectedGpus((other,)))
    return run


def test_vulkan_comes_between_cuda_and_the_cpu(scripted):
    plans, warnings = scripted(WRONG, WRONG)
    assert [plan.backend.device for plan in plans] == ["cuda", "vulkan", "cpu"]
    assert "VULKAN" in warnings[0] and "CPU" in warnings[1]


def test_a_gpu_with_less_room_than_it_said_gets_smaller_plans_first(scripted):
    plans, warnings = scripted(*[GpuFullError("No room", "Lower -c.")] * 3)
    assert [plan.backend.device for plan in plans] == ["cuda"] * 3 + ["vulkan"]
    assert plans[0].free > plans[1].free > plans[2].free and "LESS VRAM" in warnings[0]


def test_a_wrong_vision_encoder_moves_alone(scripted):
    (_, plan), warnings = scripted(GpuVisionError("It is wrong", ""))
    assert (plan.backend.device, plan.on_cpu) == ("cuda", True) and "Images" in warnings[0]


def test_if_nothing_can_take_over_both_causes_are_given(scripted):
    with pytest.raises(SettingsError, match=r"wrongly.*Not enough memory"):
        scripted(WRONG, WRONG, ctx_size=999)


def test_wsl2_keeps_some_vram_and_pins_little(full):
    checkpoint, plans = open_headers(full), []
    options = Options.of(str(full), ctx_size=8192, ubatch_size=2048, parallel=1, spec_type="none")
    for is_wsl in (False, True):
        machine = this_machine(options, hardware=Hardware(8, 32 * GIB, is_wsl))
        plans.append(plan_to_run(options, checkpoint, load_model(checkpoint), machine, 2048))
    linux, windows = plans
    assert windows.fit.memories[1].peak <= 7 * GIB < linux.fit.memories[1].peak
    logits = [4 * 248_320 * plan.backend.capacity.step_outputs for plan in plans]
    assert logits[1] <= wsl.PINNABLE_BYTES // 2 < logits[0]
    assert [wsl.PINNING_WARNING in plan.warnings for plan in plans] == [False, True]
    assert windows.backend.placement.shares[0].gpu.pinnable_bytes == wsl.PINNABLE_BYTES
