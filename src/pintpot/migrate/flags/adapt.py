"""Turns settings written for any server into the nearest that pintpot can run."""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pintpot.core.kv_codecs import CODECS
from pintpot.hub.names import is_hub_file
from pintpot.migrate.flags import override_tensor
from pintpot.migrate.flags.table import BY_KEY
from pintpot.options.declared import FIELDS, MAX_IMAGE_TOKENS, Options
from pintpot.options.flag import NOT_NEEDED, UNSUPPORTED
from pintpot.options.values import ALL_LAYERS

# fmt: off
PATHS = (
    "mmproj", "media_path", "slot_save_path", "chat_template_file", "api_key_file", "download_dir",
    "ssl_cert_file", "ssl_key_file", "file", "system_prompt_file", "spec_draft_model",
)

KV_BITS = {
    "f32": 32, "f16": 16, "bf16": 16, "q8_0": 8.5, "q8_kv": 8.25, "turbo8": 8.125, "fp8": 8,
    "fp8_e4m3": 8, "fp8_e5m2": 8, "fp8_inc": 8, "fp8_per_token_head": 8, "int8_per_token_head": 8,
    "q6_0": 6.5, "q5_1": 6, "turboquant_k8v4": 6, "q5_0": 5.5, "q4_1": 5, "q4_0": 4.5,
    "iq4_nl": 4.5, "nvfp4": 4.5, "nvfp4_4over6": 4.5, "turbo4": 4.125, "int4_per_token_head": 4,
    "turboquant_4bit_nc": 4, "ultraquant_4bit": 4, "turboquant_k3v4_nc": 3.5, "octave_k3v4": 3.5,
    "turbo3_tcq": 3.25, "turbo3": 3.125, "turboquant_3bit_nc": 3, "octave_k3v3": 3,
    "octave_k3v3_compact": 3, "turbo2_tcq": 2.25, "turbo2": 2.125, "turbo1_tcq": 1.25,
}
"""About how many bits a number takes, in each KV type that some server has."""
# fmt: on

_KV_SPELLINGS = {
    "float16": "f16", "fp16": "f16", "bfloat16": "bf16", "float32": "f32", "fp8_e4m3": "fp8"
}  # fmt: skip
_HUB_VARIABLES = {"hf_token": "HF_TOKEN", "download_dir": "HF_HUB_CACHE"}
_CUDA_GPUS = re.compile(r"cuda:?\d{1,3}(, ?cuda:?\d{1,3})*")
_OTHER_DEVICES = re.compile(r"(musa|cann|rpc|blas)")
_THROUGH_VULKAN = re.compile(r"(vulkan.|metal|mtl|rocm|hip|sycl|opencl)")


@dataclass
class CommandSettings:
    values: dict[str, Any]  # with no key whose choice is left to pintpot
    notes: list[str]
    environ: dict[str, str]  # to set, for libraries that read nothing else

    @property
    def options(self) -> Options:
        return Options.of(**{key: x for key, x in self.values.items() if key in FIELDS})


def kv_type(written: str) -> str:
    return _KV_SPELLINGS.get(written, written)


def path_keys(values: Mapping[str, Any]) -> set[str]:
    """Those whose values are paths on this machine."""
    on_hub = {"mmproj"} if is_hub_file(values.get("mmproj", "")) else set()
    return (values.keys() & PATHS) - on_hub


def adapt(written: Mapping[str, Any], environ: Mapping[str, str]) -> CommandSettings:
    values = {key: value for key, value in written.items() if value not in BY_KEY[key].auto}
    values |= {key: os.path.expanduser(values[key]) for key in values.keys() & PATHS}
    exported = {"HF_HUB_OFFLINE": "1"} if values.pop("offline", False) else {}
    exported |= {name: values.pop(key) for key, name in _HUB_VARIABLES.items() if key in values}
    if "top_k" in values:
        values["top_k"] = max(values["top_k"], 0)
    visible_gpus = environ.get("CUDA_VISIBLE_DEVICES", "")
    # Each step changes `values`, and yields its notes.
    notes = [*_hub_file(values), *_cache_types(values), *_devices(values, visible_gpus, exported)]
    return CommandSettings(values, [*notes, *_experts(values), *_images(values)], exported)


