"""GPUs that are not NVIDIA's: how to know one by its name, or on the bus."""

import re
from pathlib import Path
from typing import NamedTuple

from pintpot.plan.hardware.host import read_text


class Vendor(NamedTuple):
    name: str
    pci_id: str
    names: str  # a pattern for what people call its GPUs


AMD = Vendor(
    "AMD",
    "0x1002",
    r"amd|radeon|ryzen|instinct|strix halo|vega|\b(rx|mi|w|r) ?\d{2,4}|\d ?(xtx?|gre)\b"
    r"|\b(\d[1-9]0m|80\d0s|([67][6-9]|90)\d0)\b",
)
APPLE = Vendor("Apple", "0x106b", r"apple|\bi?mac|\bm[1-9](?!\d)")
INTEL = Vendor("Intel", "0x8086", r"intel|\barc\b|\biris\b|\b[ab][357][1578]0\b")
VENDORS = (AMD, APPLE, INTEL)


def by_name(name: str) -> Vendor | None:
    if re.search("nvidia|geforce|quadro|tesla|[rg]tx", name, re.IGNORECASE):
        return None
    return next((each for each in VENDORS if re.search(each.names, name, re.IGNORECASE)), None)


def displays(root: Path, vendor: str) -> list[Path]:
    return [
        device
        for device in root.glob("sys/bus/pci/devices/*")
        if read_text(device / "vendor") == vendor and read_text(device / "class").startswith("0x03")
    ]
