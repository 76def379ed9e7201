"""Telling names on the Hugging Face hub from paths."""

import os
import re

from pintpot.errors import ModelError

MAIN_REPO = "unsloth/Qwen3.6-35B-A3B-MTP-GGUF"

_HUB_NAME = re.compile(
    r"((https://)?(hf|huggingface)\.co/)?"
    r"(?P<repo>[A-Za-z0-9][\w.-]*/\w[\w.-]*)(:(?P<quant>[\w./-]+))?",
    re.ASCII,
)


def parse_hub_name(name: str) -> tuple[str, str | None] | None:
    """The repository and quant that -m asks for. None for a path, the demo or another program's."""
    from pintpot.hub.local import find_exact  # it imports numpy, which --help must not wait for

    if name == "demo" or is_path(name) or ((held := find_exact(name)) and not held.is_removable):
        return None
    if hub := _split(name):
        return hub
    raise ModelError(
        f"There is no model at {name!r}. Give a .gguf file, a safetensors folder, a name from "
        "`pintpot list`, owner/repo:QUANT to download one, or demo."
    )


def split_hub_name(name: str) -> tuple[str, str | None]:
    """The repository and quant to download."""
    if hub := _split(name):
        return hub
    raise ModelError(
        f"Cannot pull {name[:200]!r}: models come from the Hugging Face hub. Give owner/repo or "
        f"owner/repo:QUANT, such as {MAIN_REPO}, or demo."
    )


def is_path(name: str) -> bool:
    return bool(name) and os.path.exists(os.path.expanduser(name))


def _split(name: str) -> tuple[str, str | None] | None:
    hub = _HUB_NAME.fullmatch(name)
    # "models/x.gguf" is a mistyped path, where "owner/X.GGUF" may be a repository.
    if hub is None or hub["repo"].endswith((".gguf", ".safetensors")):
        return None
    return hub["repo"], hub["quant"]


def is_hub_file(name: str) -> bool:
    """As in owner/repo:mmproj-F16.gguf. `LLM` may be given a Path."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*:[\w./-]+", os.fspath(name)) is not None
