"""Files of keys and values: llama-server's models.ini, vLLM's YAML, and pintpot's own TOML."""

import re
from contextlib import suppress

from pintpot.errors import SettingsError
from pintpot.migrate.launch.documents import Pairs, settings_file
from pintpot.migrate.launch.records import Launch

SECTION = re.compile(r"(?m)^[ \t]*\[(?![ \[])([^\]\n]+)\][ \t]*(?:[;#].*)?$")

_ENTRY = re.compile(r"(-{0,2}[A-Za-z][\w.-]*)[ \t]*(?:=(.*))?")
_MODEL_KEYS = ("m", "model", "hf", "hf-repo", "LLAMA_ARG_MODEL", "LLAMA_ARG_HF_REPO")
_TELLING_KEYS = (*_MODEL_KEYS, "c", "ctx-size", "max-model-len", "ngl", "n-gpu-layers", "temp")
_ROUTER_KEYS = ("load-on-startup", "stop-timeout")


def in_ini(text: str) -> list[Launch]:
    shared = Launch("*")
    sections = {"*": shared}
    current = shared
    for number, line in enumerate((line.strip() for line in text.split("\n")), 1):
        if header := SECTION.fullmatch(line):
            current = sections.setdefault(header[1].strip(), Launch(header[1].strip()))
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
    told = any(_has(section.keys, _TELLING_KEYS) for section in sections.values())
    is_script = not presets and any(note.startswith("Line") for note in shared.notes)
    return (presets or [shared]) if told and not is_script else []


def in_flat_file(text: str, yaml: bool) -> list[Launch]:
    with suppress(SettingsError):
        if _has(keys := settings_file(text, yaml), _TELLING_KEYS):
            return [Launch("the file", keys=keys, server="vllm" if yaml else "pintpot")]
    return []


def _has(keys: Pairs, wanted: tuple[str, ...]) -> bool:
    return any(key in wanted or key.lower().replace("_", "-") in wanted for key, _ in keys)
