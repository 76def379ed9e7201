"""Finds calls in a model's raw text, by a method that shares nothing with either server's."""

import json
import re
from contextlib import suppress
from typing import Any

TAG = re.compile(r"<\|?tool_call\|?>")
_OBJECT = re.compile(r'\{\s*"(name|arguments)"')


def written_calls(text: str) -> list[tuple[str, Any]]:
    """The JSON objects with a name and arguments, after the first tag of a call."""
    calls, tag = [], TAG.search(text)
    at = tag.end() if tag else len(text)
    while found := _OBJECT.search(text, at):
        at = found.end()
        with suppress(ValueError, KeyError):
            call, end = json.JSONDecoder(strict=False).raw_decode(text, found.start())
            calls.append((call["name"], call["arguments"]))
            at = end
    return calls
