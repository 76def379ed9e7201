"""Files of keys and values: llama-server's models.ini, vLLM's YAML, and pintpot's own TOML."""

import re
from contextlib import suppress

from pintpot.errors import SettingsError
from pintpot.migrate.launch.command import Command
from pintpot.migrate.launch.yaml_files import read_vllm_config
from pintpot.options.config_file import Pairs, read_toml

SECTION = re.compile(r"(?m)^[ \t]*\[(?![ \[])([^\]\n]+)\][ \t]*(?:[;#].*)?$")

_ENTRY = re.compile(r"(-{0,2}[A-Za-z][\w.-]*)[ \t]*(?:=(.*))?")
_MODEL_KEYS = ("m", "model", "hf", "hf-repo", "LLAMA_ARG_MODEL", "LLAMA_ARG_HF_REPO")
_SERVER_KEYS = (*_MODEL_KEYS, "c", "ctx-size", "max-model-len", "ngl", "n-gpu-layers", "temp")
_ROUTER_KEYS = ("load-on-startup", "stop-timeout")


def read_ini(text: str) -> list[Command]:
    current = shared = Command("*")
    sections = {"*": shared}
    for number, line in enumerate((line.strip() for line in text.split("\n")), 1):
        if header := SECTION.fullmatch(line):
            current = sections.setdefault(header[1].strip(), Command(header[1].strip()))
        elif entry := _ENTRY.fullmatch(line):
            key, value = entry[1], re.split(r"[ \t][;#]", entry[2] or "", maxsplit=1)[0].strip()
            if key.lower() in _ROUTER_KEYS:
                current.notes.append(f"{key}: not needed: one pintpot serves one model.")
            elif key.lower() != "version" and (value or entry[2] is None):
                current.keys.append((key, re.sub(r"""^(["'])(.*)\1$""", r"\2", value or "true")))
        elif line and line[0] not in ";#":
            current.notes.append(f"Line {number} is not KEY = VALUE, and is passed over.")
    presets = [preset for preset in sections.values() if preset is not shared]
    for preset in presets:
        preset.defaults, preset.notes = shared.keys, shared.notes[:16] + preset.notes
        if "/" in preset.name and not _has(preset.keys, _MODEL_KEYS):  # it is a hub repository
            preset.keys.insert(0, ("model", preset.name))
    is_for_server = any(_has(section.keys, _SERVER_KEYS) for section in sections.values())
    is_script = not presets and any(note.startswith("Line") for note in shared.notes)
    return (presets or [shared]) if is_for_server and not is_script else []


def read_config(text: str, yaml: bool) -> list[Command]:
    with suppress(SettingsError):
        if _has(keys := read_vllm_config(text) if yaml else read_toml(text), _SERVER_KEYS):
            return [Command(keys=keys, server="vllm" if yaml else "pintpot")]
    return []


def _has(keys: Pairs, wanted: tuple[str, ...]) -> bool:
    return any(key in wanted or key.lower().replace("_", "-") in wanted for key, _ in keys)
