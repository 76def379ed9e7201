"""The checks on settings that need no model, so they can run before a download."""

import math
from collections.abc import Sequence
from numbers import Real

from pintpot.core.kv_codecs import CODECS
from pintpot.errors import SettingsError
from pintpot.settings import MAX_IMAGE_TOKENS, Settings

DEVICES = ("auto", "cpu", "cuda", "interpret", "reference")
MAX_GPUS = 16


def validate(settings: Settings) -> None:
    """Raises SettingsError, naming the flag."""
    _one_of("--device", settings.device, DEVICES)
    for flag, codec in (("k (-ctk)", settings.cache_type_k), ("v (-ctv)", settings.cache_type_v)):
        if codec is not None:
            _one_of(f"--cache-type-{flag}", codec, tuple(CODECS))
    _one_of("--split-mode (-sm)", settings.split_mode, ("layer", "none"))
    _one_of("--prefer", settings.prefer, ("context", "quality", "speed"))
    _one_of("--reasoning", settings.reasoning, ("auto", "on", "off"))
    formats = ("auto", "none", "deepseek", "deepseek-legacy")
    _one_of("--reasoning-format", settings.reasoning_format, formats)

    _between("--ctx-size (-c)", settings.ctx_size, 2, 2**24)
    _between("--threads (-t)", settings.threads, 1, 1024)
    _between("--parallel (-np)", settings.parallel, 1, 256)
    _between("--ubatch-size (-ub)", settings.ubatch_size, 1, 65536)
    _between("--batch-size (-b)", settings.batch_size, 1, 2**31)
    _between("--cache-ram", settings.cache_ram, 0, 2**24)
    _between("--cache-disk", settings.cache_disk, 0, 2**31)
    _between("--n-gpu-layers (-ngl)", settings.n_gpu_layers, 0, 2**31)
    _between("--n-cpu-moe", settings.n_cpu_moe, 0, 2**31)
    _between("--main-gpu (-mg)", settings.main_gpu, 0, MAX_GPUS - 1)
    _between("--expert-cache", settings.expert_cache, 0, 2**24)
    _size("--ram", settings.ram, 1)
    _between("--max-queue", settings.max_queue, 0, 2**20)
    _between("--keep", settings.keep, -1, 2**24)
    _between("--reasoning-budget", settings.reasoning_budget, -1, 2**31)
    _check_gpus(settings)
    _check_speculation(settings)
    _check_rope(settings)
    _check_images(settings)


def _check_speculation(settings: Settings) -> None:
    _one_of("--spec-type", settings.spec_type, ("auto", "none", "ngram", "mtp"))
    _between("--spec-draft-n-max", settings.spec_draft_n_max, 0, 2**20)
    _between("--spec-draft-n-min", settings.spec_draft_n_min, 0, 2**20)


def _check_rope(settings: Settings) -> None:
    if settings.rope_scaling is not None:
        _one_of("--rope-scaling", settings.rope_scaling, ("none", "linear", "yarn"))
    _between("--yarn-orig-ctx", settings.yarn_orig_ctx, 2, 2**24)
    for flag, value, least, most in (
        ("--rope-scale", settings.rope_scale, 1, 1024),
        ("--rope-freq-base", settings.rope_freq_base, 2, 1e12),
        ("--yarn-ext-factor", settings.yarn_ext_factor, 0, 1),
        ("--yarn-attn-factor", settings.yarn_attn_factor, 0.01, 100),
        ("--yarn-beta-slow", settings.yarn_beta_slow, 0.001, 1e6),
        ("--yarn-beta-fast", settings.yarn_beta_fast, 0.001, 1e6),
    ):
        if value is not None and not _is_between(value, least, most):
            raise SettingsError(f"{flag} must be between {least:g} and {most:g}, not {value!r}.")


def _check_images(settings: Settings) -> None:
    least, most = settings.image_min_tokens, settings.image_max_tokens
    _between("--image-min-tokens", least, 1, MAX_IMAGE_TOKENS)
    _between("--image-max-tokens", most, 1, MAX_IMAGE_TOKENS)
    if least and most and least > most:
        raise SettingsError(f"--image-min-tokens {least} is more than --image-max-tokens {most}.")
    hosts = settings.allowed_media_domains
    if not isinstance(hosts, list | tuple) or any("/" in str(host) for host in hosts):
        raise SettingsError(
            "--allowed-media-domains takes a list of host names, such as images.example.com, "
            f"not {hosts!r:.60}."
        )


def _check_gpus(settings: Settings) -> None:
    lists = {
        "--vram": settings.vram,
        "--gpu": settings.gpu,
        "--tensor-split": settings.tensor_split,
    }
    for flag, values in lists.items():
        listed = isinstance(values, list | tuple) and 1 <= len(values) <= MAX_GPUS
        if values is not None and not listed:
            raise SettingsError(
                f"{flag} takes a list of 1 to {MAX_GPUS} values, one for each GPU, "
                f"not {values!r:.60}."
            )
    for size in settings.vram or ():
        _size("--vram", size, 0)
    split = settings.tensor_split
    if split and not (all(_is_between(share, 0, 1e12) for share in split) and any(split)):
        raise SettingsError(
            "--tensor-split (-ts) takes each GPU's share, such as 3,2. None may be negative, and "
            f"one must be above 0, so {','.join(map(str, split))} will not do."
        )
    share = settings.gpu_memory_utilization
    if share is not None and not _is_between(share, math.ulp(0), 1):
        raise SettingsError(f"--gpu-memory-utilization must be above 0 and at most 1, not {share}.")


def _is_between(value: object, least: float, most: float) -> bool:
    return isinstance(value, Real) and least <= float(value) <= most


def _one_of(flag: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise SettingsError(f"{flag} must be one of {', '.join(choices)}, not {value!r}.")


def _size(flag: str, size: int | None, least: int) -> None:
    if isinstance(size, int) and not least <= size <= 2**50:
        raise SettingsError(f"{flag} must be a memory's size, such as 24GiB, not {size:,} bytes.")
    _between(flag, size, least, 2**50)


def _between(flag: str, value: int | None, least: int, most: int) -> None:
    if not isinstance(value, int | None):
        raise SettingsError(f"{flag} must be a whole number, not {value!r}.")
    if value is not None and not least <= value <= most:
        raise SettingsError(f"{flag} must be between {least} and {most}, not {value}.")
