"""From settings back to the flags that give them."""

import json
from collections.abc import Mapping
from typing import Any

from pintpot.core.hub_names import names_a_hub_file
from pintpot.migrate.flags.table import BY_KEY, VLLM_NAMES
from pintpot.migrate.flags.translate import GENERATION_KEYS
from pintpot.migrate.flags.translate_features import PIXELS_PER_TOKEN, ROPE_KEYS
from pintpot.options import lookup, values
from pintpot.options.flags import OWN

_ORDER = list(dict.fromkeys([*(flag.key for flag in OWN), *BY_KEY]))
_NOT_IN_LLAMA = (
    "allowed_hosts", "cors_origins", "max_queue", "gpu_memory_utilization", "expert_cache",
    "slot_save_path", "cache_disk", "k_cache_hadamard", "v_cache_hadamard",
    "allowed_media_domains", "media_allow_private_urls",
)  # fmt: skip
LLAMA_KV_TYPES = {
    "fp8": "q8_0", "turbo8": "q8_0", "turbo4": "q4_0", "turbo3": "q4_0", "turbo2": "q4_0"
}  # fmt: skip
"""The nearest that llama.cpp has, for each type that it lacks."""
_LLAMA_DRAFTERS = {"mtp": "draft-mtp", "ngram": "ngram-mod", "none": "none"}
_VLLM_CHOOSES = ("device", "threads", "cache_ram", "n_gpu_layers", "batch_size", "expert_cache")
_VLLM_LEAST_BATCH = 4096  # it asserts that a batch holds a block, which is over 2,048 for Qwen3.6


def flags_for(settings: Mapping[str, Any]) -> list[list[str]]:
    """Each flag with its value, in the table's order."""
    return [words for key in _ORDER if key in settings for words in _flag(key, settings[key])]


def llama_flags(settings: Mapping[str, Any]) -> tuple[list[list[str]], list[str]]:
    """The same for llama-server, and the keys that it has no flag for."""
    kept = {key: value for key, value in settings.items() if key not in _NOT_IN_LLAMA}
    for key in ("cache_type_k", "cache_type_v"):
        kept[key] = LLAMA_KV_TYPES.get(kept[key], kept[key])
    if "spec_type" in kept:
        kept["spec_type"] = _LLAMA_DRAFTERS[kept["spec_type"]]
    if "preserve_thinking" in kept:
        switch = {"preserve_thinking": kept.pop("preserve_thinking")}
        kept["chat_template_kwargs"] = {**kept.get("chat_template_kwargs", {}), **switch}
    if kept["ubatch_size"] > 2048:  # its default -b, which would cap it
        kept.setdefault("batch_size", kept["ubatch_size"])
    encoder = kept.pop("mmproj") if names_a_hub_file(kept.get("mmproj", "")) else None
    flags = [words if words[1:] else words[0].split("=", 1) for words in flags_for(kept)]
    if encoder:  # its --mmproj takes only a path
        repo, _, name = encoder.partition(":")
        flags.append(["--mmproj-url", f"https://huggingface.co/{repo}/resolve/main/{name}"])
    # Without --kv-unified it would divide the context among the slots.
    always = [["--kv-unified"], ["--flash-attn", "on"], ["--jinja"]]
    return flags + always, [key for key in settings if key in _NOT_IN_LLAMA]


