"""From what the user typed to a model on disk, or to its repository's listing."""

from dataclasses import replace
from pathlib import Path

from pintpot.errors import ModelError
from pintpot.formats.gguf.reader import SHARD_NAME
from pintpot.hub.files import is_companion, is_mtp_file
from pintpot.hub.local import find_exact, find_local
from pintpot.hub.names import is_path, parse_hub_name
from pintpot.hub.repository import RepoListing, find_or_list, find_snapshot, saved_listing
from pintpot.hub.stores import LocalModel, stored_models


def listing_for(name: str) -> RepoListing | None:
    """The files of the repository that `name` asks for, if it names one and they can be known.

    For a path into our cache or huggingface_hub's, they are only those that need no download.
    """
    if (hub := parse_hub_name(name)) is None:
        return _downloaded_with(Path(name).absolute())
    listing = saved_listing(hub[0]) or find_or_list(*hub)
    return None if isinstance(listing, Path) else listing


def held_model(name: str) -> LocalModel | None:
    """The local model that -m `name` means, if it means one and is no path."""
    if is_path(name):
        return None
    if (model := find_exact(name)) or not (hub := parse_hub_name(name)) or hub[1]:
        return model
    # After `pintpot pull owner/repo` has chosen a quant, the same name must not download another.
    listing = saved_listing(hub[0])
    has_folder = listing and any(file.endswith(".safetensors") for file in listing.files)
    return find_local(hub[0]) if listing and not has_folder else None


def _downloaded_with(path: Path) -> RepoListing | None:
    model = next((each for each in stored_models() if each.path == path), None)
    if not (model and model.is_removable and (listing := saved_listing(model.name.split(":")[0]))):
        return None
    here = {name: file for name, file in listing.files.items() if find_snapshot(listing, [file])}
    return replace(listing, files=here)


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
