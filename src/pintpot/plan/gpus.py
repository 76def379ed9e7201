"""The NVIDIA cards that this machine really has, and what stands between pintpot and them."""

import sys
from dataclasses import dataclass, field, replace
from pathlib import Path

from pintpot.errors import SettingsError
from pintpot.placement import Card

WINDOWS_ADVICE = (
    "On Windows the GPU route is WSL2: run `wsl --install`, and install pintpot[gpu] inside it."
)


@dataclass(frozen=True)
class Survey:
    cards: tuple[Card, ...] = ()
    bandwidths: dict[int, float] = field(default_factory=dict)  # rated bytes/s, by card index
    obstacle: str | None = None  # why no card can be used, and the fix
    seen: bool = False  # whether there is NVIDIA hardware, usable or not


def survey(root: Path = Path("/")) -> Survey:
    """`root` is where /sys is found."""
    from pintpot.backends import gpu

    if sys.platform == "win32":
        return Survey(obstacle=WINDOWS_ADVICE, seen=Path("C:/Windows/System32/nvcuda.dll").exists())
    if sys.platform == "darwin":
        return Survey(
            obstacle="pintpot does not drive Apple's GPUs; see `pintpot export llama.cpp`."
        )
    try:
        found = gpu.find_cards()
    except SettingsError as error:
        return Survey(
            obstacle=" ".join(filter(None, (str(error), gpu.missing()))), seen=_on_bus(root)
        )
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
            cards[position] = replace(card, free_bytes=free)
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
    def is_nvidia_display(device: Path) -> bool:
        try:
            vendor, kind = ((device / name).read_text() for name in ("vendor", "class"))
        except OSError:
            return False
        return vendor.startswith("0x10de") and kind.startswith("0x03")

    return any(map(is_nvidia_display, root.glob("sys/bus/pci/devices/*")))
