"""Standard input, output and error, which may be closed, full, or in another encoding."""

import io
import os
import sys

from pintpot.core.text import decode_text, reading
from pintpot.errors import PintpotError, SettingsError


def mend_streams() -> None:
    """Stand in for closed streams, and let no character be an error."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115  (lives as long as we do)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def read_text(
    path: str, max_bytes: int, fix: str = "Give only the part that starts the server."
) -> str:
    """A file, or standard input for `-`."""
    name = "Standard input" if path == "-" else path
    with reading(name):
        if path == "-":
            data = sys.stdin.buffer.read(max_bytes + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(max_bytes + 1)
    if data.startswith(b"GGUF\x03\0"):
        raise SettingsError(f"{name} is a model, not text. To serve it: pintpot serve -m {path}")
    if len(data) > max_bytes:
        raise SettingsError(f"{name} is larger than the limit of {max_bytes // 1024:,} KiB. {fix}")
    text = decode_text(data, "replace")
    if text.count("\ufffd") > data.count("\ufffd".encode()):
        warn("the input is not valid UTF-8. The bad bytes were replaced.")
    return text


def output(text: str) -> None:
    try:
        print(text, end="", flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        discard_stdout()
        raise PintpotError(f"Cannot write to standard output: {error.strerror}.") from None


def notice(text: str, end: str = "\n") -> None:
    print(text, end=end, file=sys.stderr, flush=True)


def warn(*warnings: str) -> None:
    for warning in warnings:
        notice(f"pintpot: warning: {warning}")


def discard_stdout() -> None:
    """After a failed write, so that Python's last flush does not fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
