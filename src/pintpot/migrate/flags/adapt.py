"""From settings as written, for any server, to the nearest that pintpot runs."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pintpot.core.hub_names import names_a_hub_file
from pintpot.core.kv_codecs import CODECS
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
_CUDA_GPUS = re.compile(r"cuda:?\d{1,3}(, ?cuda:?\d{1,3})*")
_OTHER_DEVICES = re.compile(r"(vulkan|metal|mtl|rocm|hip|sycl|opencl|musa|cann|rpc|blas)")


@dataclass
class Adapted:
    values: dict[str, Any]  # with no key whose choice is left to pintpot
    notes: list[str] = field(default_factory=list)
    environ: dict[str, str] = field(default_factory=dict)  # for libraries that read nothing else

    @property
    def options(self) -> Options:
        return Options.of(**{key: x for key, x in self.values.items() if key in FIELDS})


def kv_type(written: str) -> str:
    return _KV_SPELLINGS.get(written, written)


def path_keys(chosen: Mapping[str, Any]) -> set[str]:
    """Those whose values are paths on this machine."""
    on_hub = {"mmproj"} if names_a_hub_file(chosen.get("mmproj", "")) else set()
    return (chosen.keys() & PATHS) - on_hub


def adapt(written: Mapping[str, Any], environ: Mapping[str, str]) -> Adapted:
    chosen = {key: value for key, value in written.items() if value not in BY_KEY[key].auto}
    adapted = Adapted(chosen)
    for key in chosen.keys() & PATHS:
        chosen[key] = os.path.expanduser(chosen[key])
    _source(adapted)
    _cache_types(adapted)
    _devices(adapted, environ)
    _experts(adapted)
    _images(adapted)
    if "top_k" in chosen:
        chosen["top_k"] = max(chosen["top_k"], 0)
    return adapted


def sampling_values(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """As the engine takes them."""
    keys = [key for key, flag in BY_KEY.items() if flag.group == "sampling"]
    sampling = {key: chosen[key] for key in keys if chosen.get(key) is not None}
    if "logit_bias" in sampling:
        biases = sampling["logit_bias"].items()
        sampling["logit_bias"] = {int(id): -math.inf if x is False else x for id, x in biases}
    return sampling


def _source(adapted: Adapted) -> None:
    chosen = adapted.values
    if (file := chosen.pop("hf_file", None)) and "model" in chosen:
        if re.fullmatch(r"[\w.-]+/[\w.-]+(?<!\.gguf)(:.*)?", chosen["model"]):
            chosen["model"] = f"{chosen['model'].partition(':')[0]}:{file}"
        else:
            adapted.notes.append("--hf-file is passed over: the model is not a hub repository.")
    if chosen.pop("offline", False):
        adapted.environ["HF_HUB_OFFLINE"] = "1"
    for key, variable in (("hf_token", "HF_TOKEN"), ("download_dir", "HF_HUB_CACHE")):
        if key in chosen:
            adapted.environ[variable] = chosen.pop(key)


def _cache_types(adapted: Adapted) -> None:
    chosen = adapted.values
    for side in "kv":
        key, flag = f"cache_type_{side}", f"-ct{side}"
        if key not in chosen:
            continue
        wanted = chosen[key] = kv_type(chosen[key])
        if wanted == "vbr":
            del chosen[key]
            adapted.notes.append(f"{flag} vbr: {UNSUPPORTED}: the plan chooses one type instead.")
        elif wanted in KV_BITS and wanted not in CODECS:
            ours = [name for name in KV_BITS if name in CODECS]
            near = chosen[key] = min(ours, key=lambda name: abs(KV_BITS[name] - KV_BITS[wanted]))
            cost = ", which takes more memory" if KV_BITS[near] > KV_BITS[wanted] else ""
            adapted.notes.append(
                f"{flag} {wanted}: {UNSUPPORTED}: using the nearest, {near}{cost}."
            )
        codec = CODECS.get(chosen.get(key, ""))
        if codec and codec.family != "q" and chosen.get(f"{side}_cache_hadamard"):
            reason = "is always rotated" if codec.rotated else "gains nothing from a rotation"
            adapted.notes.append(f"-{side}had: {NOT_NEEDED}: {codec.name} {reason}.")


def _devices(adapted: Adapted, environ: Mapping[str, str]) -> None:
    chosen = adapted.values
    if chosen.get("split_mode", "layer") not in ("layer", "none"):
        adapted.notes.append(
            f"--split-mode {chosen.pop('split_mode')}: {UNSUPPORTED}: splitting by layer instead."
        )
    if not any(chosen.get("tensor_split", (1,))):  # llama.cpp's way to say nothing
        del chosen["tensor_split"]
    device = chosen.get("device", "")
    if device == "none":
        chosen["device"] = "cpu"
    elif _OTHER_DEVICES.match(device):
        del chosen["device"]
        adapted.notes.append(
            f"--device {device}: {UNSUPPORTED}: pintpot drives NVIDIA GPUs and CPUs, and chooses "
            "among those. `pintpot export llama.cpp` writes a command for other hardware."
        )
    elif _CUDA_GPUS.fullmatch(device):
        chosen["device"] = "cuda"
        gpus = [int(number) for number in re.findall(r"\d+", device)]
        if len(gpus) == 1:
            chosen.pop("tensor_split", None)
            chosen |= {"split_mode": "none", "main_gpu": gpus[0]}
        else:  # -ts and -mg then count within this list, as they do in llama.cpp
            visible = [name for name in environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if name]
            if visible and max(gpus) >= len(visible):
                adapted.notes.append(f"--device {device}: CUDA_VISIBLE_DEVICES hides some of them.")
                gpus = [gpu for gpu in gpus if gpu < len(visible)]
            names = [visible[gpu] if visible else str(gpu) for gpu in gpus]
            adapted.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names)


def _experts(adapted: Adapted) -> None:
    chosen = adapted.values
    if rules := chosen.pop("override_tensor", None):
        layers, notes = override_tensor.cpu_moe_layers(rules)
        adapted.notes += notes
        if layers:
            chosen["n_cpu_moe"] = max(layers, chosen.get("n_cpu_moe", 0))
    if chosen.pop("cpu_moe", False):
        chosen["n_cpu_moe"] = ALL_LAYERS


def _images(adapted: Adapted) -> None:
    chosen = adapted.values
    if chosen.get("no_mmproj"):
        chosen.pop("mmproj", None)
    if (most := chosen.get("image_max_tokens", 0)) > MAX_IMAGE_TOKENS:
        chosen["image_max_tokens"] = MAX_IMAGE_TOKENS
        adapted.notes.append(
            f"--image-max-tokens {most}: {UNSUPPORTED}: using the most, {MAX_IMAGE_TOKENS}."
        )
