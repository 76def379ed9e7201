"""Finding a model's vision encoder: named, inside the model, beside it, or in its repository."""

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import copy_to_ram
from pintpot.formats.hf.safetensors_file import INDEX
from pintpot.formats.mmproj import encoder_shards, open_folder_encoder, open_mmproj
from pintpot.hub.companions import Companion, mmproj_files
from pintpot.hub.locate import listing_for
from pintpot.hub.names import is_hub_file
from pintpot.hub.repository import RepoListing, find_or_list, saved_listing
from pintpot.loader.remote_headers import companion_header, sparse_folder, write_sparse
from pintpot.models.families import family_of
from pintpot.models.families.qwen35_vision import VisionModel, load_vision

Source = Companion | Path | RepoListing
"""An mmproj GGUF, a safetensors folder, or a safetensors repository on the hub."""


@dataclass(frozen=True)
class FoundEncoder:
    model: VisionModel | None
    warnings: tuple[str, ...] = ()


def find_encoder(
    name: str,
    checkpoint: Checkpoint,
    mmproj: str | None = None,
    *,
    download: bool = True,
    mapped: bool = True,
) -> FoundEncoder:
    """The encoder for `checkpoint`, which -m `name` gave.

    A problem with `mmproj` raises ModelError. A problem with an encoder that nobody asked for is
    only a warning. Without `download`, an encoder on the hub reads as zeros.
    """
    if not family_of(checkpoint).has_vision:
        if mmproj:
            raise ModelError(
                f"{checkpoint.name} is a {checkpoint.architecture} model, which reads no images. "
                "Leave out --mmproj."
            )
        return FoundEncoder(None)
    if mmproj:
        if model := _load(_named_source(mmproj), checkpoint, download, mapped):
            return FoundEncoder(model)
        raise ModelError(f"{mmproj} holds no vision encoder. Give --mmproj an mmproj .gguf file.")
    problems = []
    try:
        for source in _nearby_sources(name, checkpoint):
            try:
                model = _load(source, checkpoint, download, mapped)
            except ModelError as error:
                problems.append(error)
                continue
            if isinstance(source, Companion) and source.foreign_words and not source.listing:
                warning = (
                    f"Images are read with {source.name}, whose name differs from the model's. If "
                    "it belongs to another model, give --mmproj or --no-mmproj."
                )
                return FoundEncoder(model, (warning,))
            return FoundEncoder(model)
    except ModelError as error:
        problems.append(error)
    return FoundEncoder(None, tuple(f"Images are off. {problem}" for problem in problems[:1]))


def has_local_encoder(checkpoint: Checkpoint) -> bool:
    """Whether an encoder lies with this model. It goes by names, and never asks the hub."""
    path = checkpoint.path
    if not family_of(checkpoint).has_vision:
        return False
    if path.is_dir():
        return open_folder_encoder(path) is not None
    return any(isinstance(each, Companion) for each in _nearby_sources(str(path), checkpoint))


def _named_source(mmproj: str) -> Source:
    """--mmproj names a file, a safetensors folder, or `owner/repo:FILE`."""
    path = Path(os.path.expanduser(mmproj))
    if os.path.isdir(path):
        return path
    if os.path.exists(path) or not is_hub_file(mmproj):
        return Companion(str(path))
    repo, _, name = mmproj.partition(":")
    saved = saved_listing(repo)
    listing = saved if saved and name in saved.files else find_or_list(repo, name)
    if isinstance(listing, Path):  # a language model, which opening it will report
        return Companion(str(listing))
    if name not in listing.files:
        known = ", ".join(sorted(each for each in listing.files if "mmproj" in each.lower()))
        raise ModelError(f"{repo} has no file {name}. Its vision encoders are: {known or 'none'}.")
    return Companion(name, listing)


def _nearby_sources(model: str, checkpoint: Checkpoint) -> Iterator[Source]:
    """The likeliest first. The hub is asked only after the local files have been rejected."""
    path, names = checkpoint.path, f"{checkpoint.path.name} {checkpoint.name}"
    if path.is_dir():
        yield path
        return
    yield from mmproj_files(path, names)
    if listing := listing_for(model):
        yield from mmproj_files(listing, names)[:1] if path.suffix.lower() == ".gguf" else [listing]


def _load(source: Source, language: Checkpoint, download: bool, mapped: bool) -> VisionModel | None:
    """None if a folder or repository turns out to hold no encoder."""
    if isinstance(source, Companion):
        encoder: Checkpoint | None = open_mmproj(*companion_header(source))
    else:
        encoder = open_folder_encoder(source) if isinstance(source, Path) else _open_remote(source)
    if encoder is None:
        return None
    model, width = load_vision(encoder), language.hyperparameters.get("embedding_length")
    if model.output_width != width:
        raise ModelError(
            f"{encoder.path} is the vision encoder of another model: its embeddings have "
            f"{model.output_width} values, and those of {language.name} have {width}. Use the one "
            "that was published with this model."
        )
    if download and isinstance(source, Companion) and not source.find():
        encoder = open_mmproj(source.fetch())  # only now that it is known to match
    elif mapped or not download:
        return model
    if not mapped:
        encoder = replace(encoder, tensors={k: copy_to_ram(t) for k, t in encoder.tensors.items()})
    return load_vision(encoder)


def _open_remote(listing: RepoListing) -> Checkpoint | None:
    with sparse_folder(listing.repo) as folder:

        def write(names: Iterable[str]) -> None:
            for file in filter(None, map(listing.files.get, names)):
                write_sparse(listing, file, folder)

        write(["config.json", INDEX])
        shards = [name for name in listing.files if re.fullmatch(r"[^/]+\.safetensors", name)]
        write(encoder_shards(folder, shards))
        encoder = open_folder_encoder(folder)
    return encoder and replace(encoder, path=Path(listing.repo))
