"""Notes on imported settings: what pintpot does otherwise, and what wastes memory or speed."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pintpot.errors import SettingsError
from pintpot.migrate.flags.adapt import KV_BITS, PATHS, adapt, kv_type
from pintpot.migrate.flags.override_tensor import LAYERS
from pintpot.migrate.launch.command import Command

FULL_CONTEXT = 262_144


def review(written: Mapping[str, Any], launch: Command, is_divided: bool) -> list[str]:
    settings = adapt(written, launch.environ)
    try:
        settings.options.validate()
    except SettingsError as error:
        settings.notes.append(f"pintpot will refuse this: {error}")
    advice = [*_paths(written, launch), *_tuning(settings.values, written, is_divided)]
    return settings.notes + advice


def _paths(written: Mapping[str, Any], launch: Command) -> Iterator[str]:
    if "config" in written:
        yield f"The settings in {written['config']} are not shown: import reads one file."
    elif "model" not in written:
        yield "No model is named. Add -m."
    for path in (written[key] for key in ("model", *PATHS) if key in written):
        mounts = [x for x in launch.mounts if f"{path}/".startswith(f"{x.rstrip('/')}/")]
        if inside := max(mounts, key=len, default=None):
            outside = launch.mounts[inside].rstrip("/") + path[len(inside.rstrip("/")) :]
            if outside != path:
                yield f"{path} is a path in the container. Outside it, use {outside}."
        elif drive := re.match(r"([A-Za-z]):[\\/](.*)", path):
            rest = drive[2].replace("\\", "/")
            yield f"Under WSL2, {path} is /mnt/{drive[1].lower()}/{rest}."


def _tuning(used: Mapping[str, Any], written: Mapping[str, Any], is_divided: bool) -> Iterator[str]:
    context, parallel = used.get("ctx_size", 0), used.get("parallel", 1)
    if is_divided and context and parallel > 1:
        yield (
            f"With --parallel {parallel}, llama-server gives each request {context // parallel:,} "
            f"of the {context:,} tokens. In pintpot any request can use them all."
        )
    if 0 < context < FULL_CONTEXT:
        yield (
            f"--ctx-size {context} limits the context. Without it, pintpot takes the most that "
            f"fits, which for Qwen3.6 is up to {FULL_CONTEXT:,}."
        )
    if 0 < used.get("n_gpu_layers", 0) < LAYERS:
        yield (
            f"--n-gpu-layers {used['n_gpu_layers']} leaves whole layers of Qwen3.6 to the CPU, "
            "which is slower than leaving it only experts. Without it, pintpot does the latter."
        )
    if used.get("n_cpu_moe"):
        yield (
            "The number of layers with experts in RAM was chosen for another program's use of "
            "memory. Without it, pintpot moves no more than it must."
        )
    keys, values = (KV_BITS.get(kv_type(written.get(f"cache_type_{x}", ""))) for x in "kv")
    if keys and values and keys < values:
        yield "Keys are stored in fewer bits than values. Errors in keys cost more: swap the two."
    if (step := min(used.get("ubatch_size", 512), used.get("batch_size", 512))) < 512:
        yield f"Reading {step} tokens a step slows long prompts. Without -b and -ub, it is fitted."
    if used.get("mmap") is False:
        yield "--no-mmap copies the weights at every start. Without it, pintpot starts at once."
    if used.get("cache_ram") == 0:
        yield "--cache-ram 0 makes agents wait while prompts that were pushed out are read again."
    has_key = "api_key" in used or "api_key_file" in used
    if used.get("host") in ("0.0.0.0", "::") and not has_key:
        yield f"With --host {used['host']} and no --api-key, anyone on the network can use it."
