"""`pintpot export`: the plan, as a file that starts pintpot or as another server's command."""

import argparse
import getpass
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pintpot.cli.flags import as_served, sampling_from
from pintpot.cli.streams import notice, output
from pintpot.errors import SettingsError
from pintpot.migrate.flags.adapt import path_keys
from pintpot.migrate.flags.table import BY_KEY
from pintpot.migrate.flags.writing import LLAMA_KV_TYPES, flags_for, llama_flags, vllm_flags
from pintpot.migrate.launch import compose_file, shell_command, systemd_unit
from pintpot.options import Options
from pintpot.options.declared import FIELDS, FitOptions

if TYPE_CHECKING:
    from pintpot.plan.resolve import Plan

TARGETS = ("compose", "systemd", "llama.cpp", "vllm")

_ONLY_FOR_PLANNING = ("vram", "ram", "gpu", "prefer")
_FOLDERS = ("HF_HOME", "HF_HUB_CACHE", "PINTPOT_CACHE")
_PASSED_ON = ("CUDA_VISIBLE_DEVICES", "HF_HUB_OFFLINE", *_FOLDERS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("target", choices=TARGETS, metavar="TARGET", help=", ".join(TARGETS))


def run(options: Options, args: argparse.Namespace) -> int:
    from pintpot.engine import Sampling
    from pintpot.plan.planner import plan_for

    Sampling(**sampling_from(args))  # a bad value should not wait for the first start
    if args.port is not None and not 0 < args.port < 2**16:
        raise SettingsError(f"--port must be between 1 and 65535 in an export, not {args.port}.")
    plan = plan_for(as_served(options))
    chosen = _chosen(plan, args)
    if (
        not options.disk_cache.slot_save_path
    ):  # the default is in the home, or the volume, of whoever runs it
        chosen.pop("slot_save_path", None)
    environ = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    for name in _FOLDERS:  # a service starts in another folder, and no shell expands its ~
        if folder := environ.pop(name, None):
            environ[name] = os.path.abspath(os.path.expanduser(folder))
    notes = [f"warning: {warning}" for warning in plan.warnings]
    if args.target in ("llama.cpp", "vllm"):
        environ.pop("PINTPOT_CACHE", None)
        if options.fit.repack is None:
            chosen.pop("repack", None)  # a choice about pintpot's own kernels
    if args.target == "compose":
        text = _compose(chosen, environ)
    elif args.target == "systemd":
        lines = [[sys.executable, "-m", "pintpot", "serve"], *flags_for(chosen)]
        text = systemd_unit(lines, environ, getpass.getuser(), options.fit.mlock)
    elif args.target == "llama.cpp":
        text = shell_command(_llama(chosen, plan, options.fit, notes), environ)
    else:
        text = shell_command(_vllm(chosen, notes), environ)
    if "api_key" in chosen:
        notes.append("warning: this holds the API key. Keep it from other users' eyes.")
    for note in notes:
        notice(f"pintpot: {note}")
    output(text)
    return 0


def _chosen(plan: "Plan", args: argparse.Namespace) -> dict[str, Any]:
    """Every setting that is not a default, with paths that hold from any folder."""
    chosen = {key: value for key, value in vars(args).items() if key in BY_KEY}
    chosen |= {key: None if x == FIELDS[key].default else x for key, x in plan.flags.items()}
    chosen = {k: v for k, v in chosen.items() if v is not None and k not in _ONLY_FOR_PLANNING}
    chosen["model"] = os.path.expanduser(chosen["model"])
    is_path = chosen["model"] != "demo" and os.path.exists(chosen["model"])
    for key in path_keys(chosen) | ({"model"} if is_path else set()):
        chosen[key] = os.path.abspath(chosen[key])
    return {"host": "127.0.0.1", "port": 8080} | chosen


def _compose(chosen: Mapping[str, Any], environ: Mapping[str, str]) -> str:
    host, port = chosen["host"].replace("localhost", "127.0.0.1"), chosen["port"]
    mounts = dict.fromkeys(map(str, _model_paths(Path(chosen["model"]))), False)
    for key in path_keys(chosen):
        mounts[chosen[key]] = key == "slot_save_path"
    mounts |= {environ[name]: True for name in _FOLDERS if name in environ}
    return compose_file(
        [["pintpot", "serve"], *flags_for({**chosen, "host": "0.0.0.0"})],
        environ,
        ports=f"{f'[{host}]' if ':' in host else host}:{port}:{port}",
        mounts=dict(sorted(mounts.items())),
        gpu=chosen["device"] in ("cuda", "interpret"),
        mlock="mlock" in chosen,
    )


def _model_paths(model: Path) -> list[Path]:
    """What a container must see of this machine to read the model."""
    from pintpot.formats.gguf.reader import SHARD_NAME

    if not model.is_absolute():
        return []
    if model.is_file() and model.suffix != ".safetensors" and not SHARD_NAME.fullmatch(model.name):
        return [model]
    folder = model if model.is_dir() else model.parent
    # In the hub's cache, each file is a link into another folder.
    linked = [file for file in folder.iterdir() if file.is_symlink() and file.is_file()]
    return [folder, *(file.resolve().parent for file in linked)]


def _llama(
    chosen: dict[str, Any], plan: "Plan", asked: FitOptions, notes: list[str]
) -> list[list[str]]:
    from pintpot.hub import resolve_model

    model = chosen.pop("model")
    is_local = model == "demo" or os.path.isabs(model)
    if is_local and os.path.isdir(model := str(resolve_model(model))):
        raise SettingsError(f"llama.cpp reads only GGUF files, and {model} holds safetensors.")
    if chosen.pop("device") == "cuda":
        chosen["n_cpu_moe"] = asked.n_cpu_moe or plan.fit.cpu_moe_without_cache
        notes.append("llama.cpp's own buffers differ. If it runs out of VRAM, raise --n-cpu-moe.")
    elif asked.device in (
        "auto",
        "cuda",
    ):  # it may drive a GPU that pintpot cannot: Metal, or Vulkan
        placement = {key: getattr(asked, key) for key in ("n_gpu_layers", "n_cpu_moe")}
        chosen = {key: value for key, value in (chosen | placement).items() if value is not None}
    if asked.expert_cache is None:
        chosen.pop("expert_cache", None)
    for lacked in sorted({chosen["cache_type_k"], chosen["cache_type_v"]} & LLAMA_KV_TYPES.keys()):
        notes.append(
            f"llama.cpp has no {lacked}. It gets {LLAMA_KV_TYPES[lacked]}, which is larger."
        )
    flags, left_out = llama_flags(chosen)
    notes += _left_out("llama-server", left_out)
    source = ["--model", model] if is_local else ["--hf-repo", model.rpartition(".co/")[2]]
    return [["llama-server"], source, *flags]


def _vllm(chosen: dict[str, Any], notes: list[str]) -> list[list[str]]:
    from pintpot.chat.formats import format_of
    from pintpot.hub import read_headers

    if "api_key_file" in chosen:  # left out, it would leave the server open
        raise SettingsError(
            "vLLM has nothing like --api-key-file. Give --api-key, or leave both out and set "
            "VLLM_API_KEY where vLLM runs."
        )
    model = chosen.pop("model")
    if model == "demo" or "gguf" in model.lower() or (":" in model and not os.path.isabs(model)):
        notes.append("warning: vLLM may not read this GGUF. Put a safetensors model in its place.")
    flags, left_out = vllm_flags(chosen, format_of(read_headers(model).chat_template).vllm_parsers)
    notes += _left_out("vLLM", left_out)
    return [["vllm", "serve", model], *flags]


def _left_out(server: str, keys: list[str]) -> list[str]:
    names = ", ".join(BY_KEY[key].long_name for key in keys)
    return [f"Left out, because {server} has nothing like them: {names}."] if keys else []
