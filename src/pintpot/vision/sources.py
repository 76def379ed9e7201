"""The places where a model's vision encoder may be: in it, beside it, or in its repository."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path, PurePath

from pintpot.core.hub_names import names_a_hub_file
from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.gguf.reader import SHARD_NAME
from pintpot.formats.hf.safetensors_file import INDEX
from pintpot.formats.mmproj import encoder_shards, open_folder_encoder, open_mmproj
from pintpot.hub.download import RemoteFile
from pintpot.hub.files import name_words
from pintpot.hub.locate import repository_of
from pintpot.hub.preview import hollow_folder, hollow_gguf, write_hollow
from pintpot.hub.repository import Listing, fetch_file, find_file, find_or_list, saved_listing

# Best first. The first two are alike in size and quality, and a GPU reads F16 as it is.
_PRECISIONS = ("f16", "bf16", "q8_0", "f32")


@dataclass(frozen=True)
class EncoderSource:
    name: str
    look: Callable[[], Checkpoint | None]  # None: a folder that turns out to hold no encoder
    fetch: Callable[[], Checkpoint] | None = None  # if `look` gives only the headers
    doubtful: bool = False  # it seems to be named for another model


def given_source(mmproj: str) -> EncoderSource:
    """--mmproj names a file, a safetensors folder, or `owner/repo:FILE`."""
    path = Path(os.path.expanduser(mmproj))
    if os.path.isdir(path):
        return EncoderSource(mmproj, partial(open_folder_encoder, path))
    if os.path.exists(path) or not names_a_hub_file(mmproj):
        return EncoderSource(mmproj, partial(open_mmproj, path))
    repo, _, name = mmproj.partition(":")
    saved = saved_listing(repo)
    listing = saved if saved and name in saved.files else find_or_list(repo, name)
    if isinstance(listing, Path):  # a language model's name, which opening it will say
        return EncoderSource(mmproj, partial(open_mmproj, listing))
    if name not in listing.files:
        encoders = ", ".join(sorted(each for each in listing.files if "mmproj" in each.lower()))
        raise ModelError(
            f"{repo} has no file {name}. Its vision encoders are: {encoders or 'none'}."
        )
    return _on_hub(repo, listing, listing.files[name])


def nearby_sources(model: str, checkpoint: Checkpoint) -> Iterator[EncoderSource]:
    """The likeliest first. The hub is asked only when those here have been passed over."""
    path = checkpoint.path
    if path.is_dir():
        yield EncoderSource(str(path), partial(open_folder_encoder, path))
        return
    if path.exists():
        # Publishers put the shards of a large quant in a folder of their own.
        folders = path.parents[: 2 if SHARD_NAME.fullmatch(path.name) else 1]
        files = (str(file) for folder in folders for file in folder.glob("*"))
        for name, doubtful in _ranked(files, checkpoint):
            yield EncoderSource(name, partial(open_mmproj, Path(name)), doubtful=doubtful)
    if hub := repository_of(model):
        repo, listing = hub
        if checkpoint.path.suffix.lower() != ".gguf":
            yield EncoderSource(repo, partial(_preview_folder, repo, listing))
            return
        for name, _ in _ranked(listing.files, checkpoint)[:1]:
            yield _on_hub(repo, listing, listing.files[name])


def _ranked(names: Iterable[str], checkpoint: Checkpoint) -> list[tuple[str, bool]]:
    """The mmproj files, each with whether its name has words that the model's names lack."""
    known = name_words(f"{checkpoint.path.name} {checkpoint.name}")
    ranks = {}
    for name in names:
        base = PurePath(name).name.lower()
        if "mmproj" in base and base.endswith(".gguf") and not base.startswith("."):
            words, kinds = name_words(base), re.findall(r"b?f16|f32|q8_0", base)
            precision = _PRECISIONS.index(kinds[-1]) if kinds else len(_PRECISIONS)
            ranks[name] = len(words - known), -len(words & known), precision, name
    return [(name, ranks[name][0] > 0) for name in sorted(ranks, key=ranks.__getitem__)]


def _on_hub(repo: str, listing: Listing, file: RemoteFile) -> EncoderSource:
    name = f"{repo}/{file.name}"
    if path := find_file(repo, listing, file):
        return EncoderSource(name, partial(open_mmproj, path))

    def look() -> Checkpoint:
        return open_mmproj(Path(name), hollow_gguf(listing.url(repo, file), file, Path(name)))

    return EncoderSource(name, look, lambda: open_mmproj(fetch_file(repo, listing, file)))


def _preview_folder(repo: str, listing: Listing) -> Checkpoint | None:
    with hollow_folder(repo) as folder:

        def write(names: Iterable[str]) -> None:
            for file in filter(None, map(listing.files.get, names)):
                write_hollow(listing.url(repo, file), file, folder / file.name)

        write(["config.json", INDEX])
        shards = [name for name in listing.files if re.fullmatch(r"[^/]+\.safetensors", name)]
        write(encoder_shards(folder, shards))
        encoder = open_folder_encoder(folder)
    return encoder and replace(encoder, path=Path(repo))
