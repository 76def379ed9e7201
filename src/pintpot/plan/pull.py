"""Downloading a model with all that serving it needs, so that it then starts offline."""

from contextlib import suppress
from pathlib import Path

from pintpot.errors import ModelError
from pintpot.hub.companions import mmproj_files
from pintpot.hub.files import list_quants
from pintpot.hub.local import find_exact
from pintpot.hub.names import split_hub_name
from pintpot.hub.remove import removal_of
from pintpot.hub.repository import (
    Progress,
    RepoListing,
    ask_hub,
    fetch_file,
    fetch_listed,
    save_listing,
)
from pintpot.hub.stores import LocalModel, stored_models
from pintpot.loader import open_headers, with_mtp
from pintpot.loader.demo import demo_model
from pintpot.loader.remote_headers import check_config, check_headers
from pintpot.models.families import family_of
from pintpot.options import Options
from pintpot.plan.recommend import recommend_from


def pull(name: str, options: Options | None = None, progress: Progress | None = None) -> LocalModel:
    """Download `owner/repo[:QUANT]` or `demo`, resume that, or bring it up to date.

    With no QUANT, it takes the best for this machine and `options`. `progress` replaces the bars
    on standard error, and may raise to stop the download.
    """
    options = options or Options()
    if name.removesuffix(":latest") == "demo":
        return _held_at(demo_model(progress))
    if (held := find_exact(name)) and not held.is_removable:
        return held
    repo, quant = split_hub_name(name.removesuffix(":latest"))
    listing = ask_hub(repo)
    if quant is None and (advice := recommend_from(listing, options)):
        quant = advice.plan.model.partition(":")[2]
    if (held := find_exact(_listed_name(listing, quant))) and not held.is_removable:
        save_listing(listing)  # or `-m owner/repo` would download another quant
        return held
    model = _held_at(fetch_listed(listing, quant, check_headers, check_config, progress))
    _fetch_companions(listing, model, options, progress)
    _remove_older(model)
    return model


def _listed_name(listing: RepoListing, quant: str | None) -> str:
    files = [file.name for file in listing.choose(quant)]
    quants = (each for each, names in list_quants(listing.files).items() if names == files)
    return next((f"{listing.repo}:{each}" for each in quants), listing.repo)


def _held_at(path: Path) -> LocalModel:
    for model in stored_models():
        if model.path == path.absolute() and model.is_whole:
            return model
    raise ModelError(f"{path} lacks a tokenizer or some of its weights. Pull another repository.")


def _fetch_companions(
    listing: RepoListing, model: LocalModel, options: Options, progress: Progress | None
) -> None:
    checkpoint, names = open_headers(model.path), []
    family = family_of(checkpoint)
    if model.path.is_dir():
        return
    layer = with_mtp(model.name, options.speculation, checkpoint, download=False).mtp_file
    if layer and layer.is_relative_to(listing.repo):  # it is still on the hub
        names.append(layer.relative_to(listing.repo).as_posix())
    if family.has_vision and not (options.vision.mmproj or options.vision.no_mmproj):
        best = mmproj_files(listing, f"{model.path.name} {checkpoint.name}")[:1]
        names += [each.name for each in best if not each.find()]
    for name in names:
        fetch_file(listing, listing.files[name], progress)


def _remove_older(model: LocalModel) -> None:
    """From our own cache only: other programs may still use what is in huggingface_hub's."""
    stored = list(stored_models())
    same = (each for each in stored if each.name == model.name and each.store == "pintpot")
    if older := [each for each in same if each.path != model.path]:
        with suppress(ModelError):
            removal_of(older, stored).delete()
