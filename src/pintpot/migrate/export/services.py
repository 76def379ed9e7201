"""A compose file or a systemd unit that starts pintpot. A user's text stays text."""

import getpass
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pintpot.formats.gguf.reader import SHARD_NAME
from pintpot.migrate.command_line import flags_for
from pintpot.migrate.flags.adapt import path_keys

FOLDER_VARIABLES = ("HF_HOME", "HF_HUB_CACHE", "PINTPOT_CACHE")
STOP_SECONDS = 35  # saving the prompt cache may take 30

_COMPOSE = """\
# PINTPOT_SOURCE is the folder of pintpot's source, if this file is not in it.
services:
  pintpot:
    build:
      context: ${{PINTPOT_SOURCE:-.}}
      dockerfile_inline: |
        FROM python:3.12
        COPY pyproject.toml README.md LICENSE /pintpot/
        COPY native /pintpot/native
        COPY tools/building /pintpot/tools/building
        COPY src /pintpot/src
        RUN pip install --no-cache-dir "/pintpot{extra}"
    command: [
      {command},
    ]
    ports: [{ports}]
    restart: unless-stopped
    stop_grace_period: {stop}s
    volumes:
      - cache:/root/.cache"""
_INSTALL_VULKAN = "RUN apt-get update && apt-get install -y glslc mesa-vulkan-drivers"
_COMPOSE_GPUS = """\
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]"""


def compose_file(settings: Mapping[str, Any], environ: Mapping[str, str]) -> str:
    host, port = settings["host"].replace("localhost", "127.0.0.1"), settings["port"]
    lines = [["pintpot", "serve"], *flags_for({**settings, "host": "0.0.0.0"})]
    command = ",\n      ".join(", ".join(map(_yaml_string, words)) for words in lines)
    ports = _yaml_string(f"{f'[{host}]' if ':' in host else host}:{port}:{port}")
    gpu = settings["device"] in ("cuda", "interpret")
    extra = "[gpu]" if gpu else ""
    text = [_COMPOSE.format(extra=extra, command=command, ports=ports, stop=STOP_SECONDS)]

    writable = dict.fromkeys(map(str, _model_paths(Path(settings["model"]))), False)
    writable |= {settings[key]: key == "slot_save_path" for key in path_keys(settings)}
    writable |= {environ[name]: True for name in FOLDER_VARIABLES if name in environ}
    for name in sorted(writable):  # each has the same path inside
        path, mode = _yaml_string(name), "" if writable[name] else ", read_only: true"
        text.append(f"      - {{type: bind, source: {path}, target: {path}{mode}}}")
    if environ:
        text += ["    environment:", *(f"      {k}: {_yaml_string(v)}" for k, v in environ.items())]
    text += ["    ulimits: {memlock: -1}"] if "mlock" in settings else []
    text += [_COMPOSE_GPUS] if gpu else []
    if settings["device"] == "vulkan":
        text[0] = text[0].replace("        COPY", f"        {_INSTALL_VULKAN}\n        COPY", 1)
        text.append("    devices: [/dev/dri]")
    return "\n".join([*text, "volumes:", "  cache:"]) + "\n"


def _yaml_string(text: str) -> str:
    quoted = json.dumps(text.replace("$", "$$"), ensure_ascii=False)
    return re.sub("[\x7f-\uffff]", _unicode_escape, quoted)


def _model_paths(model: Path) -> list[Path]:
    """What a container must see of this machine to read the model."""
    if not model.is_absolute():
        return []
    if model.is_file() and model.suffix != ".safetensors" and not SHARD_NAME.fullmatch(model.name):
        return [model]
    folder = model if model.is_dir() else model.parent
    # In the hub's cache, each file is a link into another folder.
    linked = [file for file in folder.iterdir() if file.is_symlink() and file.is_file()]
    return [folder, *(file.resolve().parent for file in linked)]


def systemd_unit(settings: Mapping[str, Any], environ: Mapping[str, str]) -> str:
    lines = [[sys.executable, "-m", "pintpot", "serve"], *flags_for(settings)]
    command = (" ".join(_unit_word(word.replace("$", "$$")) for word in words) for words in lines)
    text = [
        "# Save as /etc/systemd/system/pintpot.service, then: systemctl enable --now pintpot",
        "[Unit]",
        "Description=pintpot model server",
        "Wants=network-online.target",
        "After=network-online.target",
        "",
        "[Service]",
        f"User={getpass.getuser()}",
        *(f"Environment={_unit_word(f'{name}={value}')}" for name, value in environ.items()),
        "ExecStart=" + " \\\n    ".join(command),
        "Restart=on-failure",
        "RestartSec=5",
        f"TimeoutStopSec={STOP_SECONDS}",
        *(["LimitMEMLOCK=infinity"] if "mlock" in settings else []),
        "",
        "[Install]",
        "WantedBy=multi-user.target",
    ]
    return "\n".join(text) + "\n"


def _unit_word(text: str) -> str:
    if re.fullmatch(r"[\w@+=:,./-]+", text, re.ASCII):
        return text
    escaped = re.sub(r'["\\]', r"\\\g<0>", text.replace("%", "%%"))
    confusable = r"[\x00-\x1f\x7f-\xbf\u2000-\u206f\u3000\ufeff]"  # invisible, or like another
    return f'"{re.sub(confusable, _unicode_escape, escaped)}"'


def _unicode_escape(character: re.Match[str]) -> str:
    return f"\\u{ord(character[0]):04x}"
