"""Deleting a model from our cache and from huggingface_hub's."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from pintpot.errors import ModelError
from pintpot.formats.files import load_file
from pintpot.formats.gguf.header import parse_header
from pintpot.hub.files import is_mmproj_file, is_mtp_file
from pintpot.hub.local import matching, not_found
from pintpot.hub.stores import LocalModel, file_names, stored_models

_HOW_TO_REMOVE = {
    "Ollama": "Run `ollama rm {name}`.",
    "LM Studio": "Delete it in LM Studio, under My Models.",
    "llama.cpp": "Delete {path} yourself.",
}


@dataclass(frozen=True)
class Removal:
    """What `delete` would delete."""

    name: str
    copies: tuple[LocalModel, ...]
    files: tuple[Path, ...]
    size: int  # the bytes that come free

    def delete(self) -> None:
        from filelock import FileLock, Timeout

        ours = [copy.snapshot for copy in self.copies if copy.store == "pintpot" and copy.snapshot]
        try:
            with ExitStack() as locks:
                for folder in ours:
                    locks.enter_context(FileLock(folder / ".lock", timeout=0))
                for file in self.files:
                    file.unlink(missing_ok=True)
        except Timeout:
            raise ModelError(f"{self.name} is being downloaded. Stop that first.") from None
        except OSError as error:
            raise ModelError(
                f"Cannot delete {error.filename}: {error.strerror}. Check who owns it, and stop "
                "any server that has it loaded."
            ) from error
        for copy in self.copies:
            if copy.snapshot:
                _tidy(copy.snapshot.parent, self.files)


def plan_removal(name: str) -> Removal:
    """Of every copy in the two caches, whole or not. Nothing is deleted yet."""
    stored = list(stored_models())
    found = matching(name, stored)
    if not found:
        raise not_found(name)
    if len(names := sorted({each.name.lower(): each.name for each in found}.values())) > 1:
        raise ModelError(f"{name} could be several models. Name one: {', '.join(names)}.")
    if not (copies := [each for each in found if each.is_removable]):
        model = found[0]
        how = _HOW_TO_REMOVE[model.store].format(name=model.name, path=model.path)
        raise ModelError(f"{model.name} belongs to {model.store}, so pintpot leaves it. {how}")
    return removal_of(copies, stored)


def removal_of(copies: list[LocalModel], stored: list[LocalModel]) -> Removal:
    """A repository's vision encoders and MTP layers go with the last of its models."""
    files = [file for copy in copies for file in copy.files]
    kept = {_repo(each) for each in stored if each.is_removable and each not in copies}
    for copy in copies:
        if copy.snapshot and _repo(copy) not in kept:
            files += _companions(copy.snapshot.parent)
    homes = {copy.snapshot.parent.parent for copy in copies if copy.snapshot}
    for file in files:
        home = next((each for each in homes if each in file.parents), file.parent)
        if not file.parent.resolve().is_relative_to(home.resolve()):
            raise ModelError(
                f"{copies[0].name} is only linked into the cache, so pintpot leaves it. Its files "
                f"are in {file.parent.resolve()}."
            )
    files += [blob for home in homes for blob in _blobs_of_only(home, set(files))]
    files = list(dict.fromkeys(files))
    size = sum(file.stat().st_size for file in files if not file.is_symlink())
    return Removal(copies[0].name, tuple(copies), tuple(files), size)


def _repo(model: LocalModel) -> str:
    return model.name.partition(":")[0].lower()


def _companions(snapshots: Path) -> Iterator[Path]:
    for folder in snapshots.iterdir():
        for name in file_names(folder):
            if is_mmproj_file(name) or (
                is_mtp_file(name) and not _may_be_whole_model(folder / name)
            ):
                yield from filter(os.path.lexists, (folder / name, folder / f"{name}.part"))


def _may_be_whole_model(path: Path) -> bool:
    """Some are called MTP-*. An MTP layer's own file lacks the first layer."""
    try:
        tensors = parse_header(path, load_file(path)).tensors
    except ModelError:  # perhaps another program's quant, unless it has yet to arrive
        return path.exists()
    return any(tensor.name.startswith("blk.0.") for tensor in tensors)


def _blobs_of_only(home: Path, doomed: set[Path]) -> set[Path]:
    """The repository's blobs that no other link leads to. A link out of it is never followed."""
    links = [path for path in (home / "snapshots").rglob("*") if path.is_symlink()]

    def blobs(of: Iterable[Path]) -> set[Path]:
        return {link.resolve() for link in of} & set((home / "blobs").resolve().glob("*"))

    return blobs(doomed.intersection(links)) - blobs(set(links) - doomed)


def _tidy(snapshots: Path, deleted: tuple[Path, ...]) -> None:
    """huggingface_hub takes a ref with no snapshot for damage."""
    folders = {each for file in deleted for each in file.parents if snapshots in each.parents}
    for folder in sorted(folders, reverse=True):
        with suppress(OSError):
            if all(path.name == ".lock" for path in folder.iterdir()):
                (folder / ".lock").unlink(missing_ok=True)
                folder.rmdir()
    with suppress(OSError, ValueError):
        for ref in (snapshots.parent / "refs").rglob("*"):
            if ref.is_file() and not (snapshots / ref.read_text().strip()).exists():
                ref.unlink()
    with suppress(OSError):
        if not any(snapshots.iterdir()):  # the next download then asks what is new
            (snapshots.parent / "listing.json").unlink(missing_ok=True)
