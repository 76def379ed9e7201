"""Models from the Hugging Face hub.

    CACHE/owner--repo/listing.json         what the repository held when it was last asked
    CACHE/owner--repo/snapshots/HASH/...   one model's files; HASH covers their names and contents

A model that is already whole, here or in huggingface_hub's cache, is not downloaded again.
"""

import glob
import hashlib
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path, PurePosixPath

from pintpot.core.cache_dir import cache_dir, require_space, writing_to
from pintpot.errors import ModelError
from pintpot.hub.download import RemoteFile, TransferError, download, downloaded_bytes
from pintpot.hub.files import choose_files
from pintpot.hub.http_errors import explain_status

ConfigCheck = Callable[[Path], object]
FilesCheck = Callable[["RepoListing", list[RemoteFile]], None]
Progress = Callable[[RemoteFile, int], None]  # a file, and how many of its bytes are here


@dataclass(frozen=True)
class RepoListing:
    """The files of a repository at one commit."""

    repo: str
    commit: str
    files: dict[str, RemoteFile]

    def choose(self, quant: str | None) -> list[RemoteFile]:
        return [self.files[name] for name in choose_files(self.repo, self.files, quant)]

    def url(self, file: RemoteFile) -> str:
        from huggingface_hub import hf_hub_url

        return hf_hub_url(self.repo, file.name, revision=self.commit, endpoint=_endpoint())


def fetch_model(
    repo: str,
    quant: str | None,
    check_files: FilesCheck | None = None,
    check_config: ConfigCheck | None = None,
    progress: Progress | None = None,
) -> Path:
    """The GGUF (its first shard), or the safetensors folder.

    A check refuses a model by raising. `check_files` runs before a new download, and
    `check_config` once config.json has arrived, which is before any weights.
    """
    listing = find_or_list(repo, quant)
    if isinstance(listing, Path):
        return listing
    return fetch_listed(listing, quant, check_files, check_config, progress)


def fetch_listed(
    listing: RepoListing,
    quant: str | None,
    check_files: FilesCheck | None,
    check_config: ConfigCheck | None,
    progress: Progress | None,
) -> Path:
    """Like `fetch_model`, but only the version in `listing` will do."""
    files = listing.choose(quant)
    save_listing(listing)
    if found := _find_listed(listing.repo, quant):
        return found
    folder = snapshot(listing, files)
    if check_files and not folder.exists():
        check_files(listing, files)
    with writing_to(folder):
        _download_all(listing, files, folder, check_config, progress)
    return model_path(folder, files[0].name)


def find_or_list(repo: str, quant: str | None) -> Path | RepoListing:
    """The model's path if it is already downloaded, or else the repository's listing."""
    if found := _find_listed(repo, quant):
        return found
    try:
        return ask_hub(repo)
    except TransferError:
        if found := _find_unlisted(repo, quant):
            return found
        raise


def _endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or "https://huggingface.co"


def _cache_folder(repo: str) -> Path:
    return cache_dir() / repo.replace("/", "--")


def save_listing(listing: RepoListing) -> None:
    home = _cache_folder(listing.repo)
    files = {name: asdict(file) for name, file in listing.files.items()}
    with writing_to(home):
        text = json.dumps({"commit": listing.commit, "files": files})
        (home / "listing.part").write_text(text, encoding="utf-8")
        os.replace(home / "listing.part", home / "listing.json")


def saved_listing(repo: str) -> RepoListing | None:
    """What the repository held when a model was last downloaded from it."""
    try:
        saved = json.loads((_cache_folder(repo) / "listing.json").read_bytes())
        known = {name: RemoteFile(**file) for name, file in saved["files"].items()}
        return RepoListing(repo, saved["commit"], known)
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return None


def fetch_file(listing: RepoListing, file: RemoteFile, progress: Progress | None = None) -> Path:
    save_listing(listing)
    with writing_to(folder := snapshot(listing, [file])):
        _download_all(listing, [file], folder, None, progress)
    return folder / file.name


def _find_listed(repo: str, quant: str | None) -> Path | None:
    if (listing := saved_listing(repo)) is None:
        return None
    try:
        files = listing.choose(quant)
    except ModelError:
        return None  # the hub will say what it has now
    folder = find_snapshot(listing, files)
    return model_path(folder, files[0].name) if folder else None


