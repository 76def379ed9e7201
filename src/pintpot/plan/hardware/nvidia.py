"""The NVIDIA GPUs that this machine really has, and what stands between pintpot and them."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from pintpot.core.placement import Gpu
from pintpot.core.units import MIB
from pintpot.errors import SettingsError
from pintpot.plan.hardware import vendors

WINDOWS_ADVICE = (
    "On Windows, CUDA needs WSL2: run `wsl --install`, and install pintpot[gpu] inside it."
)
FREE_STEP = 128 * MIB  # a desktop's use of a GPU wanders, and the plan should not


@dataclass(frozen=True)
class DetectedGpus:
    gpus: tuple[Gpu, ...] = ()
    bandwidths: dict[int, float] = field(default_factory=dict)  # rated bytes/s, by GPU index
    obstacle: str | None = None  # why no GPU can be used, and the fix
    seen: bool = False  # whether there is a GPU that its owner would expect to be used
    note: str | None = None  # a warning, though they can be used


def detect(root: Path = Path("/")) -> DetectedGpus:
    """`root` is where /sys is found."""
    from pintpot.backends import gpu

    if sys.platform == "win32":
        return DetectedGpus(
            obstacle=WINDOWS_ADVICE, seen=Path("C:/Windows/System32/nvcuda.dll").exists()
        )
    if sys.platform == "darwin":
        return DetectedGpus(obstacle="macOS has no CUDA. Use --device vulkan.")
    try:
        found = gpu.find_gpus()
    except SettingsError as error:
        obstacle = " ".join(filter(None, (str(error), gpu.missing())))
        return DetectedGpus(obstacle=obstacle, seen=_on_bus(root))
    if not found:
        return DetectedGpus(obstacle="The NVIDIA driver shows no GPU. Check CUDA_VISIBLE_DEVICES.")
    gpus, bandwidths = _ask_nvml(found)
    return DetectedGpus(tuple(gpus), bandwidths, gpu.missing(), seen=True)


def _ask_nvml(found: list[Gpu]) -> tuple[list[Gpu], dict[int, float]]:
    """CUDA tells free memory only to a process that has already taken some."""
    from pintpot.backends.gpu import gpu_uuid

    gpus, bandwidths = [_with_assumed_use(gpu) for gpu in found], {}
    try:
        import pynvml
    except ImportError:
        return gpus, {}
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return gpus, {}
    for position, gpu in enumerate(found):
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu_uuid(gpu.index))
            free = min(pynvml.nvmlDeviceGetMemoryInfo(handle).free, gpu.total_bytes)
            gpus[position] = replace(gpu, free_bytes=free - free % FREE_STEP)
            megahertz = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)
            bits = pynvml.nvmlDeviceGetMemoryBusWidth(handle)
            bandwidths[gpu.index] = 2 * megahertz * 1e6 * bits / 8  # two transfers a clock
        except pynvml.NVMLError:  # unified memory and some virtual GPUs do not say
            continue
    pynvml.nvmlShutdown()
    return gpus, bandwidths


def _with_assumed_use(gpu: Gpu) -> Gpu:
    """If NVML cannot say what is in use, leave a tenth for a desktop."""
    return gpu if gpu.unified else replace(gpu, free_bytes=gpu.total_bytes * 9 // 10)


def _on_bus(root: Path) -> bool:
    return bool(vendors.displays(root, "0x10de"))
