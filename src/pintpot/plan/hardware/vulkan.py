"""The GPUs that Vulkan shows on this machine, and the settings that hold their memory back."""

import os
import sys
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import psutil

from pintpot.core.placement import Gpu
from pintpot.core.units import MIB, amount
from pintpot.errors import SettingsError
from pintpot.plan.hardware import vendors
from pintpot.plan.hardware.host import read_text
from pintpot.plan.hardware.nvidia import FREE_STEP, DetectedGpus

_DEVICE_FILES = "dev/dri/renderD*", "dev/nvidiactl", "dev/dxg"
_NVIDIA = 0x10DE


def detect(software: bool = False, root: Path = Path("/")) -> DetectedGpus:
    """Every card, or else the integrated GPU, or else, with `software`, a driver for the CPU.

    An integrated GPU would only slow a card down. `root` is where /dev and /sys are found.
    """
    # Merely opening Mesa's drivers takes time and RAM, so a server with no GPU is spared that.
    has_files = any(any(root.glob(pattern)) for pattern in _DEVICE_FILES)
    if sys.platform == "linux" and not (has_files or software):
        return DetectedGpus(obstacle="This user sees no /dev/dri, so Vulkan can reach no GPU.")

    from pintpot.backends.gpu.vulkan import driver, physical, platform

    try:
        found = [each for each in physical.physical_devices() if software or not each.is_software]
    except SettingsError as error:
        return DetectedGpus(obstacle=str(error))
    if not found:
        return DetectedGpus(obstacle=f"Vulkan shows no GPU. {driver.install_advice()}")
    if not software and _hides_a_gpu(sum(each.vendor == _NVIDIA for each in found)):
        return DetectedGpus(
            obstacle="CUDA_VISIBLE_DEVICES hides a GPU that Vulkan would use. "
            "--device vulkan uses it anyway."
        )
    if problem := found[0].obstacle:
        return DetectedGpus(obstacle=f"Vulkan cannot use {found[0].name}: {problem}.", seen=True)
    gpus: list[Gpu] = []
    for gpu, device in zip(platform.find_gpus(), found, strict=False):
        if device.is_discrete or not gpus:
            reserved = _reserved(gpu, device.vendor, device.model, root) if gpu.unified else 0
            free = gpu.free_bytes - gpu.free_bytes % FREE_STEP
            gpus.append(replace(gpu, free_bytes=free, reserved_bytes=reserved))
    return DetectedGpus(tuple(gpus), obstacle=platform.missing(), seen=True)


def _hides_a_gpu(nvidia_gpus: int) -> bool:
    """Vulkan ignores the variable by which people keep a program off one GPU, or off them all."""
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return False
    shown = takewhile(lambda name: name.strip()[:1].isalnum(), visible.split(","))  # -1 ends it
    return len(list(shown)) < max(nvidia_gpus, 1)


def _reserved(gpu: Gpu, vendor: int, model: int, root: Path) -> int:
    """The BIOS's reserve. Only Linux says. Windows lends AMD's GPUs half of RAM on top of it."""
    for device in vendors.displays(root, f"{vendor:#06x}"):
        size = read_text(device / "mem_info_vram_total")
        if read_text(device / "device") == f"{model:#06x}" and size.isdigit():
            return int(size)
    ram: int = psutil.virtual_memory().total
    is_halved = sys.platform == "win32" and f"{vendor:#06x}" == vendors.AMD.pci_id
    return max(0, gpu.total_bytes - (ram // 2 if is_halved else ram))


def memory_advice(gpu: Gpu, ram: int) -> str:
    """How to let an integrated GPU have all of that `ram`. Empty if it nearly has."""
    if gpu.api != "vulkan" or not gpu.unified or gpu.from_ram(gpu.free_bytes) > 0.9 * ram:
        return ""
    vendor, limit = vendors.by_name(gpu.name), f"The {gpu.name} may use {amount(gpu.free_bytes)}."
    if sys.platform == "darwin":
        return f"{limit} To raise that, run: sudo sysctl iogpu.wired_limit_mb={ram // MIB}"
    if sys.platform == "linux" and vendor == vendors.AMD:
        return f"{limit} To raise that, boot with the kernel option ttm.pages_limit={ram // 4096}"
    if sys.platform == "win32" and vendor in (vendors.AMD, vendors.INTEL):
        amd = "Variable Graphics Memory in AMD Software, or the UMA frame buffer in the BIOS"
        intel = "Shared GPU Memory Override in Intel Graphics Software"
        return f"{limit} To raise that, set {amd if vendor == vendors.AMD else intel}."
    return ""
