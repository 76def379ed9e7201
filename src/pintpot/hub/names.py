"""Telling names on the Hugging Face hub from paths."""

import os
import re

from pintpot.errors import ModelError

_HUB_NAME = re.compile(
    r"((https://)?(hf|huggingface)\.co/)?"
    r"(?P<repo>[A-Za-z0-9][\w.-]*/\w[\w.-]*)(:(?P<quant>[\w./-]+))?",
    re.ASCII,
)


def parse_hub_name(name: str) -> tuple[str, str | None] | None:
    """The repository and quant that `name` asks for. None if it is a path here, or the demo."""
    if name == "demo" or (name and os.path.exists(os.path.expanduser(name))):
        return None
    hub = _HUB_NAME.fullmatch(name)
    # "models/x.gguf" is a mistyped path, where "owner/X.GGUF" may be a repository.
    if hub is None or hub["repo"].endswith((".gguf", ".safetensors")):
        raise ModelError(
            f"There is no model at {name!r}. Give a .gguf file, a safetensors folder, "
            "owner/repo:QUANT to download one, or demo."
        )
    return hub["repo"], hub["quant"]


def is_hub_file(name: str) -> bool:
    """As in owner/repo:mmproj-F16.gguf. `LLM` may be given a Path."""
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*:[\w./-]+", os.fspath(name)) is not None
