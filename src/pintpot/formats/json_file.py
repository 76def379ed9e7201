"""Small text files that sit beside the weights, however an editor has saved them."""

import json
from pathlib import Path
from typing import Any

from pintpot.formats.files import damaged, load_file

MAX_BYTES = 128 << 20  # the largest tokenizers take about a quarter of this


def read_text(path: Path) -> str:
    data = load_file(path)
    if len(data) > MAX_BYTES:
        raise damaged(path, f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return str(data, json.detect_encoding(bytes(data[:4]))).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise damaged(path, "it is neither UTF-8 nor UTF-16") from error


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
