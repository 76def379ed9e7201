"""Small text files that sit beside the weights, however an editor has saved them."""

import json
from pathlib import Path
from typing import Any

from pintpot.formats.files import damaged, load_file


def read_text(path: Path) -> str:
    try:
        return str(load_file(path), "utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise damaged(path, "it is not UTF-8") from error


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    return parse_object(path, read_text(path))


def parse_object(path: Path, text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its JSON does not parse ({error})") from error
    if not isinstance(value, dict):
        raise damaged(path, "it does not hold a JSON object")
    return value
