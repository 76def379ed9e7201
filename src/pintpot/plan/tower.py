"""The vision tower, as the planner sees it."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from pintpot import vision
from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.placement import Card
from pintpot.plan.units import MIB, amount
from pintpot.settings import Settings, names_a_hub_file

USUAL_TOWER_BYTES = 902_822_528  # Qwen3.6's mmproj-BF16.gguf
KEPT_EMBEDDINGS_BYTES = 64 * MIB  # of recent images, by the engine


class Peak(NamedTuple):
    """Bytes, with the largest image."""

    ram: int
    vram: int = 0
    ram_per_request: int = 0
    image_tokens: int = 0  # unknown if the tower's file could not be read


TowerPeak = Callable[[Card | None], Peak]
"""On this card, or on the CPU."""


class Reserve(NamedTuple):
    peak: TowerPeak | None  # None: there is no tower
    warnings: tuple[str, ...] = ()
    file: str | None = None  # if it is one of its own, on this machine


def find(settings: Settings, checkpoint: Checkpoint, download: bool) -> vision.Finding:
    if settings.no_mmproj:
        return vision.Finding(None)
    if _is_missing(settings.mmproj):
        warning = f"--mmproj: there is no file at {settings.mmproj}, so images are not read."
        return vision.Finding(None, (warning,))
    return vision.find_tower(
        settings.model, checkpoint, settings.mmproj, download=download, mapped=settings.mmap
    )


def reserve(settings: Settings, found: vision.Finding, hidden: int, threads: int) -> Reserve:
    if (tower := found.model) is None:
        return Reserve(None, found.warnings)

    def peak(card: Card | None) -> Peak:
        tokens = token_range(settings, card)
        device = "cuda" if card else "reference" if settings.device == "reference" else "cpu"
        ram, vram = vision.measure_tower(tower, tokens, device, threads, card)
        embeddings = 4 * tokens.most * hidden
        return Peak(ram.total + KEPT_EMBEDDINGS_BYTES, vram.total, embeddings, tokens.most)

    is_local = os.path.isfile(tower.path) and os.path.exists(os.path.expanduser(settings.model))
    return Reserve(functools.cache(peak), found.warnings, str(tower.path) if is_local else None)


def foresee(settings: Settings, checkpoint: Checkpoint, hidden: int, threads: int) -> Reserve:
    """From headers alone. The plan may be for another machine, which has a file that this lacks."""
    name = os.path.expanduser(settings.mmproj or "")
    if _is_missing(name) and not settings.no_mmproj:
        problem, size = f"there is no file at {settings.mmproj}.", USUAL_TOWER_BYTES
    else:
        try:
            return reserve(settings, find(settings, checkpoint, download=False), hidden, threads)
        except ModelError as error:
            if not os.path.isfile(name):
                raise
            problem, size = str(error), os.path.getsize(name)
    warning = f"--mmproj: {problem} Counting {amount(size)} for the tower's weights alone."
    return Reserve(lambda card: Peak(0, size) if card else Peak(size), (warning,))


def token_range(settings: Settings, card: Card | None) -> vision.TokenRange:
    return vision.token_range(settings.image_min_tokens, settings.image_max_tokens, bool(card))


def _is_missing(name: str | None) -> bool:
    return bool(
        name and not names_a_hub_file(name) and not os.path.exists(os.path.expanduser(name))
    )
