"""How to load and run one model. Names follow llama-server's long flags."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

ALL_LAYERS = 999
"""For `n_gpu_layers` and `n_cpu_moe`: more than any model has."""

MAX_IMAGE_TOKENS = 16384  # the most that Qwen3.6 was made for


def names_a_hub_file(mmproj: str) -> bool:
    name = os.fspath(mmproj)  # `LLM` may be given a Path
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*:[\w./-]+", name) is not None


@dataclass(frozen=True)
class Settings:
    """None means that pintpot chooses. A plan's `settings` has the choices filled in."""

    model: str
    alias: str | None = None
    device: str = "auto"  # auto, cpu, cuda, or for checking: interpret (Triton's), reference
    ctx_size: int | None = None  # tokens that one request can use, from a pool that all share
    threads: int | None = None
    parallel: int | None = None  # requests that run at once
    ubatch_size: int | None = None  # prompt tokens read in one step
    cache_type_k: str | None = None
    cache_type_v: str | None = None
    cache_ram: int | None = None  # MiB, at most, for what the prefix cache moves out of the pool
    mmap: bool = True
    mlock: bool = False
    repack: bool | None = None  # on the CPU, copy weights into forms that it reads faster
    batch_size: int | None = None  # an upper limit on ubatch_size

    # Placement
    n_gpu_layers: int | None = None  # the output head counts as one, and goes first
    n_cpu_moe: int | None = None  # the first layers, whose routed experts stay in RAM
    tensor_split: tuple[float, ...] | None = None  # each GPU's share of the layers
    split_mode: str = "layer"  # or none: main_gpu alone
    main_gpu: int = 0
    expert_cache: int | None = None  # MiB of VRAM, over all GPUs, for experts that live in RAM
    mmproj: str | None = None  # the vision encoder's file; None: the model's own, if it has one
    no_mmproj_offload: bool = False

    # What to plan for
    prefer: str = "context"  # or quality, or speed
    vram: tuple[int, ...] | None = None  # bytes for each GPU: imagined, or a cap on a real one
    ram: int | None = None  # bytes: imagined, or a cap
    gpu: tuple[str, ...] | None = None  # names of imagined GPUs
    gpu_memory_utilization: float | None = None  # the most to take of each GPU's total

    # Requests
    max_queue: int = 64  # requests that may wait for their turn
    context_shift: bool = False
    keep: int = 0  # tokens at the start that a context shift keeps; -1: the whole prompt
    slot_save_path: str | None = None  # a folder for the prefix cache
    cache_disk: int | None = None  # MiB, at most, in that folder

    # Chat
    reasoning: str = "auto"  # or on, or off
    reasoning_budget: int | None = None  # tokens; None or -1: no limit
    reasoning_format: str = "auto"
    preserve_thinking: bool | None = None  # None: on
    chat_template_kwargs: Mapping[str, Any] | None = None
    chat_template_file: str | None = None

    # Whether a q type rotates before it stores. None: only a type that pintpot chooses may.
    k_cache_hadamard: bool | None = None
    v_cache_hadamard: bool | None = None

    # Speculation
    spec_type: str = "auto"  # or none, ngram, mtp
    spec_draft_n_max: int | None = None  # drafted tokens that one step checks, for one request
    spec_draft_n_min: int = 0  # a shorter draft is not checked
    spec_draft_model: str | None = None  # an MTP layer's own file; None: it is looked for

    # RoPE, over what the model's file says. A context past the model's own switches YaRN on.
    rope_scaling: str | None = None  # none, linear or yarn
    rope_scale: float | None = None  # how many times longer the context becomes
    rope_freq_base: float | None = None
    yarn_orig_ctx: int | None = None
    yarn_ext_factor: float | None = None
    yarn_attn_factor: float | None = None
    yarn_beta_slow: float | None = None
    yarn_beta_fast: float | None = None

    # Images
    no_mmproj: bool = False  # read no images, and keep no room for the encoder
    image_min_tokens: int | None = None  # a smaller image is scaled up
    image_max_tokens: int | None = None  # a larger one is scaled down
    media_path: str | None = None  # the folder that file:// URLs may name files in
    allowed_media_domains: tuple[str, ...] = ()  # hosts to fetch images from; "*": any public one
    media_allow_private_urls: bool = False  # loopback and private addresses too

    @property
    def may_use_mtp(self) -> bool:
        return self.spec_type in ("auto", "mtp") and self.spec_draft_n_max != 0
