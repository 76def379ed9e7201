"""A plan as a `vllm serve` command."""

import json
import os
from typing import Any

from pintpot.chat.formats import format_of
from pintpot.errors import SettingsError
from pintpot.loader.resolve import read_headers
from pintpot.migrate.command_line import Lines, flags_for
from pintpot.migrate.flags.table import BY_KEY
from pintpot.migrate.flags.vllm import GENERATION_KEYS, HONOURED, PIXELS_PER_TOKEN, ROPE_KEYS

_NAMES = (
    {flag.key: flag.long_name for flag in HONOURED if flag.group != "speculation"}
    | {key: BY_KEY[key].long_name for key in ("host", "port", "seed", "gpu_memory_utilization")}
    | {"ssl_cert_file": "--ssl-certfile", "ssl_key_file": "--ssl-keyfile"}
    | {"no_mmproj": "--language-model-only", "media_path": "--allowed-local-media-path"}
)
_VLLM_CHOOSES = ("device", "threads", "cache_ram", "n_gpu_layers", "batch_size", "expert_cache")
_MIN_BATCH = 4096  # it asserts that a batch holds a block, which is over 2,048 for Qwen3.6


def command(settings: dict[str, Any], notes: list[str]) -> tuple[Lines, list[str]]:
    """Also returns the keys that it has no flag for. Adds to `notes`."""
    if "api_key_file" in settings:  # left out, it would leave the server open
        raise SettingsError(
            "vLLM has nothing like --api-key-file. Give --api-key, or leave both out and set "
            "VLLM_API_KEY where vLLM runs."
        )
    rest = {key: value for key, value in settings.items() if key not in _VLLM_CHOOSES}
    model = rest.pop("model")
    if model == "demo" or "gguf" in model.lower() or (":" in model and not os.path.isabs(model)):
        notes.append("warning: vLLM may not read this GGUF. Put a safetensors model in its place.")
    rest["batch_size"] = max(settings.get("batch_size", 0), rest.pop("ubatch_size"), _MIN_BATCH)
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
    flags += [[name, json.dumps(config)] for name, config in _json_flags(rest).items() if config]
    flags += flags_for({key: rest.pop(key) for key in _NAMES if key in rest}, _NAMES)
    if {rest.pop("cache_type_k"), rest.pop("cache_type_v")} - {"f16", "bf16"}:
        flags.append(["--kv-cache-dtype", "fp8"])
    sampling = {name: rest.pop(key) for name, key in GENERATION_KEYS.items() if key in rest}
    if sampling:
        flags.append(["--override-generation-config", json.dumps(sampling)])
    if (gpus := sum(map(bool, rest.pop("tensor_split", ())))) > 1:
        divides_heads = gpus in (2, 4, 8)
        flags.append([f"--{'tensor' if divides_heads else 'pipeline'}-parallel-size", str(gpus)])
    flags.append(["--enable-prefix-caching"])
    reasoning, tools = format_of(read_headers(model).chat_template).vllm_parsers
    flags += [["--reasoning-parser", reasoning]] if reasoning else []
    flags += [["--tool-call-parser", tools], ["--enable-auto-tool-choice"]] if tools else []
    return [["vllm", "serve", model], *flags], list(rest)


def _json_flags(rest: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The flags that take JSON. Their settings are taken out of `rest`."""
    drafts: dict[str, Any] = {}
    if (method := rest.pop("spec_type", "none")) != "none":
        drafts = {"method": method, "num_speculative_tokens": rest.pop("spec_draft_n_max", 3)}
    rope = {name: rest.pop(key) for name, key in ROPE_KEYS.items() if key in rest}
    if kind := rest.pop("rope_scaling", "linear" if "factor" in rope else None):
        rope["rope_type"] = "default" if kind == "none" else kind
    limits = (("min_pixels", "image_min_tokens"), ("max_pixels", "image_max_tokens"))
    pixels = {name: rest.pop(key) * PIXELS_PER_TOKEN for name, key in limits if key in rest}
    return {
        "--speculative-config": drafts,
        "--hf-overrides": rope and {"text_config": {"rope_parameters": rope}},
        "--mm-processor-kwargs": pixels,
    }
