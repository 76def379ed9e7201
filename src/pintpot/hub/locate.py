"""From what the user typed to a checkpoint. Each source's code is imported only when used."""

import os
import re
from pathlib import Path

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.gguf_file import SHARD_NAME
from pintpot.models import open_headers

_HUB_NAME = re.compile(
    r"((https://)?(hf|huggingface)\.co/)?"
    r"(?P<repo>[A-Za-z0-9][\w.-]*/\w[\w.-]*)(:(?P<quant>[\w./-]+))?",
    re.ASCII,
)


def resolve_model(name: str) -> Path:
    """The path of a GGUF or a safetensors folder, downloading `owner/repo[:QUANT]` or `demo`."""
    if name == "demo":  # ./demo is the path
        from pintpot.hub.demo import demo_model

        return demo_model()
    if hub := hub_name(name):
        from pintpot.hub.repository import fetch_model

        return fetch_model(*hub)
    return _model_at(Path(os.path.expanduser(name)))


def hub_name(name: str) -> tuple[str, str | None] | None:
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


def read_headers(name: str) -> Checkpoint:
    """Enough to plan with. A model on the hub is not downloaded, and its weights read as zeros."""
    if hub := hub_name(name):
        from pintpot.hub.preview import preview

        return preview(*hub)
    return open_headers(resolve_model(name))


def _model_at(path: Path) -> Path:
    if not path.is_dir():
        return path.parent if path.suffix == ".safetensors" else path
    if any(path.glob("*.safetensors")):
        return path
    models = [file for file in sorted(path.glob("*.gguf")) if _starts_a_model(file.name)]
    if len(models) > 1:
        raise ModelError(
            f"{path} holds several models. Name one: {', '.join(file.name for file in models)}."
        )
    return models[0] if models else path


def _starts_a_model(name: str) -> bool:
    shard = SHARD_NAME.fullmatch(name)
    return "mmproj" not in name.lower() and (shard is None or int(shard["number"]) == 1)
