"""Standard input, output and error, which may be closed, full, or in another encoding."""

import codecs
import io
import os
import sys

from pintpot.errors import PintpotError


def mend_streams() -> None:
    """Stand in for closed streams, and let no character be an error."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115  (lives as long as we do)
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")


def decode(data: bytes) -> str:
    """UTF-8, or after its byte-order mark the UTF-16 that Windows tools write."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    encoding = "utf-16" if wide else "utf-8-sig"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        notice("pintpot: warning: the input is not valid UTF-8. The bad bytes were replaced.")
        return data.decode(encoding, errors="replace")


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


def discard_stdout() -> None:
    """After a failed write, so that Python's last flush does not fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
