"""GPUs by name, for planning a machine that one does not own yet."""

import difflib
import re
from collections.abc import Sequence
from typing import NamedTuple

from pintpot.core.placement import Gpu
from pintpot.core.units import GIB, amount
from pintpot.errors import SettingsError
from pintpot.options.checks import MAX_GPUS
from pintpot.plan.hardware import vendors


class GpuSpec(NamedTuple):
    name: str
    gib: int
    gb_per_second: int  # rated
    capability: int  # 0 for another maker's than NVIDIA, which Vulkan drives
    multiprocessors: int
    unified: bool = False


# Where a name comes in two sizes, the first is what the bare name means.
SPECS = (
    GpuSpec("RTX 3050", 8, 224, 86, 20),
    GpuSpec("RTX 3060", 12, 360, 86, 28),
    GpuSpec("RTX 3060", 8, 240, 86, 28),
    GpuSpec("RTX 3060 Laptop", 6, 336, 86, 30),
    GpuSpec("RTX 3060 Ti", 8, 448, 86, 38),
    GpuSpec("RTX 3070", 8, 448, 86, 46),
    GpuSpec("RTX 3070 Laptop", 8, 448, 86, 40),
    GpuSpec("RTX 3070 Ti", 8, 608, 86, 48),
    GpuSpec("RTX 3080", 10, 760, 86, 68),
    GpuSpec("RTX 3080", 12, 912, 86, 70),
    GpuSpec("RTX 3080 Ti", 12, 912, 86, 80),
    GpuSpec("RTX 3090", 24, 936, 86, 82),
    GpuSpec("RTX 3090 Ti", 24, 1008, 86, 84),
    GpuSpec("RTX 4050 Laptop", 6, 192, 89, 20),
    GpuSpec("RTX 4060", 8, 272, 89, 24),
    GpuSpec("RTX 4060 Laptop", 8, 256, 89, 24),
    GpuSpec("RTX 4060 Ti", 8, 288, 89, 34),
    GpuSpec("RTX 4060 Ti", 16, 288, 89, 34),
    GpuSpec("RTX 4070", 12, 504, 89, 46),
    GpuSpec("RTX 4070 Laptop", 8, 256, 89, 36),
    GpuSpec("RTX 4070 Super", 12, 504, 89, 56),
    GpuSpec("RTX 4070 Ti", 12, 504, 89, 60),
    GpuSpec("RTX 4070 Ti Super", 16, 672, 89, 66),
    GpuSpec("RTX 4080", 16, 717, 89, 76),
    GpuSpec("RTX 4080 Laptop", 12, 432, 89, 58),
    GpuSpec("RTX 4080 Super", 16, 736, 89, 80),
    GpuSpec("RTX 4090", 24, 1008, 89, 128),
    GpuSpec("RTX 4090 Laptop", 16, 576, 89, 76),
    GpuSpec("RTX 5060", 8, 448, 120, 30),
    GpuSpec("RTX 5060 Laptop", 8, 384, 120, 26),
    GpuSpec("RTX 5060 Ti", 16, 448, 120, 36),
    GpuSpec("RTX 5060 Ti", 8, 448, 120, 36),
    GpuSpec("RTX 5070", 12, 672, 120, 48),
    GpuSpec("RTX 5070 Laptop", 8, 384, 120, 36),
    GpuSpec("RTX 5070 Ti", 16, 896, 120, 70),
    GpuSpec("RTX 5080", 16, 960, 120, 84),
    GpuSpec("RTX 5090", 32, 1792, 120, 170),
    GpuSpec("RTX 5090 Laptop", 24, 896, 120, 82),
    GpuSpec("RTX A4000", 16, 448, 86, 48),
    GpuSpec("RTX A5000", 24, 768, 86, 64),
    GpuSpec("RTX A6000", 48, 768, 86, 84),
    GpuSpec("RTX 6000 Ada", 48, 960, 89, 142),
    GpuSpec("RTX PRO 6000", 96, 1792, 120, 188),
    GpuSpec("A10", 24, 600, 86, 72),
    GpuSpec("L4", 24, 300, 89, 58),
    GpuSpec("L40S", 48, 864, 89, 142),
    GpuSpec("A100", 80, 2039, 80, 108),
    GpuSpec("A100", 40, 1555, 80, 108),
    GpuSpec("H100", 80, 3350, 90, 132),
    GpuSpec("H200", 140, 4800, 90, 132),
    GpuSpec("GB10", 119, 273, 121, 48, unified=True),  # what its system leaves of 128 GB
    GpuSpec("DGX Spark", 119, 273, 121, 48, unified=True),
    GpuSpec("GTX 1080 Ti", 11, 484, 61, 28),
    GpuSpec("P40", 24, 346, 61, 30),
    GpuSpec("V100", 32, 900, 70, 80),
    GpuSpec("T4", 16, 320, 75, 40),
    GpuSpec("RTX 2060", 6, 336, 75, 30),
    GpuSpec("RTX 2080 Ti", 11, 616, 75, 68),
    GpuSpec("Radeon 680M", 32, 77, 0, 12, unified=True),
    GpuSpec("Radeon 780M", 32, 90, 0, 12, unified=True),
    GpuSpec("Radeon 890M", 32, 120, 0, 16, unified=True),
    GpuSpec("Radeon 8060S", 128, 256, 0, 40, unified=True),
    GpuSpec("Strix Halo", 128, 256, 0, 40, unified=True),
    GpuSpec("RX 6600", 8, 224, 0, 28),
    GpuSpec("RX 6700 XT", 12, 384, 0, 40),
    GpuSpec("RX 6800 XT", 16, 512, 0, 72),
    GpuSpec("RX 7600", 8, 288, 0, 32),
    GpuSpec("RX 7600 XT", 16, 288, 0, 32),
    GpuSpec("RX 7700 XT", 12, 432, 0, 54),
    GpuSpec("RX 7800 XT", 16, 624, 0, 60),
    GpuSpec("RX 7900 GRE", 16, 576, 0, 80),
    GpuSpec("RX 7900 XT", 20, 800, 0, 84),
    GpuSpec("RX 7900 XTX", 24, 960, 0, 96),
    GpuSpec("RX 9060 XT", 16, 320, 0, 32),
    GpuSpec("RX 9070", 16, 640, 0, 56),
    GpuSpec("RX 9070 XT", 16, 640, 0, 64),
    GpuSpec("Arc A750", 8, 512, 0, 28),
    GpuSpec("Arc A770", 16, 560, 0, 32),
    GpuSpec("Arc B570", 10, 380, 0, 18),
    GpuSpec("Arc B580", 12, 456, 0, 20),
    GpuSpec("Apple M1", 16, 68, 0, 8, unified=True),
    GpuSpec("Apple M1 Pro", 32, 200, 0, 16, unified=True),
    GpuSpec("Apple M1 Max", 64, 400, 0, 32, unified=True),
    GpuSpec("Apple M1 Ultra", 128, 800, 0, 64, unified=True),
    GpuSpec("Apple M2", 24, 100, 0, 10, unified=True),
    GpuSpec("Apple M2 Pro", 32, 200, 0, 19, unified=True),
    GpuSpec("Apple M2 Max", 64, 400, 0, 38, unified=True),
    GpuSpec("Apple M2 Ultra", 128, 800, 0, 76, unified=True),
    GpuSpec("Apple M3", 24, 100, 0, 10, unified=True),
    GpuSpec("Apple M3 Pro", 36, 150, 0, 18, unified=True),
    GpuSpec("Apple M3 Max", 64, 400, 0, 40, unified=True),
    GpuSpec("Apple M3 Ultra", 96, 819, 0, 60, unified=True),
    GpuSpec("Apple M4", 32, 120, 0, 10, unified=True),
    GpuSpec("Apple M4 Pro", 48, 273, 0, 20, unified=True),
    GpuSpec("Apple M4 Max", 64, 546, 0, 40, unified=True),
)
_TYPICAL = ("RTX 4060", "RTX 3060", "RTX 4070 Ti Super", "RTX 3090", "RTX 5090", "RTX A6000")
# Rated float16 products a second on one multiprocessor's tensor cores, by compute capability.
# Other makers' rate is the one that gives llama.cpp's published prefill on a 780M and a Strix Halo.
_TENSOR_RATES = {0: 280e9, 80: 1440e9, 86: 435e9, 89: 645e9, 90: 3750e9, 120: 615e9}
_FILLER = (
    r"\(.*?\)|nvidia|geforce|tesla|[rg]tx|gpu|generation|hbm3e?"
    "|amd|radeon|rx|intel|arc|apple|graphics|[^a-z0-9]"
)


