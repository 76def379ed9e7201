"""Text files as people save them."""

import json
import re

_STRAIGHT = str.maketrans(
    dict.fromkeys("\u201c\u201d\u201e\u201f\u2033\u00ab\u00bb", '"')
    | dict.fromkeys("\u2018\u201a\u201b\u2032", "'")
    | {"\u00a0": " "}
)


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, or the UTF-16 that Windows tools write, with or without a BOM."""
    return data.decode(json.detect_encoding(data), errors)


def straighten_quotes(text: str) -> str:
    """Undoes an editor's smart quotes and no-break spaces. An apostrophe in a word stays."""
    return re.sub(r"(?<!\w)\u2019|\u2019(?!\w)", "'", text.translate(_STRAIGHT))
