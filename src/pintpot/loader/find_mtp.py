"""Finding an MTP layer that is a file of its own: named, beside the model, or in its repository."""

import math
import os
from dataclasses import replace
from pathlib import Path

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.hub.companions import Companion, mtp_files
from pintpot.hub.locate import listing_for
from pintpot.hub.repository import RepoListing
from pintpot.loader.attach_mtp import attach_mtp_file, is_mtp_only
from pintpot.loader.local import has_mtp, open_headers
from pintpot.loader.remote_headers import companion_header
from pintpot.models.families import family_of
from pintpot.options.declared import SpeculationOptions

ENOUGH_BITS = 8  # a wider layer drafts no better, and more slowly


def with_mtp(
    model: str, given: SpeculationOptions, checkpoint: Checkpoint, download: bool
) -> Checkpoint:
    """Errors go into `mtp_problem`. Without `download`, a layer on the hub reads as zeros.

    A layer that is already on disk is attached even if speculation is off, so that the model, and
    with it the key of its saved prompts, does not change with --spec-type.
    """
    try:
        if named := given.spec_draft_model:
            return attach_mtp_file(checkpoint, open_headers(Path(os.path.expanduser(named))))
        is_gguf = checkpoint.path.suffix.lower() == ".gguf"
        if has_mtp(checkpoint) or not (family_of(checkpoint).add_mtp and is_gguf):
            return checkpoint
        found = _from_folder(checkpoint)
        return found if found.mtp_file else _from_hub(model, given, found, download)
    except ModelError as error:
        return replace(checkpoint, mtp_problem=str(error))


def _from_folder(checkpoint: Checkpoint) -> Checkpoint:
    problem = checkpoint.mtp_problem
    for file in _candidates(checkpoint.path.absolute(), checkpoint):
        try:
            if is_mtp_only(draft := open_headers(Path(file.name))):  # a model may have such a name
                return attach_mtp_file(checkpoint, draft)
        except ModelError as error:
            if not file.foreign_words:  # a folder may hold other models' layers
                problem = problem or str(error)
    return replace(checkpoint, mtp_problem=problem)


def _from_hub(
    model: str, given: SpeculationOptions, checkpoint: Checkpoint, download: bool
) -> Checkpoint:
    files = _candidates(listing, checkpoint) if (listing := listing_for(model)) else []
    if here := next(filter(None, map(Companion.find, files)), None):
        return attach_mtp_file(checkpoint, open_headers(here))
    if not (files and given.may_use_mtp):
        return checkpoint
    if not is_mtp_only(header := open_headers(*companion_header(files[0]))):
        return checkpoint
    joined = attach_mtp_file(checkpoint, header)  # which checks it before the download
    return attach_mtp_file(checkpoint, open_headers(files[0].fetch())) if download else joined


def _candidates(place: Path | RepoListing, checkpoint: Checkpoint) -> list[Companion]:
    tensors = checkpoint.tensors.values()
    stored = 8 * sum(each.data.nbytes for each in tensors)
    bits = min(stored / max(sum(math.prod(each.shape) for each in tensors), 1), ENOUGH_BITS)
    return mtp_files(place, f"{checkpoint.path.name} {checkpoint.name}", bits)
