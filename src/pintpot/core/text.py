"""Text files as people save them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager

from pintpot.errors import SettingsError

_STRAIGHT = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e\u201f\u2033\u00ab\u00bb", '"')
    | dict.fromkeys("\u2018\u201a\u201b\u2032", "'")
    | {"\u00a0": " "}
)


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Turns a failure to read or decode a file that the user named into a message."""
    try:
        yield
    except OSError as error:
        raise SettingsError(f"Cannot read {name}: {error.strerror}.") from None
    except UnicodeError:
        raise SettingsError(f"{name} is not UTF-8. Save it as that.") from None


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that Windows tools write, with or without a BOM."""
    return data.decode(json.detect_encoding(data), errors)


def straighten_quotes(text: str) -> str:
    """Undoes an editor's smart quotes and no-break spaces. An apostrophe in a word stays."""
    return re.sub(r"(?<!\w)\u2019|\u2019(?!\w)", "'", text.translate(_STRAIGHT))
