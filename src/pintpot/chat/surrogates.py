"""JSON can carry half of a surrogate pair, which UTF-8 cannot encode."""

import re

_SURROGATE = re.compile("[\ud800-\udfff]")


def encodable(text: str, errors: str = "replace") -> str:
    """The text with "?" for each surrogate, or whatever another error handler writes."""
    return text.encode(errors=errors).decode()


def scrub(text: str) -> str:
    """The text with U+FFFD for each surrogate. It is fast enough for whole prompts."""
    if text.isascii():  # which Python knows without looking
        return text
    try:
        text.encode()  # ten times as fast as the search
    except UnicodeEncodeError:
        return _SURROGATE.sub("\ufffd", text)
    return text
