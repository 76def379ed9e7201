"""Finding an MTP layer that is a file of its own: named, beside the model, or in its repository."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PurePath

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.gguf.reader import SHARD_NAME
from pintpot.hub.files import is_mtp_file, name_words, quant_bits
from pintpot.hub.locate import repository_of
from pintpot.hub.preview import hollow_gguf
from pintpot.hub.repository import fetch_file, find_file
from pintpot.models import (
    attach_mtp_file,
    family_of,
    has_mtp,
    is_mtp_only,
    open_headers,
)
from pintpot.options.declared import SpeculationOptions

ENOUGH_BITS = 8  # a wider layer drafts no better, and more slowly


def with_mtp(
    model: str, given: SpeculationOptions, checkpoint: Checkpoint, download: bool
) -> Checkpoint:
    """Trouble becomes its `mtp_problem`. Without `download`, a layer on the hub reads as zeros.

    One that is here is attached even if nothing drafts, so that the model, and so its saved
    prompts, do not change with --spec-type.
    """
    try:
        if named := given.spec_draft_model:
            return attach_mtp_file(checkpoint, open_headers(Path(os.path.expanduser(named))))
        if has_mtp(checkpoint) or not family_of(checkpoint).add_mtp:
            return checkpoint
        if checkpoint.path.suffix.lower() != ".gguf":
            return checkpoint
        found = _from_folder(checkpoint)
        return found if found.mtp_file else _from_hub(model, given, found, download)
    except ModelError as error:
        return replace(checkpoint, mtp_problem=str(error))


def _from_folder(checkpoint: Checkpoint) -> Checkpoint:
    problem = checkpoint.mtp_problem
    for name in _ranked(_files_beside(checkpoint.path), checkpoint):
        try:
            if is_mtp_only(draft := open_headers(Path(name))):  # whole models have such names too
                return attach_mtp_file(checkpoint, draft)
        except ModelError as error:
            if not _foreign_words(name, checkpoint):  # a folder may hold other models' layers
                problem = problem or str(error)
    return replace(checkpoint, mtp_problem=problem)


def _files_beside(model: Path) -> Iterator[str]:
    """Publishers put the shards of a large quant in a folder of their own, and layers in MTP/."""
    if model.exists():
        for folder in model.absolute().parents[: 2 if SHARD_NAME.fullmatch(model.name) else 1]:
            yield from map(str, [*folder.glob("*"), *folder.glob("[Mm][Tt][Pp]/*")])


def _from_hub(
    model: str, given: SpeculationOptions, checkpoint: Checkpoint, download: bool
) -> Checkpoint:
    if not (hub := repository_of(model)):
        return checkpoint
    repo, listing = hub
    by_size = sorted(listing.files, key=lambda name: listing.files[name].size)
    files = [listing.files[name] for name in _ranked(by_size, checkpoint)]
    if here := next(filter(None, (find_file(repo, listing, file) for file in files)), None):
        return attach_mtp_file(checkpoint, open_headers(here))
    if not (files and given.may_use_mtp):
        return checkpoint
    name = Path(repo, files[0].name)
    header = open_headers(name, hollow_gguf(listing.url(repo, files[0]), files[0], name))
    if not is_mtp_only(header):
        return checkpoint
    joined = attach_mtp_file(checkpoint, header)
    if not download:
        return joined
    return attach_mtp_file(checkpoint, open_headers(fetch_file(repo, listing, files[0])))


def _ranked(names: Iterable[str], checkpoint: Checkpoint) -> list[str]:
    """The MTP files: first those named for this model, and of those the nearest to it in bits."""
    tensors = checkpoint.tensors.values()
    stored = 8 * sum(each.data.nbytes for each in tensors)
    bits = min(stored / max(sum(math.prod(each.shape) for each in tensors), 1), ENOUGH_BITS)

    def rank(name: str) -> tuple[int, float]:
        return len(_foreign_words(name, checkpoint)), abs((quant_bits(name) or 16) - bits)

    return sorted(filter(is_mtp_file, names), key=rank)


def _foreign_words(name: str, checkpoint: Checkpoint) -> set[str]:
    """Those of a file's name that the model's names lack. "shared" means: without the head."""
    own = name_words(re.sub(r"(?i)^mtp|shared", " ", PurePath(name).name))
    return own - name_words(checkpoint.path.name) - name_words(checkpoint.name)
