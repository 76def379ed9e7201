"""The models that lie on this machine, in our cache and in other programs' folders.

    pintpot       CACHE/owner--repo/snapshots/HASH/FILE
    huggingface   CACHE/models--owner--repo/snapshots/COMMIT/FILE, a link into blobs/
    llama.cpp     as huggingface's; older releases wrote CACHE/owner_repo_FILE
    LM Studio     MODELS/owner/repo/FILE
    Ollama        see ollama.py

Only names and sizes are read. A folder that is missing or unreadable holds no models.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pintpot.core.cache_dir import cache_dir
from pintpot.errors import ModelError
from pintpot.formats.gguf.reader import SHARD_NAME
from pintpot.formats.hf.safetensors_file import INDEX
from pintpot.hub import ollama
from pintpot.hub.files import choose_files, list_quants, own_quants
from pintpot.hub.repository import RepoListing, hf_cache_dir, model_path, saved_listing, snapshot

DEMO_FILE = "SmolLM2-360M-Instruct-Q8_0.v1.gguf"  # raise the version when the conversion changes

Store = Literal["pintpot", "huggingface", "llama.cpp", "LM Studio", "Ollama"]


@dataclass(frozen=True)
class LocalModel:
    name: str
    store: Store
    path: Path  # what to open: a GGUF, its first shard, or a safetensors folder
    files: tuple[Path, ...]
    size: int  # bytes
    modified: float  # as time.time()
    is_whole: bool = True  # False for a download that has not finished
    snapshot: Path | None = None  # in the two caches, the folder that holds `files`

    @property
    def is_removable(self) -> bool:
        """Other programs keep records of their own files."""
        return self.store in ("pintpot", "huggingface")


def stored_models() -> Iterator[LocalModel]:
    """Every copy of every model, whole or not. Of two with one name, the first is the better."""
    yield from _model("demo", "pintpot", [cache_dir() / DEMO_FILE])
    yield from _in_cache(cache_dir(), "", "pintpot")
    yield from _in_cache(hf_cache_dir(), "models--", "huggingface")
    yield from _in_llama_cpp()
    for folder in _matching(_lm_studio_dir(), "*/*"):
        yield from _in_repository(f"{folder.parent.name}/{folder.name}", "LM Studio", folder)
    for entry in ollama.entries():
        yield from _model(entry.name, "Ollama", [entry.weights])


def file_names(folder: Path) -> list[str]:
    """Of the files at any depth. One that is still arriving has the name that it will get."""
    paths = (Path(parent, name) for parent, _, names in os.walk(folder) for name in names)
    names = {path.relative_to(folder).as_posix() for path in paths if path.name[0] != "."}
    return sorted({name.removesuffix(".part") for name in names})


def _in_cache(root: Path, prefix: str, store: Store) -> Iterator[LocalModel]:
    for home in _matching(root, f"{prefix}*--*"):
        repo = home.name.removeprefix(prefix).replace("--", "/", 1)
        listing = saved_listing(repo)
        found = [
            model
            for folder in _matching(home, "snapshots/*")
            for model in _in_repository(repo, store, folder, listing)
        ]
        current = _current_snapshots(home, listing)
        yield from sorted(found, key=lambda each: (each.snapshot not in current, -each.modified))


def _current_snapshots(home: Path, listing: RepoListing | None) -> list[Path]:
    folders = []
    with suppress(OSError, ValueError):
        folders.append(home / "snapshots" / (home / "refs" / "main").read_text().strip())
    if listing:
        for names in list_quants(listing.files).values():
            folders.append(snapshot(listing, [listing.files[name] for name in names]))
    return folders


def _in_repository(
    repo: str, store: Store, folder: Path, listing: RepoListing | None = None
) -> Iterator[LocalModel]:
    """`folder` has some of the repository's files."""
    names = file_names(folder)
    listed = {files[0]: q for q, files in list_quants(listing.files).items()} if listing else {}
    for quant, files in own_quants(names).items():
        name, paths = f"{repo}:{listed.get(files[0], quant)}", [folder / each for each in files]
        yield from _model(name, store, paths, _has_every_shard(files), folder)
    with suppress(ModelError):
        if (files := choose_files(repo, names, None))[0] == "config.json":
            paths = [folder / name for name in files]
            yield from _model(repo, store, paths, _is_whole_folder(folder, files), folder)


def _in_llama_cpp() -> Iterator[LocalModel]:
    import platformdirs

    default = platformdirs.user_cache_path("llama.cpp", appauthor=False, opinion=False)
    root = Path(os.environ.get("LLAMA_CACHE") or default)
    yield from _in_cache(root, "models--", "llama.cpp")
    for files in own_quants([path.name for path in _matching(root, "*.gguf")]).values():
        name = shard["stem"] if (shard := SHARD_NAME.fullmatch(files[0])) else Path(files[0]).stem
        yield from _model(name, "llama.cpp", [root / f for f in files], _has_every_shard(files))


def _lm_studio_dir() -> Path:
    user = Path(os.path.expanduser("~"))
    home = user / ".cache" / "lm-studio"
    if not os.path.isdir(home) or os.path.isdir(user / ".lmstudio"):
        home = user / ".lmstudio"
    with suppress(OSError, ValueError):
        home = Path((user / ".lmstudio-home-pointer").read_text("utf-8-sig").strip() or home)
    with suppress(OSError, ValueError, LookupError, TypeError):
        if chosen := json.loads((home / "settings.json").read_bytes())["downloadsFolder"]:
            return Path(os.path.expanduser(chosen))
    return home / "models"


def _model(
    name: str, store: Store, files: list[Path], is_whole: bool = True, folder: Path | None = None
) -> Iterator[LocalModel]:
    """Nothing, if none of the files is there."""
    present = {}
    for path in (each for file in files for each in (file, Path(f"{file}.part"))):
        with suppress(OSError):
            present[path] = path.stat()
    if present and (folder or files[0] in present):
        yield LocalModel(
            name,
            store,
            model_path(files[0].parent, files[0].name).absolute(),
            tuple(present),
            sum(stat.st_size for stat in present.values()),
            max(stat.st_mtime for stat in present.values()),
            is_whole and all(file in present for file in files),
            folder,
        )


def _has_every_shard(files: list[str]) -> bool:
    shard = SHARD_NAME.fullmatch(files[0])
    return shard is None or int(shard["count"]) == len(files)


def _is_whole_folder(folder: Path, files: list[str]) -> bool:
    needed: Iterable[str] = ()
    if INDEX in files:
        try:
            needed = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return False
    return set(files) >= set(needed) and bool({"tokenizer.json", "vocab.json"} & set(files))


def _matching(folder: Path, pattern: str) -> list[Path]:
    try:
        return sorted(path for path in folder.glob(pattern) if path.name[0] != ".")
    except (OSError, ValueError):
        return []
