"""The parts of a plan, one for each component. Nothing in them is left to choose."""

import sys
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from pintpot.core.placement import Placement
from pintpot.core.step import SHORT_SPAN, Capacity

MAX_DRAFTS = SHORT_SPAN - 1
"""With the token before them they make a short span, which rounds as single tokens do."""


@dataclass(frozen=True)
class WeightsConfig:
    """How the weights are brought into memory."""

    mmap: bool
    mlock: bool
    resident: bool  # RAM can keep them beside a full cache
    preload: bool  # it can while the cache is empty, at least
    mtp: bool  # load the MTP layer
    repack_routers: bool  # to BF16, where that loses nothing
    repack_iq3_s: bool
    copy_head: bool  # at three bits a weight, to find the tokens that are worth scoring
    hyperparameters: Mapping[str, Any]  # RoPE's, laid over the file's


@dataclass(frozen=True)
class BackendConfig:
    device: str  # never "auto"
    threads: int
    capacity: Capacity
    placement: Placement


@dataclass(frozen=True)
class SpeculationConfig:
    """`auto` drafts only what pays. A named proposer drafts all it can, whatever that costs."""

    kind: str = "none"  # or auto, ngram, mtp
    min_drafts: int = 1  # a shorter draft is dropped
    max_drafts: int = 0  # for one request in one step

    @classmethod
    def of(cls, kind: str, n_max: int | None = None, n_min: int = 0) -> "SpeculationConfig":
        least = max(1, min(n_min, MAX_DRAFTS))
        if n_max is None:
            n_max = max(3, least) if kind == "mtp" else MAX_DRAFTS
        return cls(kind, least, 0 if kind == "none" else min(n_max, MAX_DRAFTS))


@dataclass(frozen=True)
class EngineConfig:
    ctx_size: int
    parallel: int
    ubatch_size: int
    _: KW_ONLY
    max_queue: int = sys.maxsize
    context_shift: bool = False
    keep: int = 0  # as --keep
    cache_ram_bytes: int = 0
    speculation: SpeculationConfig = SpeculationConfig()


@dataclass(frozen=True)
class DiskCacheConfig:
    folder: str  # empty: nothing is kept on disk
    limit_bytes: int
    kv_flags: str  # those that chose the KV types: a restart with the same ones keeps the types


@dataclass(frozen=True)
class VisionConfig:
    enabled: bool
    on_gpu: bool  # the last one of the placement
    min_tokens: int
    max_tokens: int


@dataclass(frozen=True)
class MediaConfig:
    """Where a request's images may come from."""

    folder: str  # empty: no local files
    hosts: tuple[str, ...]
    allow_private: bool


@dataclass(frozen=True)
class ChatConfig:
    """Defaults, which a request's own choices override."""

    template_file: str  # empty: the model's own template
    template_kwargs: Mapping[str, Any]
    reasoning_budget: int  # -1: no limit
    reasoning_format: str