def look_up(name: str) -> GpuSpec | None:
    """By what people and the driver call it: "3090", "NVIDIA GeForce RTX 4060 Ti 16GB"."""
    size = re.search(r"\b(\d{1,3}) ?gi?b?\b", name, re.IGNORECASE)
    key = _key(name.replace(size[0], "") if size else name)
    found = [spec for spec in SPECS if _key(spec.name) == key]
    found = [spec for spec in found if spec.capability or vendors.by_name(name)]  # not Tesla M4
    if found and size:
        sized = next((spec for spec in found if spec.gib == int(size[1])), found[0])
        return sized._replace(gib=int(size[1]))
    return found[0] if found else None


def spec_of(gpu: Gpu) -> GpuSpec:
    """Of the cards with its name, the nearest in size. For an unknown name, a typical card."""
    if not (named := look_up(gpu.name)):
        return typical(gpu.total_bytes)
    alike = [spec for spec in SPECS if spec.name == named.name]
    return min(alike, key=lambda spec: abs(spec.gib * GIB - gpu.total_bytes))


def typical(size: int) -> GpuSpec:
    """A common GPU of about this size."""
    specs = [spec for name in _TYPICAL if (spec := look_up(name))]
    return min(specs, key=lambda spec: abs(spec.gib * GIB - size))


