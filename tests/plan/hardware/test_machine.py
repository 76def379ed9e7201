"""Real GPUs, behind a fake driver and NVML, and imagined ones."""

import sys
from types import SimpleNamespace

import pynvml
import pytest

from pintpot.backends import gpu
from pintpot.core.placement import Gpu
from pintpot.errors import SettingsError
from pintpot.options import Options
from pintpot.plan.hardware import catalogue, nvidia
from pintpot.plan.hardware.host import Hardware
from pintpot.plan.planner import this_machine

GIB = 2**30


def gpu_info(index=0, capability=86, name="NVIDIA GeForce RTX 3090"):
    return Gpu(index, name, 24 * GIB, 24 * GIB, capability, 82)


def machine(imagined=False, **fields):
    return this_machine(Options.of("m", **fields), imagined, Hardware(8, 32 * GIB))


def free(found):
    return [each.free_bytes / GIB for each in found.gpus]


@pytest.fixture
def gpus(monkeypatch):
    """The driver's GPUs. GPU 0 has 20 GiB free, GPU 1 has 10, and NVML cannot say for others."""

    def memory(handle):
        if handle not in ("GPU-0", "GPU-1"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(free={"GPU-0": 20, "GPU-1": 10}[handle] * GIB)

    listed = [gpu_info(0), gpu_info(1)]
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(gpu, "find_gpus", lambda: listed)
    monkeypatch.setattr(gpu, "missing", lambda: None)
    monkeypatch.setattr(gpu, "gpu_uuid", "GPU-{}".format)
    for name, function in {
        "nvmlInit": lambda: None,
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetHandleByUUID": str,
        "nvmlDeviceGetMemoryInfo": memory,
        "nvmlDeviceGetMaxClockInfo": lambda handle, clock: 9751,
        "nvmlDeviceGetMemoryBusWidth": lambda handle: 384,
    }.items():
        monkeypatch.setattr(pynvml, name, function)
    return listed


@pytest.fixture
def no_driver(gpus, monkeypatch):
    def refuse():
        raise SettingsError("Install the driver.")

    monkeypatch.setattr(gpu, "find_gpus", refuse)
    monkeypatch.setattr(nvidia, "_on_bus", lambda root: False)


def test_free_memory_and_bandwidth_come_from_nvml(gpus):
    gpus.append(gpu_info(2))
    found = machine()
    assert free(found) == pytest.approx([20, 10, 21.6])
    assert found.bandwidths[0] == pytest.approx(936e9, rel=0.001)


def test_sizes_cap_a_run_and_replace_the_machine_for_a_plan(gpus):
    sizes = {"vram": (8 * GIB, 48 * GIB), "ram": 64 * GIB}
    real, imagined = machine(**sizes), machine(imagined=True, **sizes)
    assert (free(real), real.ram) == ([8, 10], 32 * GIB)
    assert (free(imagined), imagined.ram) == ([8, 48], 64 * GIB)
    assert free(machine(gpu_memory_utilization=0.5)) == [12, 10]
    assert "for `pintpot plan`" in machine(gpu=("RTX 5090",)).warnings[0]


def test_an_old_gpu_keeps_its_number_and_is_not_used(gpus):
    gpus[0] = gpu_info(0, 61, "GTX 1080")
    assert free(machine()) == [0, 10]
    del gpus[1]
    found = machine()
    assert not found.gpus
    assert found.warnings[0].startswith("Running on the CPU. The GTX 1080 (sm_61) is too old")


def test_a_gpu_without_the_extra_says_what_to_install(gpus, monkeypatch):
    monkeypatch.setattr(gpu, "missing", lambda: "Install pintpot[gpu].")
    assert machine().warnings == ("Running on the CPU. Install pintpot[gpu].",)


def test_no_driver_is_news_only_if_there_is_a_gpu_or_one_was_asked_for(no_driver, monkeypatch):
    advice = ("Running on the CPU. Install the driver.",)
    assert machine().warnings == ()
    assert machine(device="cuda").warnings == machine(n_gpu_layers=99).warnings == advice
    monkeypatch.setattr(nvidia, "_on_bus", lambda root: True)
    assert machine().warnings == advice
    assert machine(device="cpu").warnings == ()


def test_windows_is_pointed_to_wsl2(gpus, monkeypatch):
    monkeypatch.setattr(nvidia, "sys", SimpleNamespace(platform="win32"))
    assert "WSL2" in machine(device="cuda").warnings[0]


@pytest.mark.parametrize(("kind", "seen"), [("0x030000", True), ("0x040300", False)])
def test_a_gpu_is_seen_on_the_bus_without_its_driver(tmp_path, kind, seen):
    (device := tmp_path / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    (device / "vendor").write_text("0x10de\n")
    (device / "class").write_text(f"{kind}\n")
    assert nvidia._on_bus(tmp_path) == seen


def test_the_interpreter_emulates_a_gpu_for_each_share():
    assert free(machine(device="interpret")) == [24]
    assert free(machine(device="interpret", tensor_split=(1, 2, 1))) == [24] * 3
    assert free(machine(device="interpret", vram=(GIB, 2 * GIB))) == [1, 2]


@pytest.mark.parametrize(
    ("names", "sizes", "expected"),
    [
        (["3090"], [], [("RTX 3090", 24)]),
        (["NVIDIA GeForce RTX 4060 Ti 16GB"], [], [("RTX 4060 Ti", 16)]),
        (["rtx4060 Laptop GPU"], [], [("RTX 4060 Laptop", 8)]),
        (["NVIDIA H100 80GB HBM3"], [], [("H100", 80)]),
        (["2x RTX 3090", "3060"], [], [("RTX 3090", 24), ("RTX 3090", 24), ("RTX 3060", 12)]),
        (["RTX 4090"], [22, 20], [("RTX 4090", 22), ("RTX 4090", 20)]),
        ([], [0, 8], [("0 MiB GPU", 0), ("8 GiB GPU", 8)]),
        ([], [7.5], [("7.5 GiB GPU", 7.5)]),
    ],
)
def test_gpus_by_the_names_that_people_use(names, sizes, expected):
    found = catalogue.imagine(names, [int(size * GIB) for size in sizes])
    assert [(each.name, each.total_bytes / GIB) for each in found] == expected


def test_names_and_sizes_must_pair_up():
    with pytest.raises(SettingsError, match="2 GPUs and --vram gives 3"):
        catalogue.imagine(["2x 3090"], [GIB] * 3)
