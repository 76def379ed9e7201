"""From what the user typed to a checkpoint. Each source's code is imported only when used."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.gguf.reader import SHARD_NAME
from pintpot.hub.files import is_companion, is_mtp_file
from pintpot.models import open_headers

if TYPE_CHECKING:
    from pintpot.hub.repository import Listing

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
        from pintpot.hub.preview import check_config, check_headers
        from pintpot.hub.repository import fetch_model

        return fetch_model(*hub, check_headers, check_config)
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


def listing_for(name: str) -> "Listing | None":
    """The files of the repository that `name` asks for, if it names one and they can be known."""
    if (hub := hub_name(name)) is None:
        return None
    from pintpot.hub.repository import find_or_list, saved_listing

    listing = saved_listing(hub[0]) or find_or_list(*hub)
    return None if isinstance(listing, Path) else listing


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
    files = [file for file in sorted(path.glob("*.gguf")) if _is_first(file.name)]
    models = [file for file in files if not is_companion(file.name)]
    # Some whole models are called MTP-*. Opening any other file will say what it is.
    models = models or [file for file in files if is_mtp_file(file.name)] or files[:1]
    if len(models) > 1:
        raise ModelError(
            f"{path} holds several models. Name one: {', '.join(file.name for file in models)}."
        )
    return models[0] if models else path


def _is_first(name: str) -> bool:
    shard = SHARD_NAME.fullmatch(name)
    return shard is None or int(shard["number"]) == 1
