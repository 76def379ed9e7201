"""Small text files that sit beside the weights, however an editor has saved them."""

import json
from pathlib import Path
from typing import Any

from pintpot.core.text import decode_text
from pintpot.errors import ModelError
from pintpot.formats.files import damaged, load_file

MAX_BYTES = 128 << 20  # the largest tokenizers take about a quarter of this


def read_text(path: Path) -> str:
    data = load_file(path)
    if len(data) > MAX_BYTES:
        raise damaged(path, f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return decode_text(bytes(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise damaged(path, "it is neither UTF-8 nor UTF-16") from error


def read_json(path: Path, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        return parse_object(path, read_text(path))
    except ModelError as error:
        if _ends_early(error.__cause__):
            raise ModelError(
                f"{path} is truncated: its JSON ends early. Download it again."
            ) from None
        raise


def _ends_early(error: BaseException | None) -> bool:
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated string")


def parse_object(path: Path, text: str | bytes) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"its JSON does not parse ({error})") from error
    if not isinstance(value, dict):
        raise damaged(path, "it does not hold a JSON object")
    return value
