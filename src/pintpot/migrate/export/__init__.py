"""Writes a plan as a service that starts pintpot, or as another server's command."""

import os
from collections.abc import Mapping
from typing import Any

from pintpot.migrate.command_line import shell_command
from pintpot.migrate.export import llama_cpp, services, vllm
from pintpot.migrate.flags.adapt import path_keys
from pintpot.migrate.flags.table import BY_KEY
from pintpot.options.declared import FIELDS, Options
from pintpot.plan.resolve import Plan

_ONLY_FOR_PLANNING = ("vram", "ram", "gpu", "prefer")
_PASSED_ON = ("CUDA_VISIBLE_DEVICES", "HF_HUB_OFFLINE")


def export_plan(
    target: str, plan: Plan, options: Options, given: Mapping[str, Any]
) -> tuple[str, list[str]]:
    """The text, and notes for the user. `given` has the values of the command's flags, by key."""
    settings, notes = _settings(plan, given), [f"warning: {text}" for text in plan.warnings]
    if not options.disk_cache.slot_save_path:  # the default depends on who runs the service
        settings.pop("slot_save_path", None)
    environ = {x: os.environ[x] for x in _PASSED_ON if x in os.environ}
    for name in filter(os.environ.get, services.FOLDER_VARIABLES):
        environ[name] = os.path.abspath(os.path.expanduser(os.environ[name]))  # for any folder
    if target == "compose":
        text = services.compose_file(settings, environ)
    elif target == "systemd":
        text = services.systemd_unit(settings, environ)
    else:
        environ.pop("PINTPOT_CACHE", None)
        if options.fit.repack is None:
            settings.pop("repack", None)  # a choice about pintpot's own kernels
        if target == "vllm":
            lines, left_out = vllm.command(settings, notes)
        else:
            lines, left_out = llama_cpp.command(settings, plan, options.fit, notes)
        if names := ", ".join(BY_KEY[key].long_name for key in left_out):
            server = "vLLM" if target == "vllm" else "llama-server"
            notes.append(f"Left out, because {server} has nothing like them: {names}.")
        text = shell_command(lines, environ)
    if "api_key" in settings:
        notes.append("warning: this holds the API key. Keep it from other users' eyes.")
    return text, notes


def _settings(plan: Plan, given: Mapping[str, Any]) -> dict[str, Any]:
    """Every setting that is not a default, with paths that hold from any folder."""
    chosen = {key: value for key, value in given.items() if key in BY_KEY}
    chosen |= {key: None if x == FIELDS[key].default else x for key, x in plan.flags.items()}
    chosen = {k: v for k, v in chosen.items() if v is not None and k not in _ONLY_FOR_PLANNING}
    chosen["model"] = os.path.expanduser(chosen["model"])
    is_path = chosen["model"] != "demo" and os.path.exists(chosen["model"])
    for key in path_keys(chosen) | ({"model"} if is_path else set()):
        chosen[key] = os.path.abspath(chosen[key])
    return {"host": "127.0.0.1", "port": 8080} | chosen
