"""The vision encoder, as the planner sees it."""

import functools
import os
from collections.abc import Callable
from typing import NamedTuple

from pintpot import vision
from pintpot.core.placement import Gpu
from pintpot.core.units import MIB, amount
from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.hub.names import is_hub_file
from pintpot.options.declared import Options, VisionOptions

USUAL_ENCODER_BYTES = 902_822_528  # Qwen3.6's mmproj-BF16.gguf
KEPT_EMBEDDINGS_BYTES = 64 * MIB  # of recent images, by the engine


class VisionMemory(NamedTuple):
    """Bytes, with the largest image."""

    ram: int
    vram: int = 0
    ram_per_request: int = 0
    image_tokens: int = 0  # unknown if the encoder's file could not be read


VisionPeak = Callable[[Gpu | None], VisionMemory]
"""On this GPU, or on the CPU."""


class VisionReserve(NamedTuple):
    peak: VisionPeak | None  # None: there is no encoder
    warnings: tuple[str, ...] = ()
    file: str | None = None  # if it is one of its own, on this machine


def find(options: Options, checkpoint: Checkpoint, download: bool) -> vision.FoundEncoder:
    if options.vision.no_mmproj:
        return vision.FoundEncoder(None)
    if _is_missing(options.vision.mmproj):
        warning = f"--mmproj: there is no file at {options.vision.mmproj}, so images are not read."
        return vision.FoundEncoder(None, (warning,))
    return vision.find_encoder(
        options.model, checkpoint, options.vision.mmproj, download=download, mapped=options.fit.mmap
    )


def reserve(
    options: Options, found: vision.FoundEncoder, hidden: int, threads: int
) -> VisionReserve:
    if (encoder := found.model) is None:
        return VisionReserve(None, found.warnings)

    def peak(gpu: Gpu | None) -> VisionMemory:
        tokens = token_range(options.vision, bool(gpu))
        device = "cuda" if gpu else "reference" if options.fit.device == "reference" else "cpu"
        ram, vram = vision.measure_encoder(encoder, tokens, device, threads, gpu)
        embeddings = 4 * tokens.maximum * hidden
        return VisionMemory(
            ram.total + KEPT_EMBEDDINGS_BYTES, vram.total, embeddings, tokens.maximum
        )

    is_local = os.path.isfile(encoder.path) and os.path.exists(os.path.expanduser(options.model))
    return VisionReserve(
        functools.cache(peak), found.warnings, str(encoder.path) if is_local else None
    )


def reserve_from_headers(
    options: Options, checkpoint: Checkpoint, hidden: int, threads: int
) -> VisionReserve:
    """From headers alone. The plan may be for another machine, which has a file that this lacks."""
    name = os.path.expanduser(options.vision.mmproj or "")
    if _is_missing(name) and not options.vision.no_mmproj:
        problem, size = f"there is no file at {options.vision.mmproj}.", USUAL_ENCODER_BYTES
    else:
        try:
            return reserve(options, find(options, checkpoint, download=False), hidden, threads)
        except ModelError as error:
            if not os.path.isfile(name):
                raise
            problem, size = str(error), os.path.getsize(name)
    warning = f"--mmproj: {problem} Counting {amount(size)} for the encoder's weights alone."
    return VisionReserve(
        lambda gpu: VisionMemory(0, size) if gpu else VisionMemory(size), (warning,)
    )


def token_range(given: VisionOptions, on_gpu: bool) -> vision.TokenRange:
    return vision.token_range(given.image_min_tokens, given.image_max_tokens, on_gpu)


def _is_missing(name: str | None) -> bool:
    return bool(name and not is_hub_file(name) and not os.path.exists(os.path.expanduser(name)))