def vllm_flags(
    settings: Mapping[str, Any], parsers: tuple[str, str]
) -> tuple[list[list[str]], list[str]]:
    """The same for `vllm serve`. `parsers` are its names for those of reasoning and calls."""
    rest = {key: value for key, value in settings.items() if key not in _VLLM_CHOOSES}
    rest["batch_size"] = settings.get("batch_size", _VLLM_LEAST_BATCH)
    rest["batch_size"] = max(rest["batch_size"], rest.pop("ubatch_size"), _VLLM_LEAST_BATCH)
    kwargs = dict(rest.pop("chat_template_kwargs", {}))
    if "reasoning" in rest:
        kwargs["enable_thinking"] = rest.pop("reasoning") == "on"
    if "preserve_thinking" in rest:
        kwargs["preserve_thinking"] = rest.pop("preserve_thinking")
    rest |= {"chat_template_kwargs": kwargs} if kwargs else {}
    if "cors_origins" in rest:
        rest["cors_origins"] = json.dumps(rest["cors_origins"].split(","))
    if not rest.get("n_cpu_moe"):
        rest.pop("n_cpu_moe", None)

    flags = [["--api-key", *rest.pop("api_key").split(",")]] if "api_key" in rest else []
    if "allowed_media_domains" in rest:
        flags.append(["--allowed-media-domains", *rest.pop("allowed_media_domains")])
    flags += [[name, json.dumps(config)] for name, config in _vllm_configs(rest).items() if config]
    for key in (key for key in _ORDER if key in rest and key in VLLM_NAMES):
        flags += _flag(key, rest.pop(key), VLLM_NAMES[key])
    if {rest.pop("cache_type_k"), rest.pop("cache_type_v")} - {"f16", "bf16"}:
        flags.append(["--kv-cache-dtype", "fp8"])
    sampling = {name: rest.pop(key) for name, (key, _) in GENERATION_KEYS.items() if key in rest}
    if sampling:
        flags.append(["--override-generation-config", json.dumps(sampling)])
    if (gpus := sum(map(bool, rest.pop("tensor_split", ())))) > 1:
        divides_heads = gpus in (2, 4, 8)
        flags.append([f"--{'tensor' if divides_heads else 'pipeline'}-parallel-size", str(gpus)])
    flags.append(["--enable-prefix-caching"])
    if parsers[0]:
        flags.append(["--reasoning-parser", parsers[0]])
    if parsers[1]:
        flags += [["--tool-call-parser", parsers[1]], ["--enable-auto-tool-choice"]]
    return flags, list(rest)


def _vllm_configs(rest: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """What it takes as JSON. Those settings are taken out of `rest`."""
    drafts: dict[str, Any] = {}
    if (method := rest.pop("spec_type", "none")) != "none":
        drafts = {"method": method, "num_speculative_tokens": rest.pop("spec_draft_n_max", 3)}
    rope = {name: rest.pop(key) for name, (key, _) in ROPE_KEYS.items() if key in rest}
    if kind := rest.pop("rope_scaling", "linear" if "factor" in rope else None):
        rope["rope_type"] = "default" if kind == "none" else kind
    limits = (("min_pixels", "image_min_tokens"), ("max_pixels", "image_max_tokens"))
    pixels = {name: rest.pop(key) * PIXELS_PER_TOKEN for name, key in limits if key in rest}
    return {
        "--speculative-config": drafts,
        "--hf-overrides": rope and {"text_config": {"rope_parameters": rope}},
        "--mm-processor-kwargs": pixels,
    }


def _flag(key: str, value: Any, name: str = "") -> list[list[str]]:
    flag = BY_KEY[key]
    name = name or flag.long_name
    if isinstance(value, bool):
        as_named = value is not (flag.read is values.negated)
        other = f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"
        return [[name if as_named else other]]
    if key == "logit_bias":
        return [[name, token + ("-inf" if x is False else f"{x:+}")] for token, x in value.items()]
    if isinstance(value, Mapping):
        return [[name, json.dumps(dict(value))]]
    write = _size if key in ("vram", "ram") else _plain
    text = ",".join(map(write, value if isinstance(value, tuple) else [value]))
    return [[f"{name}={text}"] if lookup.looks_like_flag(text) else [name, text]]


def _plain(value: object) -> str:
    return repr(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _size(size: int) -> str:
    units = (("GiB", 2**30), ("MiB", 2**20), ("B", 1))
    return next(f"{size // unit}{name}" for name, unit in units if size % unit == 0)
