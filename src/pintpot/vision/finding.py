"""Which vision tower goes with a model."""

import os
from dataclasses import dataclass
from pathlib import Path

from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.tower_file import open_folder_tower, open_mmproj
from pintpot.models.vision import VisionModel, load_vision

SIGHTED = ("qwen35", "qwen35moe")


@dataclass(frozen=True)
class Finding:
    model: VisionModel | None
    warnings: tuple[str, ...] = ()


def find_tower(
    name: str,
    checkpoint: Checkpoint,
    mmproj: str | None = None,
    *,
    download: bool = True,
    mapped: bool = True,
) -> Finding:
    """The tower for `checkpoint`, which -m `name` gave."""
    if mmproj:
        return Finding(load_vision(open_mmproj(Path(os.path.expanduser(mmproj)))))
    if checkpoint.architecture not in SIGHTED or not checkpoint.path.exists():
        return Finding(None)
    if checkpoint.path.is_dir():
        tower = open_folder_tower(checkpoint.path)
    else:
        tower = next(map(open_mmproj, checkpoint.path.parent.glob("*mmproj*.gguf")), None)
    return Finding(tower and load_vision(tower))
