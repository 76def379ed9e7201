"""What holds a model back under WSL2: its shares of RAM and VRAM, pinning, and Windows' drives."""

import re
from dataclasses import replace
from pathlib import Path

from pintpot.core.placement import Gpu
from pintpot.core.units import GIB, MIB

# Both are estimates from users' reports. Past its share of VRAM, Windows moves memory to RAM.
PINNABLE_BYTES = 768 * MIB
LEAST_VRAM_KEPT, VRAM_SHARE_KEPT = GIB, 0.05

MEMORY_ADVICE = (
    "WSL2 gets half of Windows' RAM by default. To give it more, put a line such as memory=28GB "
    "under [wsl2] in %UserProfile%\\.wslconfig, and run `wsl --shutdown`."
)
DRIVES_ADVICE = (
    "WSL2 reads Windows' drives, such as /mnt/c, many times more slowly than its own disk. Keep "
    "models in a Linux folder, such as ~/models."
)
PINNING_WARNING = (
    "WSL2 can page-lock too little RAM for the experts, so long prompts are read more slowly than "
    "under Linux itself."
)


def limited(gpu: Gpu) -> Gpu:
    """What Windows lets a program have of it."""
    kept = max(LEAST_VRAM_KEPT, int(gpu.total_bytes * VRAM_SHARE_KEPT))
    free = max(0, min(gpu.free_bytes, gpu.total_bytes - kept))
    return replace(gpu, free_bytes=free, pinnable_bytes=PINNABLE_BYTES)


def drive_warnings(model: Path | None) -> list[str]:
    is_here = model and (model.is_absolute() or model.exists())  # or else it is still on the hub
    if model and is_here and re.match(r"/mnt/[a-z]/", model.resolve().as_posix()):
        return [f"{model} is on a Windows drive. {DRIVES_ADVICE}"]
    return []
