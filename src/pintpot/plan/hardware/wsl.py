"""The two things that slow a model down under WSL2: its share of RAM, and Windows' drives."""

import re
from pathlib import Path

MEMORY_ADVICE = (
    "WSL2 gets half of Windows' RAM by default. To give it more, put a line such as memory=28GB "
    "under [wsl2] in %UserProfile%\\.wslconfig, and run `wsl --shutdown`."
)
DRIVES_ADVICE = (
    "WSL2 reads Windows' drives, such as /mnt/c, many times more slowly than its own disk. Keep "
    "models in a Linux folder, such as ~/models."
)


def drive_warnings(model: Path | None) -> list[str]:
    is_here = model and (model.is_absolute() or model.exists())  # or else it is still on the hub
    if model and is_here and re.match(r"/mnt/[a-z]/", model.resolve().as_posix()):
        return [f"{model} is on a Windows drive. {DRIVES_ADVICE}"]
    return []