def _hub_file(values: dict[str, Any]) -> Iterator[str]:
    if (file := values.pop("hf_file", None)) and "model" in values:
        if re.fullmatch(r"[\w.-]+/[\w.-]+(?<!\.gguf)(:.*)?", values["model"]):
            values["model"] = f"{values['model'].partition(':')[0]}:{file}"
        else:
            yield "--hf-file is passed over: the model is not a hub repository."


def _cache_types(values: dict[str, Any]) -> Iterator[str]:
    for side in "kv":
        if (key := f"cache_type_{side}") not in values:
            continue
        wanted = values[key] = kv_type(values[key])
        if wanted == "vbr":
            del values[key]
            yield f"-ct{side} vbr: {UNSUPPORTED}: the plan chooses one type instead."
        elif wanted in KV_BITS and wanted not in CODECS:
            ours = [name for name in KV_BITS if name in CODECS]
            near = values[key] = min(ours, key=lambda name: abs(KV_BITS[name] - KV_BITS[wanted]))
            cost = ", which takes more memory" if KV_BITS[near] > KV_BITS[wanted] else ""
            yield f"-ct{side} {wanted}: {UNSUPPORTED}: using the nearest, {near}{cost}."
        codec = CODECS.get(values.get(key, ""))
        if codec and codec.family != "q" and values.get(f"{side}_cache_hadamard"):
            reason = "is always rotated" if codec.rotated else "gains nothing from a rotation"
            yield f"-{side}had: {NOT_NEEDED}: {codec.name} {reason}."


def _devices(values: dict[str, Any], visible_gpus: str, exported: dict[str, str]) -> Iterator[str]:
    if values.get("split_mode", "layer") not in ("layer", "none"):
        yield f"--split-mode {values.pop('split_mode')}: {UNSUPPORTED}: splitting by layer instead."
    if not any(values.get("tensor_split", (1,))):  # llama.cpp's way to leave it unset
        del values["tensor_split"]
    device = values.get("device", "")
    if device == "none":
        values["device"] = "cpu"
    elif _THROUGH_VULKAN.match(device):
        values["device"] = "vulkan"
        if device != "vulkan0":
            yield f"--device {device}: using Vulkan's GPUs. To pick one, give -sm none and -mg."
    elif _OTHER_DEVICES.match(device):
        del values["device"]
        yield (
            f"--device {device}: {UNSUPPORTED}: pintpot drives CUDA, Vulkan and CPUs, and chooses "
            "among those. `pintpot export llama.cpp` writes a command for other hardware."
        )
    elif _CUDA_GPUS.fullmatch(device):
        values["device"] = "cuda"
        gpus = [int(number) for number in re.findall(r"\d+", device)]
        if len(gpus) == 1:
            values.pop("tensor_split", None)
            values |= {"split_mode": "none", "main_gpu": gpus[0]}
        else:  # -ts and -mg then count within this list, as they do in llama.cpp
            visible = [name for name in visible_gpus.split(",") if name]
            if visible and max(gpus) >= len(visible):
                yield f"--device {device}: CUDA_VISIBLE_DEVICES hides some of them."
                gpus = [gpu for gpu in gpus if gpu < len(visible)]
            names = [visible[gpu] if visible else str(gpu) for gpu in gpus]
            exported["CUDA_VISIBLE_DEVICES"] = ",".join(names)


def _experts(values: dict[str, Any]) -> Iterator[str]:
    if rules := values.pop("override_tensor", None):
        layers, notes = override_tensor.cpu_moe_layers(rules)
        yield from notes
        if layers:
            values["n_cpu_moe"] = max(layers, values.get("n_cpu_moe", 0))
    if values.pop("cpu_moe", False):
        values["n_cpu_moe"] = ALL_LAYERS


def _images(values: dict[str, Any]) -> Iterator[str]:
    if values.get("no_mmproj"):
        values.pop("mmproj", None)
    if (most := values.get("image_max_tokens", 0)) > MAX_IMAGE_TOKENS:
        values["image_max_tokens"] = MAX_IMAGE_TOKENS
        yield f"--image-max-tokens {most}: {UNSUPPORTED}: using the most, {MAX_IMAGE_TOKENS}."
