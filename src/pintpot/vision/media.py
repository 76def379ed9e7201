"""Loading an image from a data URL, or from a host or folder that the operator allows."""

import base64
import io
import os
import re
import stat
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote, unquote_to_bytes
from urllib.request import url2pathname

from pintpot.core.config import MediaConfig
from pintpot.errors import RequestError, SettingsError
from pintpot.vision.fetching import SEND_AS_DATA, AllowedHosts, fetch
from pintpot.vision.image_file import MAX_FILE_BYTES

MAX_NAMED_BYTES = 128 << 20
FETCH_SECONDS = 30.0

_SCHEME = re.compile(r"\s*([a-zA-Z][a-zA-Z0-9+.-]{0,20}):")
_BARE_BASE64 = ("iVBORw", "/9j/", "UklGR")  # PNG, JPEG and WebP; llama-server takes these


@dataclass
class MediaBudget:
    """The bytes and time that one request has left, for all its files and URLs."""

    size: int = MAX_NAMED_BYTES
    seconds: float = FETCH_SECONDS


class MediaLoader:
    def __init__(self, config: MediaConfig) -> None:
        """Needs no model, so that a mistake does not wait for a download."""
        self._hosts = AllowedHosts(config.hosts, config.allow_private)
        self._folder = _folder(config.folder) if config.folder else None

    def read(self, source: object, allowance: MediaBudget) -> bytes:
        """Only text can come from a client. Anything else is from Python, and so is trusted."""
        if isinstance(source, str):
            return self._read_url(source, allowance)
        if isinstance(source, bytes | bytearray | memoryview):
            return bytes(source)
        if isinstance(source, os.PathLike):
            return read_file(Path(source))
        if hasattr(source, "getexif") and hasattr(source, "save"):  # a Pillow image
            return _as_png(source)
        raise RequestError(f"An image cannot be of type {type(source).__name__}. {SEND_AS_DATA}")

    def _read_url(self, url: str, allowance: MediaBudget) -> bytes:
        if url.startswith(_BARE_BASE64):
            return _from_base64(url)
        found = _SCHEME.match(url)
        scheme, rest = (found[1].lower(), url[found.end() :]) if found else ("", url)
        if scheme == "data":
            form, _, data = rest.partition(",")
            encoded = form.strip().lower().endswith("base64")
            return (
                _from_base64(data) if encoded else unquote_to_bytes(data.encode(errors="replace"))
            )
        if scheme in ("http", "https"):
            began = time.monotonic()
            content = fetch(url.strip(), self._hosts, MAX_FILE_BYTES, allowance.seconds)
            allowance.seconds -= time.monotonic() - began
        elif scheme == "file":
            content = self._read_in_folder(rest.removeprefix("//"))
        else:
            raise RequestError(
                f"The image {url!r:.80} is not a URL that pintpot reads. {SEND_AS_DATA}"
            )
        allowance.size -= len(content)
        if allowance.size < 0:
            raise RequestError(
                f"The images that the request names are over {MAX_NAMED_BYTES >> 20} MiB in all. "
                "Send fewer, or smaller ones."
            )
        return content

    def _read_in_folder(self, name: str) -> bytes:
        """llama-server's names are relative to the folder, and vLLM's absolute."""
        if self._folder is None:
            raise RequestError(
                f"This server reads no local files. {SEND_AS_DATA}, or start it with "
                "--media-path FOLDER."
            )
        try:
            path = Path(os.path.abspath(self._folder / url2pathname(name)))
            real = self._folder.resolve()
            # By its name first: on Windows, even looking at \\host\share connects to that host.
            inside = path.is_relative_to(self._folder) or path.is_relative_to(real)
            inside = inside and (path := path.resolve()).is_relative_to(real)
        except (OSError, ValueError, RuntimeError):
            inside = False
        if not inside:
            raise RequestError(
                f"The image {name!r:.200} is not inside --media-path. Name a file in that folder."
            )
        return read_file(path, name)


def read_file(path: Path, name: str = "") -> bytes:
    """A pipe or a device could keep the caller for ever, so it must be an ordinary file."""
    problem = f"The image {name or str(path)!r:.200}"
    try:
        path = path.expanduser()
        if not stat.S_ISREG(path.stat().st_mode):
            raise RequestError(f"{problem} is not a file. Name a PNG, JPEG or WebP file.")
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise RequestError(f"{problem} cannot be read ({reason}). Check the path.") from None
    if len(content) > MAX_FILE_BYTES:
        raise RequestError(f"{problem} is over {MAX_FILE_BYTES >> 20} MiB. Scale it down.")
    return content


def _as_png(image: Any) -> bytes:
    """Encodes a Pillow image. A photo that is too large as a PNG is scaled down first."""
    try:
        exif = image.getexif()
        if image.mode not in ("L", "I;16", "RGB"):
            image = image.convert("RGBA")
        while True:
            file = io.BytesIO()
            image.save(file, "PNG", compress_level=1, exif=exif)
            if file.tell() <= MAX_FILE_BYTES:
                return file.getvalue()
            image = image.resize([side * 2 // 3 for side in image.size])
    except Exception as error:  # it reads its file only now, and its parsers raise many kinds
        raise RequestError(f"The Pillow image cannot be read ({error}). Open it again.") from error


def _folder(name: str) -> Path:
    folder = Path(os.path.abspath(os.path.expanduser(name)))
    if not os.path.isdir(folder):
        raise SettingsError(f"--media-path {name} is not a folder. Make it, or name another.")
    return folder


def _from_base64(text: str) -> bytes:
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:  # as wrapped by `base64`, escaped for a URL, or without its padding
        text = "".join(unquote(text).split()).rstrip("=")
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), b"-_", validate=True)
    except ValueError:
        raise RequestError("The image's data is not valid base64. Encode the file again.") from None