def find_snapshot(listing: RepoListing, files: list[RemoteFile]) -> Path | None:
    """A folder, in either cache, that has all of these files whole."""
    shared = _hf_cache_folder(listing.repo) / "snapshots"
    folders = [snapshot(listing, files), shared / listing.commit]
    # From another commit, huggingface_hub's links serve too: it names blobs for their content.
    folders += [
        folder
        for folder in map(shared.joinpath, glob.glob("*", root_dir=shared))
        if all(_blob(folder / file.name) == (file.sha256 or file.version) for file in files)
    ]
    whole = (each for each in folders if all(_is_whole(each / f.name, f.size) for f in files))
    return next(whole, None)


def _blob(link: Path) -> str | None:
    return link.readlink().name if os.path.islink(link) else None


def _find_unlisted(repo: str, quant: str | None) -> Path | None:
    """A model in huggingface_hub's cache. With no listing, only opening it shows missing files."""
    home = _hf_cache_folder(repo)
    try:
        folder = home / "snapshots" / (home / "refs" / "main").read_text().strip()
        names = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        return model_path(folder, choose_files(repo, names, quant)[0])
    except (OSError, ModelError):
        return None


def hf_cache_dir() -> Path:
    """huggingface_hub's cache, without the cost of importing it."""
    env = os.environ.get
    hf_home = env("HF_HOME") or Path(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    root = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or Path(hf_home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(root)))


def _hf_cache_folder(repo: str) -> Path:
    return hf_cache_dir() / f"models--{repo.replace('/', '--')}"


def snapshot(listing: RepoListing, files: list[RemoteFile]) -> Path:
    # Not the commit: an edit to the README must not cost another download.
    identity = json.dumps([(file.name, file.size, file.version) for file in files])
    digest = hashlib.sha256(identity.encode()).hexdigest()[:16]
    return _cache_folder(listing.repo) / "snapshots" / digest


def _is_whole(path: Path, size: int) -> bool:
    return os.path.isfile(path) and path.stat().st_size == size


def model_path(folder: Path, first: str) -> Path:
    """What to open, given the name of a model's first file."""
    return folder if first == "config.json" else folder / first


def ask_hub(repo: str) -> RepoListing:
    from huggingface_hub.hf_api import HfApi, RepoFile

    try:
        api = HfApi(_endpoint())
        commit = api.model_info(repo, timeout=30).sha or "main"
        tree = list(api.list_repo_tree(repo, recursive=True, revision=commit))
    except Exception as error:  # which HTTP library raises depends on huggingface_hub's version
        response = getattr(error, "response", None)
        if response is not None and response.status_code in (401, 403, 404, 429):
            raise TransferError(
                explain_status(repo, response.status_code, response.headers)
            ) from error
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise TransferError(
            f"Cannot reach the hub to download {repo} ({reason}). Check the connection and any "
            "proxy, set HF_ENDPOINT to a mirror, or give the path of a file you already have."
        ) from error
    files = {}
    for entry in tree:
        if isinstance(entry, RepoFile) and _stays_inside(entry.path):
            sha256 = entry.lfs.sha256 if entry.lfs else None
            files[entry.path] = RemoteFile(entry.path, entry.size, entry.blob_id, sha256)
    return RepoListing(repo, commit, files)


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not (path.is_absolute() or ".." in path.parts or "\\" in name or ":" in name)


def _download_all(
    listing: RepoListing,
    files: list[RemoteFile],
    folder: Path,
    check_config: ConfigCheck | None,
    progress: Progress | None,
) -> None:
    for file in files:
        if not _is_whole(folder / file.name, file.size):
            (folder / file.name).unlink(missing_ok=True)
    remaining = sum(file.size - downloaded_bytes(folder / file.name) for file in files)
    require_space(folder, remaining)
    heading = f"Downloading {remaining / 1e9:.2f} GB of {listing.repo} to {folder}"
    with nullcontext(progress) if progress else _bars(heading) as show:
        for file in files:
            target = folder / file.name
            if not target.exists():
                download(listing.url(file), file, target, partial(show, file))
            if check_config and file.name == "config.json":
                check_config(target)


@contextmanager
def _bars(heading: str) -> Iterator[Progress]:
    from rich import progress
    from rich.console import Console

    print(heading, file=sys.stderr)
    tasks: dict[RemoteFile, progress.TaskID] = {}
    bars = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    )

    def show(file: RemoteFile, done: int) -> None:
        if file not in tasks:
            name = PurePosixPath(file.name).name
            tasks[file] = bars.add_task(name, total=file.size, completed=done)
        bars.update(tasks[file], completed=done)

    with bars:
        yield show
