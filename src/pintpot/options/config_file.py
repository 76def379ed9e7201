"""pintpot's TOML file of settings, as keys with the text that would follow each flag."""

import json
import re
import tomllib
from collections.abc import Mapping
from typing import Any

from pintpot.core.text import straighten_quotes
from pintpot.errors import SettingsError
from pintpot.options.values import MAX_DEPTH, depth

Pairs = list[tuple[str, str]]

MAX_BYTES = 256 * 1024
TOO_DEEP = f"It nests more than {MAX_DEPTH} deep, which is the limit."

_SPACES = "[\u00a0\u2000-\u200a\u202f\u205f\u3000]"
_INVISIBLE = "[\x01-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u00ad\u200b-\u200f\u2060\ufeff\ue000\ue001]"


def normalize_text(text: str) -> str:
    """Undoes what editors and web pages do to line ends, spaces, quotes and minus signs."""
    text = re.sub("\r{1,2}\n|[\r\x85\u2028\u2029]", "\n", text)
    text = straighten_quotes(re.sub(_INVISIBLE, "", re.sub(_SPACES, " ", text)))
    return re.sub(r"(?<=[a-z][ =])[\u2010-\u2014\u2212](?=[12](?:\s|\Z))", "-", text)


def read_toml(text: str) -> Pairs:
    for spelling in (text, normalize_text(text)):
        try:
            if depth(document := tomllib.loads(spelling)) > MAX_DEPTH:
                raise SettingsError(TOO_DEEP)
            return as_pairs(document)
        except RecursionError:
            raise SettingsError(TOO_DEEP) from None
        except ValueError as error:
            problem = str(error)
    hint = " Put a Windows path in 'single quotes'." if "\\" in text else ""
    raise SettingsError(f"It is not valid TOML: {problem}.{hint}")


def as_pairs(document: Mapping[Any, Any]) -> Pairs:
    return [(str(key), _as_text(value)) for key, value in document.items() if value is not None]


def _as_text(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(_as_text, value))
    if isinstance(value, dict):
        return json.dumps(value, default=str)
    return str(value).lower() if isinstance(value, bool) else str(value)
