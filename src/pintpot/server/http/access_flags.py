"""From the flags that control access to an `Access`. Mistakes are caught before the model loads."""

import socket
from pathlib import Path
from urllib.parse import urlsplit

from pintpot.core.text import decode_text, reading
from pintpot.errors import SettingsError
from pintpot.server.http.access import Access, host_name


def access_from(
    host: str,
    exposed: bool,
    api_key: str | None = None,
    api_key_file: str | None = None,
    allowed_hosts: str | None = None,
    cors_origins: str | None = None,
    tls: bool = False,
) -> Access:
    keys = _split(api_key) + (_read_keys(api_key_file) if api_key_file else [])
    return Access(
        keys,
        {host_name(name.rpartition("://")[2]) for name in _split(allowed_hosts)} - {""},
        {_origin(origin) for origin in _split(cors_origins)},
        exposed,
        {host.lower(), socket.gethostname().lower()},
        tls,
    )


def _split(text: str | None) -> list[str]:
    return [item.strip() for item in (text or "").split(",") if item.strip()]


def _read_keys(path: str) -> list[str]:
    with reading(f"--api-key-file {path}"):
        text = decode_text(Path(path).expanduser().read_bytes())
    lines = (line.strip() for line in text.splitlines())
    if keys := [line for line in lines if line and not line.startswith("#")]:
        return keys
    raise SettingsError(f"--api-key-file {path} holds no key. Put one on each line.")


def _origin(text: str) -> str:
    """As a browser writes it: no path, and no port that is the scheme's own."""
    if text in ("*", "null"):
        return text
    try:
        url = urlsplit(text.lower())
    except ValueError:
        url = urlsplit("")
    if not url.scheme or not url.netloc or "*" in url.netloc:
        raise SettingsError(
            f"--cors-origins takes origins such as http://localhost:3000, or *, not '{text}'."
        )
    usual_port = {"http": ":80", "https": ":443"}.get(url.scheme, "")
    return f"{url.scheme}://{url.netloc.removesuffix(usual_port)}"
