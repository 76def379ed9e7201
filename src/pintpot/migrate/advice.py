"""Notes on imported settings: what pintpot does otherwise, and what wastes memory or speed."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pintpot.errors import SettingsError
from pintpot.migrate.flags.adapt import KV_BITS, PATHS, adapt, kv_type
from pintpot.migrate.flags.override_tensor import LAYERS
from pintpot.migrate.launch import Launch

WHOLE_CONTEXT = 262_144


def review(written: Mapping[str, Any], launch: Launch, is_divided: bool) -> list[str]:
    adapted = adapt(written, launch.environ)
    notes = adapted.notes
    try:
        adapted.options.validate()
    except SettingsError as error:
        notes.append(f"pintpot will refuse this: {error}")
    return [*notes, *_paths(written, launch), *_waste(adapted.values, written, is_divided)]


def _paths(written: Mapping[str, Any], launch: Launch) -> Iterator[str]:
    if "config" in written:
        yield f"The settings in {written['config']} are not shown: import reads one file."
    elif "model" not in written:
        yield "No model is named. Add -m."
    for path in (written[key] for key in ("model", *PATHS) if key in written):
        mounts = [
            inside for inside in launch.mounts if f"{path}/".startswith(f"{inside.rstrip('/')}/")
        ]
        if mounts:
            inside = max(mounts, key=len)
            outside = launch.mounts[inside].rstrip("/") + path[len(inside.rstrip("/")) :]
            if outside != path:
                yield f"{path} is a path in the container. Outside it, use {outside}."
        elif drive := re.match(r"([A-Za-z]):[\\/](.*)", path):
            rest = drive[2].replace("\\", "/")
            yield f"Under WSL2, {path} is /mnt/{drive[1].lower()}/{rest}."


def _waste(
    chosen: Mapping[str, Any], written: Mapping[str, Any], is_divided: bool
) -> Iterator[str]:
    context, parallel = chosen.get("ctx_size", 0), chosen.get("parallel", 1)
    if is_divided and context and parallel > 1:
        yield (
            f"With --parallel {parallel}, llama-server gives each request "
            f"{context // parallel:,} of the {context:,} tokens. In pintpot any request can use "
            "them all."
        )
    if 0 < context < WHOLE_CONTEXT:
        yield (
            f"--ctx-size {context} is less than Qwen3.6's {WHOLE_CONTEXT:,}. Without it, pintpot "
            "takes the most that fits."
        )
    if 0 < chosen.get("n_gpu_layers", 0) < LAYERS:
        yield (
            f"--n-gpu-layers {chosen['n_gpu_layers']} leaves whole layers of Qwen3.6 to the CPU, "
            "which is slower than leaving it only experts. Without it, pintpot does the latter."
        )
    if chosen.get("n_cpu_moe"):
        yield (
            "The number of layers with experts in RAM was chosen for another program's use of "
            "memory. Without it, pintpot moves no more than it must."
        )
    keys, values = (KV_BITS.get(kv_type(written.get(f"cache_type_{x}", ""))) for x in "kv")
    if keys and values and keys < values:
        yield "Keys are stored in fewer bits than values. Errors in keys cost more: swap the two."
    if (step := min(chosen.get("ubatch_size", 512), chosen.get("batch_size", 512))) < 512:
        yield f"Reading {step} tokens a step slows long prompts. Without -b and -ub, it is fitted."
    if chosen.get("mmap") is False:
        yield "--no-mmap copies the weights at every start. Without it, pintpot starts at once."
    if chosen.get("cache_ram") == 0:
        yield "--cache-ram 0 makes agents wait while prompts that were pushed out are read again."
    has_key = "api_key" in chosen or "api_key_file" in chosen
    if chosen.get("host") in ("0.0.0.0", "::") and not has_key:
        yield f"With --host {chosen['host']} and no --api-key, anyone on the network can use it."
