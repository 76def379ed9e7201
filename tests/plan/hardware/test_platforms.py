"""Advice for machines that are not Linux with an NVIDIA GPU."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from pintpot.backends import gpu
from pintpot.backends.gpu.vulkan import driver, physical
from pintpot.cli import doctor, main
from pintpot.errors import SettingsError
from pintpot.loader import load_model, open_headers
from pintpot.options import Options
from pintpot.plan.hardware import catalogue, machine, nvidia, vulkan
from pintpot.plan.hardware.host import Hardware, probe
from pintpot.plan.planner import profile_model, this_machine
from pintpot.plan.solve import find_fit

GIB = 2**30
NAMES = {
    "RX 7900 XTX": ["7900xtx", "AMD Radeon RX 7900 XTX (RADV NAVI31)"],
    "Radeon 780M": ["780m", "AMD Radeon 780M Graphics (RADV PHOENIX)"],
    "Apple M2 Ultra": ["m2ultra", "Apple M2 Ultra"],
    "Arc A770": ["A770", "Intel(R) Arc(tm) A770 Graphics (DG2)"],
}


@pytest.mark.parametrize(("known", "name"), [(a, n) for a in NAMES for n in NAMES[a]])
def test_another_makers_gpu_is_known_as_people_and_drivers_call_it(known, name):
    (found,) = catalogue.imagine([name], [])
    assert (found.name, found.api) == (known, "vulkan")


@pytest.mark.parametrize(("vendor", "name"), [("AMD", "MI300X"), ("Apple", "Mac Studio")])
def test_an_unknown_name_of_another_makers_is_pointed_to_vulkan(vendor, name):
    with pytest.raises(SettingsError, match=f"knows no {vendor} GPU.*--device vulkan"):
        catalogue.imagine([name], [])


@pytest.mark.parametrize("name", ["M40", "Tesla M4", "GTX 980M", "RTX A2000", "B200", "3091"])
def test_an_unknown_nvidia_name_is_not_taken_for_another_makers(name):
    with pytest.raises(SettingsError, match="knows no NVIDIA GPU"):
        catalogue.imagine([name], [])


@pytest.mark.parametrize(
    ("devices", "advice", "seen"),
    [
        (["0x8086", "0x1002"], "/dev/dri", True),
        (["0x1002", "0x10de"], "Install the driver", True),
        ([], "Install the driver", False),
    ],
)
def test_the_advice_is_for_the_gpu_on_the_bus(tmp_path, monkeypatch, devices, advice, seen):
    def refuse():
        raise SettingsError("Install the driver.")

    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(gpu, "find_gpus", refuse)
    monkeypatch.setattr(nvidia, "detect", partial(nvidia.detect, tmp_path))
    for number, vendor in enumerate(devices):
        (device := tmp_path / f"sys/bus/pci/devices/{number}").mkdir(parents=True)
        (device / "vendor").write_text(f"{vendor}\n")
        (device / "class").write_text("0x0300\n")
    found = machine.detect_gpus("auto", tmp_path)
    assert (advice in found.obstacle, found.seen) == (True, seen)


def test_doctor_on_a_mac_speaks_only_of_a_mac(own_rates, monkeypatch, capsys):
    for module in (nvidia, vulkan, machine, driver):
        monkeypatch.setattr(module, "sys", SimpleNamespace(platform="darwin"))
    monkeypatch.setattr(driver, "libraries", list)
    monkeypatch.setattr(physical, "physical_devices", driver.load.__wrapped__)
    monkeypatch.setattr(doctor, "probe", lambda: Hardware(1, GIB))
    assert main(["doctor"]) == 0
    advice = capsys.readouterr().out.partition("\n\n")[2]
    assert "brew install molten-vk" in advice and "NVIDIA" not in advice and "WSL2" not in advice


@pytest.mark.parametrize(
    ("release", "wsl"), [("6.6.87.2-microsoft-standard-WSL2", True), ("6.8.0-generic", False)]
)
def test_wsl2_is_known_by_its_kernel(tmp_path, release, wsl):
    (tmp_path / "proc/sys/kernel").mkdir(parents=True)
    (tmp_path / "proc/sys/kernel/osrelease").write_text(f"{release}\n")
    assert probe(tmp_path).wsl == wsl


@pytest.mark.parametrize(
    ("vram", "free", "advised"),
    [(8, 7, True), (8, 12.5, True), (0, 15, True), (8, 32, False), (24, 7, False)],
)
def test_wslconfig_is_named_where_ram_holds_the_plan_back(plan, full, vram, free, advised):
    def is_advised(wsl, ram=None):
        made = plan(full, [vram], ram, Hardware(8, int(free * GIB), wsl))
        return any(".wslconfig" in warning for warning in made.warnings)

    assert is_advised(wsl=True) == advised
    assert not is_advised(wsl=False) and not is_advised(wsl=True, ram=free)


def test_a_refusal_for_want_of_ram_names_wslconfig(plan, full):
    with pytest.raises(SettingsError, match=r"RAM needs.*\.wslconfig"):
        plan(full, ram=None, hardware=Hardware(8, 12 * GIB, wsl=True), mmap=False)


@pytest.mark.skipif(sys.platform == "win32", reason="the paths are Linux's")
def test_a_model_on_a_windows_drive_is_pointed_out(standin, tmp_path):
    def warnings(path, wsl=True):
        settings, checkpoint = Options.of("m", device="cpu"), open_headers(standin())
        profile = profile_model(settings, replace(checkpoint, path=path), load_model(checkpoint), 1)
        found = this_machine(settings, hardware=Hardware(1, 32 * GIB, wsl))
        return " ".join(find_fit(settings, profile, found).warnings)

    slow, link = Path("/mnt/c/Users/me/m.gguf"), tmp_path / "link.gguf"
    link.symlink_to(slow)
    assert "Windows drive" in warnings(slow) and "Windows drive" in warnings(link)
    assert warnings(slow, wsl=False) == warnings(Path("/mnt/data/m.gguf")) == ""


def test_doctor_under_wsl2_gives_both_pieces_of_advice(own_rates, monkeypatch, capsys):
    monkeypatch.setattr(doctor, "probe", lambda: Hardware(1, GIB, wsl=True))
    assert main(["doctor", "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert ".wslconfig" in out and "/mnt/c" in out
