"""The device's own work: submissions, blocks of memory, barriers, failures and tuning."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.backends.gpu.vulkan import context, driver, pipelines, platform, streams, tuning
from pintpot.backends.gpu.vulkan import device as vulkan_device
from pintpot.backends.gpu.vulkan.launch import MAX_SECONDS, SLOW_FLOPS, launch
from pintpot.backends.gpu.vulkan.physical import Heap, physical_devices
from pintpot.backends.gpu.vulkan.variants import PLAIN, Variant, Variants, candidates
from pintpot.errors import DeviceError, GpuFullError, GpuStartError
from tests.backends.gpu.steps import CAPACITY, feed, span

full = pytest.mark.full


@pytest.fixture
def model():
    """That of `test_variants.py`, whose kernels are then compiled once."""
    make = RandomWeights()
    model = make.model(make.delta_net(1, 2, 128), "Q4_K")
    return replace(model, output=make.tensor("Q8_0", 256, 256))


@pytest.fixture
def opened(gpu_info):
    with closing(platform.VULKAN.open(gpu_info)) as device:
        yield device


def test_a_decode_step_is_recorded_once_and_is_one_submission(start, model, monkeypatch):
    backend = start(model, CAPACITY)
    backend.step([span(0, 1)])
    queues = backend._stages[0].device.streams.values()
    monkeypatch.delattr(streams.Stream, "record")
    before = sum(stream.submitted for stream in queues)
    backend.step([span(1, 1)])
    assert sum(stream.submitted for stream in queues) == before + 1


@pytest.mark.parametrize("change", ["MAX_WORKGROUPS", "MAX_SECONDS"])
def test_dispatches_that_are_cut_up_give_the_same_bits(start, model, monkeypatch, change):
    whole = start(model, CAPACITY)
    expected = feed(whole, [1, 1])
    cut = start(model, CAPACITY)
    monkeypatch.setattr(vulkan_device, change, 5 if change == "MAX_WORKGROUPS" else 1e-6)
    monkeypatch.setattr(streams, "MAX_SECONDS", 1e-5)
    np.testing.assert_array_equal(feed(cut, [1, 1]), expected)
    counts = [each._stages[0].device.streams["compute"].submitted for each in (whole, cut)]
    assert counts[1] > counts[0]


@full
@pytest.mark.parametrize("placement", [{}, {"cpu_moe": 1, "cache": 400_000}])
def test_arenas_in_many_blocks_give_the_same_bits(start, model, placement):
    counts = [1, 1]
    expected = feed(start(model, CAPACITY, **placement), counts, slot=2)
    small = start(model, CAPACITY, platform=platform.with_variants(block_bits=17), **placement)
    assert len(small._stages[0].device._space.blocks) > 15
    np.testing.assert_array_equal(feed(small, counts, slot=2), expected)


def test_ordinary_ram_is_carried_through_the_staging_buffers(opened, monkeypatch):
    monkeypatch.setattr("pintpot.backends.gpu.vulkan.staging.BUFFER_BYTES", 1000)
    data = np.random.default_rng(0).integers(256, size=12_345, dtype=np.uint8)
    address, back = opened.allocate(data.size), opened.allocate_host(data.size)
    opened.copy(address, data.ctypes.data, data.size, "copy")()
    opened.record_event("filled", "copy")()
    opened.wait_event("filled", "compute")()
    opened.copy(back.ctypes.data, address, data.size, "compute")()
    opened.synchronize("compute")
    np.testing.assert_array_equal(back, data)


def test_validation_notices_a_missing_barrier(opened, monkeypatch, validation_log):
    address, host = opened.allocate(256), opened.allocate_host(256).ctypes.data
    monkeypatch.setattr(streams.Stream, "_barrier", lambda *_: None)
    opened.copy(address, host, 256, "compute")()
    opened.copy(host, address, 256, "compute")()
    opened.synchronize("compute")
    assert "SYNC-HAZARD" in validation_log.read()


def test_more_than_a_device_can_give_is_refused(opened, monkeypatch):
    with pytest.raises(GpuFullError, match="in one piece"):
        opened.allocate(opened.physical.largest_allocation + 4)
    types, heaps = opened.physical.memory()
    nearly_full = types, [heap._replace(free=1 << 20) for heap in heaps]
    monkeypatch.setattr(opened.physical, "memory", lambda: nearly_full)
    with pytest.raises(GpuFullError, match="no room"):
        opened.allocate(2 << 20)


def test_a_lost_device_fails_every_later_step_and_is_not_opened_again(start, model, monkeypatch):
    def lost(*_):
        raise driver.VulkanError("QueueSubmit", -4)

    backend = start(model, CAPACITY)
    device = backend._stages[0].device
    backend.step([span(0, 1)])
    monkeypatch.setattr(device._context, "is_lost", False)  # for later tests
    monkeypatch.setattr(context, "_contexts", dict(context._contexts))
    with monkeypatch.context() as broken:
        broken.setattr(device.streams["compute"], "_queue_submit", lost)
        with pytest.raises(DeviceError, match="the device was lost"):
            backend.step([span(1, 1)])
    with pytest.raises(DeviceError, match="the device was lost"):
        backend.step([span(1, 1)])
    backend.close()
    assert context.context_of(device.physical) is not device._context


def test_a_damaged_pipeline_cache_is_ignored(opened, monkeypatch, tmp_path):
    monkeypatch.setenv("PINTPOT_CACHE", str(tmp_path))
    pipelines.Pipelines(opened.physical, opened._context.device)._save()
    (path,) = tmp_path.glob("kernels/*/pipelines")
    assert pipelines.Pipelines(opened.physical, opened._context.device)._saved_bytes > 0
    path.write_bytes(path.read_bytes()[:-1])
    assert pipelines.Pipelines(opened.physical, opened._context.device)._saved_bytes == 0


def test_the_fastest_variant_that_is_right_wins_and_is_kept(gpu_info, monkeypatch, tmp_path):
    device, trials = physical_devices()[gpu_info.index], []
    width = device.subgroups[0]

    def trial(model, gpu, variants):
        """Floats are slowest. Matrices are wrong in a prompt, and dot products in decode."""
        trials.append(variants)
        methods, logits = {each.method for each in variants}, np.ones((2, tuning.ROWS, 4))
        logits[["matrices" in methods, "dot" in methods]] = np.nan
        cost = {"matrices": 1, "dot": 2, "floats": 3}
        times = {
            name: cost[each.method] + (each.subgroup != width) / 2
            for name, each in variants._asdict().items()
        }
        return logits, times

    monkeypatch.setenv("PINTPOT_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_model", lambda: None)
    monkeypatch.setattr(tuning, "_trial", trial)
    winners = Variants(*[Variant("floats", width)] * 4)
    expected_trials = 1 + sum(len(candidates(device, family)) for family in Variants._fields)
    for _ in range(2):
        assert tuning.tuned(device, gpu_info, lambda variants: variants) == winners
        assert len(trials) == expected_trials
    (path,) = tmp_path.glob("kernels/*/variants.json")
    path.write_text(json.dumps(PLAIN._asdict() | {"gemm": ["matrices", 3]}))
    assert tuning.tuned(device, gpu_info, lambda variants: variants) == winners


@pytest.fixture
def tune_after(gpu_info, monkeypatch, tmp_path):
    """Tunes twice, with dot products fastest. The first time, one method's trial fails."""
    device = physical_devices()[gpu_info.index]
    monkeypatch.setenv("PINTPOT_CACHE", str(tmp_path))
    monkeypatch.setattr(tuning, "_model", lambda: None)

    def tune(method, failure, raised):
        failures = [failure]

        def trial(model, gpu, variants):
            if variants.gemm.method == method and failures:
                raise failures.pop()
            times = {name: each.method != "dot" for name, each in variants._asdict().items()}
            return np.ones((2, tuning.ROWS, 4)), times

        monkeypatch.setattr(tuning, "_trial", trial)
        with pytest.raises(raised):
            tuning.tuned(device, gpu_info, lambda variants: variants)
        return tuning.tuned(device, gpu_info, lambda variants: variants)

    return tune


