"""The NVIDIA cards that this machine really has, and what stands between pintpot and them."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from pintpot.errors import SettingsError
from pintpot.placement import Card
from pintpot.plan import vendors
from pintpot.plan.hardware import read_text
from pintpot.plan.units import GIB, MIB

WINDOWS_ADVICE = (
    "On Windows the GPU route is WSL2: run `wsl --install`, and install pintpot[gpu] inside it."
)
FREE_STEP = 128 * MIB  # a desktop's use of a card wanders, and the plan should not
LEAST_USEFUL_VRAM = 4 * GIB


@dataclass(frozen=True)
class Survey:
    cards: tuple[Card, ...] = ()
    bandwidths: dict[int, float] = field(default_factory=dict)  # rated bytes/s, by card index
    obstacle: str | None = None  # why no card can be used, and the fix
    seen: bool = False  # whether there is a card that its owner would expect to be used


def survey(root: Path = Path("/")) -> Survey:
    """`root` is where /sys is found."""
    from pintpot.backends import gpu

    if sys.platform == "win32":
        return Survey(obstacle=WINDOWS_ADVICE, seen=Path("C:/Windows/System32/nvcuda.dll").exists())
    if sys.platform == "darwin":
        return Survey(obstacle=vendors.APPLE.advice)
    try:
        found = gpu.find_cards()
    except SettingsError as error:
        seen = _on_bus(root)
        # Most of Intel's are built into a processor, so AMD's come first.
        for vendor in () if seen else (vendors.AMD, vendors.INTEL):
            if devices := _displays(root, vendor.pci_id):
                return Survey(obstacle=vendor.advice, seen=any(map(_has_vram, devices)))
        return Survey(obstacle=" ".join(filter(None, (str(error), gpu.missing()))), seen=seen)
    if not found:
        return Survey(obstacle="The NVIDIA driver shows no card. Check CUDA_VISIBLE_DEVICES.")
    cards, bandwidths = _ask_nvml(found)
    return Survey(tuple(cards), bandwidths, gpu.missing(), seen=True)


def _ask_nvml(found: list[Card]) -> tuple[list[Card], dict[int, float]]:
    """CUDA tells free memory only to a process that has already taken some."""
    from pintpot.backends import gpu

    cards, bandwidths = [_unwatched(card) for card in found], {}
    try:
        import pynvml
    except ImportError:
        return cards, {}
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return cards, {}
    for position, card in enumerate(found):
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.card_uuid(card.index))
            free = min(pynvml.nvmlDeviceGetMemoryInfo(handle).free, card.total_bytes)
            cards[position] = replace(card, free_bytes=free - free % FREE_STEP)
            megahertz = pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_MEM)
            bits = pynvml.nvmlDeviceGetMemoryBusWidth(handle)
            bandwidths[card.index] = 2 * megahertz * 1e6 * bits / 8  # two transfers a clock
        except pynvml.NVMLError:  # unified memory and some virtual cards do not say
            continue
    pynvml.nvmlShutdown()
    return cards, bandwidths


def _unwatched(card: Card) -> Card:
    """With no word on what is in use, leave a tenth for a desktop."""
    return card if card.unified else replace(card, free_bytes=card.total_bytes * 9 // 10)


def _on_bus(root: Path) -> bool:
    return bool(_displays(root, "0x10de"))


def _displays(root: Path, vendor: str) -> list[Path]:
    return [
        device
        for device in root.glob("sys/bus/pci/devices/*")
        if read_text(device / "vendor") == vendor and read_text(device / "class").startswith("0x03")
    ]


def _has_vram(device: Path) -> bool:
    """A processor's built-in graphics have little of their own. Only AMD's driver says."""
    size = read_text(device / "mem_info_vram_total")
    return size.isdigit() and int(size) >= LEAST_USEFUL_VRAM
