"""From what the user typed to a model on disk, or to its repository's listing."""

from pathlib import Path

from pintpot.errors import ModelError
from pintpot.formats.gguf.reader import SHARD_NAME
from pintpot.hub.files import is_companion, is_mtp_file
from pintpot.hub.names import parse_hub_name
from pintpot.hub.repository import RepoListing, find_or_list, saved_listing


def listing_for(name: str) -> RepoListing | None:
    """The files of the repository that `name` asks for, if it names one and they can be known."""
    if (hub := parse_hub_name(name)) is None:
        return None
    listing = saved_listing(hub[0]) or find_or_list(*hub)
    return None if isinstance(listing, Path) else listing


def model_at(path: Path) -> Path:
    """The GGUF or safetensors folder that a path stands for."""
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
