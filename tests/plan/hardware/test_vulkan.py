"""Which of Vulkan's GPUs are used, and plans for those that share the machine's RAM."""

import sys
from types import SimpleNamespace

import pytest

from pintpot.backends.gpu.vulkan import physical, platform
from pintpot.core.placement import Gpu
from pintpot.errors import SettingsError
from pintpot.options import Options
from pintpot.plan.hardware import machine, nvidia, vulkan
from pintpot.plan.hardware.host import Hardware

GIB = 2**30
RTX_3090 = Gpu(0, "RTX 3090", 24 * GIB, 24 * GIB, 86, 82)


def device(name, kind, gib, obstacle=None):
    return SimpleNamespace(
        name=name,
        vendor=0x1002,
        model=0x15BF,
        is_discrete=kind == "card",
        is_software=kind == "software",
        is_unified=kind != "card",
        obstacle=obstacle,
        multiprocessors=12,
        usable_heaps=lambda: [physical.Heap(gib * GIB, gib * GIB, True)],
    )


CARD, SOFTWARE = device("RX 7600", "card", 8), device("llvmpipe", "software", 32)
INTEGRATED = device("AMD Radeon 780M (RADV PHOENIX)", "integrated", 16)


@pytest.fixture
def devices(monkeypatch, tmp_path):
    """What the drivers list, on a Linux machine with no CUDA whose root is `tmp_path`."""
    listed, detect = [], vulkan.detect
    (tmp_path / "dev/dri").mkdir(parents=True)
    (tmp_path / "dev/dri/renderD128").touch()
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for module in (physical, platform):
        monkeypatch.setattr(module, "physical_devices", lambda: listed)
    monkeypatch.setattr(platform, "missing", lambda: None)
    monkeypatch.setattr(nvidia, "detect", lambda: nvidia.DetectedGpus(obstacle="No CUDA."))
    monkeypatch.setattr(
        vulkan, "detect", lambda software=False, root=None: detect(software, tmp_path)
    )
    return listed


def names(device="auto"):
    given = Options.of("m", device=device)
    found = machine.find_machine(given.hardware, given.fit, Hardware(8, 28 * GIB), imagined=False)
    return [gpu.name for gpu in found.gpus]


def test_auto_takes_cuda_then_a_card_then_an_integrated_gpu_and_never_software(
    devices, monkeypatch
):
    devices.append(SOFTWARE)
    assert (names(), names("vulkan")) == ([], ["llvmpipe"])
    devices.insert(0, INTEGRATED)
    assert names() == names("vulkan") == [INTEGRATED.name]
    devices[:0] = CARD, CARD
    assert (names(), names("cuda")) == ([CARD.name] * 2, [])
    monkeypatch.setattr(nvidia, "detect", lambda: nvidia.DetectedGpus((RTX_3090,), seen=True))
    assert (names(), names("vulkan")) == (["RTX 3090"], [CARD.name] * 2)


def test_an_nvidia_gpu_without_triton_runs_through_vulkan_and_says_so(devices, monkeypatch):
    devices.append(device("RTX 3090", "card", 24))
    lacking = nvidia.DetectedGpus((RTX_3090,), obstacle="Install pintpot[gpu].", seen=True)
    monkeypatch.setattr(nvidia, "detect", lambda: lacking)
    found = machine.detect_gpus("auto")
    assert found.gpus[0].api == "vulkan" and found.note.endswith("Install pintpot[gpu].")


@pytest.mark.parametrize(
    ("visible", "cards", "is_used"),
    [("", 0, False), ("-1", 1, False), ("1", 2, False), ("0", 1, True), ("GPU-5e, 0", 2, True)],
)
def test_auto_does_not_reach_a_hidden_gpu_through_vulkan(
    devices, monkeypatch, visible, cards, is_used
):
    card = device("RTX 3090", "card", 24)
    card.vendor = 0x10DE
    devices += [*[card] * cards, INTEGRATED]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert names("vulkan") and bool(names()) == is_used


def test_a_gpu_that_cannot_be_used_says_why(devices, monkeypatch):
    devices.append(device("HD 4000", "integrated", 2, "its driver is older than Vulkan 1.2"))
    assert "HD 4000: its driver is older" in machine.detect_gpus("auto").obstacle
    devices[0] = CARD
    monkeypatch.setattr(platform, "missing", lambda: "Install glslc.")
    assert machine.detect_gpus("auto").obstacle == "Install glslc."


def on_real(plan, full, free):
    return plan(full, None, None, Hardware(8, free * GIB))


def test_past_an_integrated_gpus_limit_experts_stay_in_ram_and_the_setting_is_named(
    devices, plan, full
):
    devices.append(INTEGRATED)
    made = on_real(plan, full, 28)
    assert (made.device, made.route) == ("vulkan", "experts")
    assert not any(made.layout.expert_caches)  # which would hold weights twice
    assert any(f"ttm.pages_limit={28 * GIB // 4096}" in each for each in made.warnings)


def test_the_bioss_reserve_is_not_counted_against_ram(devices, plan, full, tmp_path, monkeypatch):
    monkeypatch.setattr(vulkan.psutil, "virtual_memory", lambda: SimpleNamespace(total=100 * GIB))
    devices.append(device("Radeon 8060S", "integrated", 100))
    assert on_real(plan, full, 12).paged_out
    (folder := tmp_path / "sys/bus/pci/devices/0").mkdir(parents=True)
    facts = {"vendor": "0x1002", "device": "0x15bf", "class": "0x0300"}
    for name, text in (facts | {"mem_info_vram_total": 96 * GIB}).items():
        (folder / name).write_text(f"{text}\n")
    made = on_real(plan, full, 12)
    assert (made.route, made.layout.ctx_size, made.warnings) == ("gpus", 262_144, ())


def test_one_pool_holds_one_copy_of_the_weights(plan, full):
    made = plan(full, None, None, gpu=("Strix Halo",))
    ram, vram = made.memories
    assert (made.device, made.route) == ("vulkan", "gpus")
    assert vram.parts["weights"] < ram.parts["weights"] < 1.01 * full.stat().st_size
    with pytest.raises(SettingsError, match="CUDA cannot drive the Strix Halo"):
        plan(full, None, None, gpu=("Strix Halo",), device="cuda")
