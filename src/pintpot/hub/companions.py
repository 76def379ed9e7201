"""Finding the files that go with a model, beside it or in its repository: mmproj and MTP GGUFs.

Only names are looked at here. Whoever opens a file checks that it matches the model.
"""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from pintpot.formats.gguf.reader import SHARD_NAME
from pintpot.hub import ollama
from pintpot.hub.files import is_mmproj_file, is_mtp_file, quant_bits
from pintpot.hub.repository import RepoListing, fetch_file, find_snapshot

# Best first. The first two are alike in size and quality, and a GPU reads F16 as it is.
_MMPROJ_TYPES = ("f16", "bf16", "q8_0", "f32")
_GENERIC_WORDS = re.compile(
    r"mmproj|model|gguf|\b(ud-)?(b?fp?16|fp?32|i?q\d\w*|mxfp4\w*|nvfp4)\b", re.IGNORECASE
)


@dataclass(frozen=True)
class Companion:
    name: str  # its path, or its name in `listing`
    listing: RepoListing | None = None
    foreign_words: int = 0  # words in its name that the model's names lack

    def find(self) -> Path | None:
        """Its path, or None if it has yet to be downloaded."""
        if self.listing is None:
            return Path(self.name)
        folder = find_snapshot(self.listing, [self.listing.files[self.name]])
        return folder / self.name if folder else None

    def fetch(self) -> Path:
        assert self.listing is not None
        return fetch_file(self.listing, self.listing.files[self.name])


def mtp_files(place: Path | RepoListing, model_names: str, bits: float) -> list[Companion]:
    """Best first. Of those named for the model, that is the one nearest to `bits` a weight."""
    names = filter(is_mtp_file, _names(place, "[Mm][Tt][Pp]/*"))
    return _ranked(place, names, model_names, lambda name: abs((quant_bits(name) or 16) - bits))


def mmproj_files(place: Path | RepoListing, model_names: str) -> list[Companion]:
    """Best first. Of those named for the model, that is the most specific, in the best type."""

    def rank(name: str) -> tuple[int, int, str]:
        base = PurePath(name).name.lower()
        types = re.findall(r"b?f16|f32|q8_0", base)
        precision = _MMPROJ_TYPES.index(types[-1]) if types else len(_MMPROJ_TYPES)
        return -len(_words(base) & _words(model_names)), precision, name

    if isinstance(place, Path) and place.name.startswith("sha256-"):
        paired = {entry.projector for entry in ollama.entries() if entry.weights == place}
        return [Companion(str(path)) for path in paired if path]
    return _ranked(place, filter(is_mmproj_file, _names(place)), model_names, rank)


def _names(place: Path | RepoListing, *more_patterns: str) -> list[str]:
    """A repository's files, smallest first, or the files beside the model at this path."""
    if isinstance(place, RepoListing):
        return sorted(place.files, key=lambda name: place.files[name].size)
    # Publishers put the shards of a large quant in a folder of their own.
    folders = (
        place.parents[: 2 if SHARD_NAME.fullmatch(place.name) else 1] if place.exists() else []
    )
    patterns = "*", *more_patterns
    return [str(file) for folder in folders for each in patterns for file in folder.glob(each)]


def _ranked(
    place: Path | RepoListing,
    names: Iterable[str],
    model_names: str,
    tie_break: Callable[[str], Any],
) -> list[Companion]:
    listing = place if isinstance(place, RepoListing) else None
    known, found = _words(model_names), []
    for name in names:
        base = PurePath(name).name
        if is_mtp_file(base):  # "shared" means that the file has no head of its own
            base = re.sub(r"(?i)^mtp|shared", " ", base)
        found.append(Companion(name, listing, len(_words(base) - known)))
    return sorted(found, key=lambda file: (file.foreign_words, tie_break(file.name)))


def _words(name: str) -> set[str]:
    """The words that tell which model a file belongs to."""
    return set(re.findall(r"[a-z0-9]+(?:\.\d+)?", _GENERIC_WORDS.sub(" ", name.lower())))
