"""A plan as a llama-server command."""

import os
from typing import Any

from pintpot.errors import SettingsError
from pintpot.hub.names import is_hub_file
from pintpot.loader import resolve_model
from pintpot.migrate.command_line import Lines, flags_for
from pintpot.options.declared import FitOptions
from pintpot.plan.resolve import Plan

_UNSUPPORTED = (
    "allowed_hosts", "cors_origins", "max_queue", "gpu_memory_utilization", "expert_cache",
    "slot_save_path", "cache_disk", "k_cache_hadamard", "v_cache_hadamard",
    "allowed_media_domains", "media_allow_private_urls",
)  # fmt: skip
_NEAREST_KV_TYPES = {"fp8": "q8_0", "turbo8": "q8_0"} | {f"turbo{n}": "q4_0" for n in (2, 3, 4)}
_DRAFTERS = {"mtp": "draft-mtp", "ngram": "ngram-mod", "none": "none"}


def command(
    settings: dict[str, Any], plan: Plan, asked: FitOptions, notes: list[str]
) -> tuple[Lines, list[str]]:
    """Also returns the keys that it has no flag for. Changes `settings`, and adds to `notes`."""
    model = settings.pop("model")
    is_local = model == "demo" or os.path.isabs(model)
    if is_local and os.path.isdir(model := str(resolve_model(model))):
        raise SettingsError(f"llama.cpp reads only GGUF files, and {model} holds safetensors.")
    if settings.pop("device") in ("cuda", "vulkan"):
        settings["n_cpu_moe"] = asked.n_cpu_moe or plan.fit.cpu_moe_without_cache
        notes.append("llama.cpp's own buffers differ. If it runs out of VRAM, raise --n-cpu-moe.")
    elif asked.device in ("auto", "cuda", "vulkan"):  # it may drive a GPU that pintpot cannot
        placement = {key: getattr(asked, key) for key in ("n_gpu_layers", "n_cpu_moe")}
        settings = {key: x for key, x in (settings | placement).items() if x is not None}
    if asked.expert_cache is None:
        settings.pop("expert_cache", None)
    for ours in sorted({settings["cache_type_k"], settings["cache_type_v"]}):
        if nearest := _NEAREST_KV_TYPES.get(ours):
            notes.append(f"llama.cpp has no {ours}. It gets {nearest}, which is larger.")
    source = ["--model", model] if is_local else ["--hf-repo", model.rpartition(".co/")[2]]
    left_out = [key for key in settings if key in _UNSUPPORTED]
    return [["llama-server"], source, *llama_flags(settings)], left_out


def llama_flags(settings: dict[str, Any]) -> Lines:
    kept = {key: value for key, value in settings.items() if key not in _UNSUPPORTED}
    for key in ("cache_type_k", "cache_type_v"):
        kept[key] = _NEAREST_KV_TYPES.get(kept[key], kept[key])
    if "spec_type" in kept:
        kept["spec_type"] = _DRAFTERS[kept["spec_type"]]
    if "preserve_thinking" in kept:
        switch = {"preserve_thinking": kept.pop("preserve_thinking")}
        kept["chat_template_kwargs"] = {**kept.get("chat_template_kwargs", {}), **switch}
    if kept["ubatch_size"] > 2048:  # its default -b, which would cap it
        kept.setdefault("batch_size", kept["ubatch_size"])
    encoder = kept.pop("mmproj") if is_hub_file(kept.get("mmproj", "")) else None
    flags = [words if words[1:] else words[0].split("=", 1) for words in flags_for(kept)]
    if encoder:  # its --mmproj takes only a path
        repo, _, name = encoder.partition(":")
        flags.append(["--mmproj-url", f"https://huggingface.co/{repo}/resolve/main/{name}"])
    # Without --kv-unified it would divide the context among the slots.
    return [*flags, ["--kv-unified"], ["--flash-attn", "on"], ["--jinja"]]