def test_a_method_that_loses_the_gpu_is_left_out_at_the_next_start(tune_after):
    chosen = tune_after("dot", driver.VulkanError("QueueSubmit", -4), GpuStartError)
    assert chosen != PLAIN and "dot" not in {each.method for each in chosen}


@pytest.mark.parametrize("failure", [driver.VulkanError("QueueSubmit", -2), KeyboardInterrupt()])
def test_a_full_gpu_or_an_interruption_costs_no_method(tune_after, failure):
    assert tune_after("dot", failure, type(failure)).gemm.method == "dot"


def test_if_the_plainest_trial_is_fatal_each_later_start_says_so(tune_after, caplog, tmp_path):
    assert tune_after("floats", driver.VulkanError("QueueSubmit", -4), GpuStartError) == PLAIN
    assert f"SLOWER. To try again, delete {tmp_path}" in caplog.text
    assert not list(tmp_path.rglob("variants.json"))


def test_an_old_integrated_gpu_gets_shorter_dispatches(opened, monkeypatch):
    command = launch("soft_cap", (64,), flops=0.9 * MAX_SECONDS * SLOW_FLOPS)
    opened.load([command.kernel])

    def pieces(**facts):
        for name, value in facts.items():
            monkeypatch.setattr(opened.physical, name, value)
        return len(opened.launch(command, command.arguments, False).pieces)

    assert pieces(is_software=False, is_unified=True, vendor=0x1002, matrix_shape=(16, 16, 16)) == 1
    assert pieces(matrix_shape=None) == 4
    assert pieces(is_unified=False) == 1


def test_what_may_be_left_over_between_two_heaps_is_not_counted(gpu_info, monkeypatch):
    heaps = [Heap(16 << 30, 15 << 30, True), Heap(8 << 30, 8 << 30, False)]
    monkeypatch.setattr(physical_devices()[gpu_info.index], "usable_heaps", lambda: heaps)
    assert platform.find_gpus()[0].free_bytes == 22 << 30


@full
def test_every_variant_passes_its_trial(gpu_info, monkeypatch, caplog):
    for name, size in {"HIDDEN": 256, "HEADS": 2, "EXPERTS": 8, "PROMPT": 64, "DEPTH": 128}.items():
        monkeypatch.setattr(tuning, name, size)
    device, model = physical_devices()[gpu_info.index], tuning._model()
    chosen = tuning.choose(
        device, lambda each: tuning._trial(model, gpu_info, platform.with_variants(each))
    )
    assert not caplog.text
    assert all(each in candidates(device, name) for name, each in chosen._asdict().items())
