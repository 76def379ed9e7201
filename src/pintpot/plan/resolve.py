"""The finished plan: the options and the planner's choices, as one config for each component."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

from pintpot.core import config
from pintpot.core.units import MIB
from pintpot.options import Options
from pintpot.options.declared import ChatOptions, MediaOptions
from pintpot.plan.fit import Fit
from pintpot.plan.vision_memory import token_range

DEFAULT_CACHE_DISK = 32768  # MiB: a full context with a snapshot every 1,024 tokens, and to spare


@dataclass(frozen=True)
class Plan:
    model: str
    alias: str  # empty: the name in its file
    weights: config.WeightsConfig
    backend: config.BackendConfig
    engine: config.EngineConfig
    disk_cache: config.DiskCacheConfig
    vision: config.VisionConfig
    media: config.MediaConfig
    chat: config.ChatConfig
    # These two are only shown to people.
    fit: Fit
    flags: Mapping[str, Any]  # the value of each option that gives this plan again

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.fit.warnings

    def with_warnings(self, *warnings: str) -> Self:
        return replace(self, fit=replace(self.fit, warnings=warnings))

    def summary(self) -> dict[str, Any]:
        """What `pintpot plan --json` prints."""
        fit = self.fit
        ram, *gpus = fit.memories
        return {
            "settings": {k: list(x) if isinstance(x, tuple) else x for k, x in self.flags.items()},
            "memory": {
                "ram": ram.peak,
                "vram": [gpu.peak for gpu in gpus],
                "paged_out": fit.paged_out,
                "cache_growth": fit.cache_growth,
                "devices": [asdict(memory) | {"peak": memory.peak} for memory in fit.memories],
            },
            "reasons": [asdict(reason) for reason in fit.reasons],
            "predicted_speed": asdict(fit.speed) if fit.speed else None,
            "warnings": list(fit.warnings),
        }


def resolve(options: Options, fit: Fit, hyperparameters: Mapping[str, Any]) -> Plan:
    asked, layout = options.fit, fit.layout
    may_repack = fit.device == "cpu" and asked.repack is not False and not fit.paged_out
    tokens = token_range(options.vision, layout.encoder_on_gpu)
    return Plan(
        model=options.model,
        alias=options.alias or "",
        weights=config.WeightsConfig(
            mmap=asked.mmap,
            mlock=asked.mlock,
            resident=not fit.paged_out,
            preload=fit.weights_fit,
            mtp=fit.has_mtp,
            repack_routers=may_repack,
            repack_iq3_s=may_repack and fit.repacked,
            copy_head=fit.copies_head,
            hyperparameters=hyperparameters,
        ),
        backend=config.BackendConfig(fit.device, fit.threads, layout.capacity, fit.placement),
        engine=_engine_config(options, fit),
        disk_cache=disk_cache_config(options),
        vision=config.VisionConfig(
            fit.has_vision, layout.encoder_on_gpu, tokens.minimum, tokens.maximum
        ),
        media=media_config(options.media),
        chat=chat_config(options.chat),
        fit=fit,
        flags={**options.values(), **fit.choices},
    )


def _engine_config(options: Options, fit: Fit) -> config.EngineConfig:
    layout, requests, drafts = fit.layout, options.requests, options.speculation
    kind = "auto" if drafts.spec_type == "mtp" and not fit.has_mtp else drafts.spec_type
    speculation = config.SpeculationConfig.of(
        kind, drafts.spec_draft_n_max, drafts.spec_draft_n_min
    )
    return config.EngineConfig(
        layout.ctx_size,
        layout.parallel,
        layout.ubatch_size,
        max_queue=requests.max_queue,
        context_shift=requests.context_shift,
        keep=requests.keep,
        cache_ram_bytes=fit.cache_ram * MIB,
        speculation=speculation,
    )


def disk_cache_config(options: Options) -> config.DiskCacheConfig:
    disk, fit = options.disk_cache, options.fit
    kv_flags = [fit.ctx_size, fit.prefer, fit.cache_type_k, fit.cache_type_v]
    return config.DiskCacheConfig(
        str(disk.slot_save_path) if disk.enabled else "",
        (disk.cache_disk or DEFAULT_CACHE_DISK) * MIB,
        repr([*kv_flags, fit.k_cache_hadamard, fit.v_cache_hadamard]),
    )


def media_config(given: MediaOptions) -> config.MediaConfig:
    hosts = tuple(given.allowed_media_domains)
    return config.MediaConfig(given.media_path or "", hosts, given.media_allow_private_urls)


def chat_config(given: ChatOptions) -> config.ChatConfig:
    switches = {
        "enable_thinking": {"on": True, "off": False}.get(given.reasoning),
        "preserve_thinking": given.preserve_thinking,
    }
    kwargs = dict(given.chat_template_kwargs or {})
    kwargs |= {name: value for name, value in switches.items() if value is not None}
    budget = -1 if given.reasoning_budget is None else given.reasoning_budget
    return config.ChatConfig(given.chat_template_file or "", kwargs, budget, given.reasoning_format)