def tensor_rate(gpu: Gpu) -> float:
    nearest = min(_TENSOR_RATES, key=lambda capability: abs(capability - gpu.capability))
    return gpu.multiprocessors * _TENSOR_RATES[nearest]


def imagine(names: Sequence[str], sizes: Sequence[int]) -> list[Gpu]:
    """GPUs for --gpu and --vram. Given both, a single value of either goes with every GPU."""
    specs = [spec for name in names for spec in _named(name)]
    count = max(len(specs), len(sizes))
    if count > MAX_GPUS:
        raise SettingsError(f"--gpu names {count} GPUs, and the most is {MAX_GPUS}.")
    if not {len(specs), len(sizes)} <= {0, 1, count}:
        raise SettingsError(
            f"--gpu names {len(specs)} GPUs and --vram gives {len(sizes)} sizes. "
            "Give as many of each, or just one of either."
        )
    gpus = []
    for index in range(count):
        spec = specs[index % len(specs)] if specs else typical(sizes[index])
        size = sizes[index % len(sizes)] if sizes else spec.gib * GIB
        name = spec.name if specs else f"{amount(size).replace('.0', '')} GPU"
        facts = spec.capability, spec.multiprocessors, spec.unified
        gpus.append(Gpu(index, name, size, size, *facts, api="cuda" if facts[0] else "vulkan"))
    return gpus if any(gpu.total_bytes for gpu in gpus) else []


def _named(text: str) -> list[GpuSpec]:
    several = re.fullmatch(r"\s*([1-9]\d?) ?[x\u00d7*] ?(.+)", str(text), re.IGNORECASE | re.DOTALL)
    count, name = (int(several[1]), several[2]) if several else (1, str(text))
    if spec := look_up(name):
        return [spec] * count
    known = {_key(spec.name): spec.name for spec in SPECS}
    close = difflib.get_close_matches(_key(name[:60]), known, 1)
    guess = f" Did you mean {known[close[0]]!r}?" if close else ""
    if vendor := vendors.by_name(name):
        raise SettingsError(
            f"--gpu knows no {vendor.name} GPU called {name.strip()[:60]!r}.{guess} For another "
            "card, give its size, as in --vram 16GiB --device vulkan."
        )
    raise SettingsError(
        f"--gpu knows no NVIDIA GPU called {name.strip()[:60]!r}.{guess} "
        "For another NVIDIA GPU, give its size, as in --vram 16GiB."
    )


def _key(name: str) -> str:
    plain = re.sub(_FILLER, "", name.lower())
    return plain.replace("mobile", "laptop")
