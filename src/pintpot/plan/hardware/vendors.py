"""GPUs that are not NVIDIA's: how to know one, and what its owner can do."""

import re
from typing import NamedTuple


class Vendor(NamedTuple):
    name: str
    pci_id: str
    names: str  # a pattern for what people call its GPUs
    other_route: str  # llama.cpp's

    @property
    def advice(self) -> str:
        return (
            f"pintpot does not drive {self.name}'s GPUs yet, so it uses the CPU of such a machine. "
            f"llama.cpp can use the GPU, through {self.other_route}."
        )


AMD = Vendor(
    "AMD",
    "0x1002",
    r"amd|radeon|ryzen|instinct|strix halo|vega|\b(rx|mi|w|r) ?\d{2,4}|\d ?(xtx?|gre)\b"
    r"|\b(\d[1-9]0m|80\d0s)\b",
    "Vulkan or ROCm",
)
APPLE = Vendor("Apple", "0x106b", r"apple|\bi?mac|\bm[1-9](?!\d)", "Metal")
INTEL = Vendor("Intel", "0x8086", r"intel|\barc\b|\biris\b|\b[ab][357][1578]0\b", "Vulkan or SYCL")
VENDORS = (AMD, APPLE, INTEL)


def by_name(name: str) -> Vendor | None:
    if re.search("nvidia|geforce|quadro|tesla|[rg]tx", name, re.IGNORECASE):
        return None
    return next((each for each in VENDORS if re.search(each.names, name, re.IGNORECASE)), None)
