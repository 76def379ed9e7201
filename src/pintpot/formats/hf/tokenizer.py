"""The vocabulary and chat template of a Hugging Face folder."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from pintpot.formats.checkpoint import Vocabulary
from pintpot.formats.files import damaged
from pintpot.formats.hf.json_file import read_json, read_text

_NORMAL, _CONTROL, _USER_DEFINED, _UNUSED, _BYTE = 1, 3, 4, 5, 6  # gguf.TokenType
_GEMMAS_NORMALIZER = {"type": "Replace", "pattern": {"String": " "}, "content": "\u2581"}


def read_template(folder: Path) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    for name in ("tokenizer_config.json", "chat_template.json"):
        match read_json(folder / name, optional=True).get("chat_template"):
            case str(template):
                return template
            case list(named):
                for entry in named:
                    if isinstance(entry, dict) and entry.get("name") == "default":
                        return str(entry.get("template"))
    return None


def read_vocabulary(
    folder: Path, pre_tokenizer: str | None, rows: int, named_ids: Mapping[str, Any]
) -> Vocabulary | None:
    """Padded to the embedding's `rows`. None if the folder has no BPE that we know."""
    try:
        return _vocabulary(folder, pre_tokenizer, rows, named_ids)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise damaged(folder, f"its tokenizer files are malformed ({error})") from error


def _vocabulary(
    folder: Path, pre_tokenizer: str | None, rows: int, named_ids: Mapping[str, Any]
) -> Vocabulary | None:
    spec = _tokenizer_spec(folder)
    if spec is None or "merges" not in spec["model"]:
        return None
    is_gemma = bool(spec["model"].get("byte_fallback"))
    if is_gemma and spec.get("normalizer") != _GEMMAS_NORMALIZER:  # others put a space first
        return None
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    added = _added_tokens(folder, spec, settings)
    ids = spec["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    tokens: list[str | None] = [None] * rows
    for text, index in ids.items():
        if not 0 <= index < rows:
            raise ValueError(f"token {index} is outside the model's {rows} embeddings")
        tokens[index] = text
    kinds = np.array([_UNUSED if text is None else _NORMAL for text in tokens], np.int32)
    for token in added:
        control = token.get("special") or token["content"].startswith("<|")
        if control or not is_gemma:  # its runs of spaces are spelt as its other tokens are
            kinds[token["id"]] = _CONTROL if control else _USER_DEFINED
    if is_gemma:
        kinds[[n for text, n in ids.items() if re.fullmatch(r"<0x[0-9A-F]{2}>", text)]] = _BYTE

    def special(role: str) -> list[int]:
        listed, text = named_ids.get(f"{role}_token_id"), settings.get(f"{role}_token")
        found = listed if isinstance(listed, list) else [listed]
        found = [*found, ids.get(text["content"] if isinstance(text, dict) else text)]
        return list(dict.fromkeys(n for n in found if type(n) is int and 0 <= n < rows))

    ends, closer = special("eos"), _template_token(spec, -1)
    if closer in ids:
        ends = list(dict.fromkeys([ids[closer], *ends]))
    return Vocabulary(
        tokens=[f"[PAD{index}]" if text is None else text for index, text in enumerate(tokens)],
        kinds=kinds,
        merges=[m if isinstance(m, str) else " ".join(m) for m in spec["model"]["merges"]],
        pre_tokenizer="gemma4" if is_gemma else pre_tokenizer or _pre_tokenizer(spec),
        bos_id=next(iter(special("bos")), None),
        eos_ids=tuple(ends),
        add_bos=is_gemma or bool(settings.get("add_bos_token", _template_token(spec, 0))),
        add_eos=bool(settings.get("add_eos_token", closer)),
    )


def _tokenizer_spec(folder: Path) -> dict[str, Any] | None:
    if (folder / "tokenizer.json").exists():
        return read_json(folder / "tokenizer.json")
    if not ((folder / "vocab.json").exists() and (folder / "merges.txt").exists()):
        return None
    lines = read_text(folder / "merges.txt").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version:")]
    return {"model": {"vocab": read_json(folder / "vocab.json"), "merges": merges}}


def _added_tokens(
    folder: Path, spec: Mapping[str, Any], settings: Mapping[str, Any]
) -> list[dict[str, Any]]:
    """From the three places where transformers has kept them. Later entries win."""
    plain = read_json(folder / "added_tokens.json", optional=True)
    decoder = settings.get("added_tokens_decoder", {})
    return [
        *({"content": text, "id": index} for text, index in plain.items()),
        *({**token, "id": int(index)} for index, token in decoder.items()),
        *spec.get("added_tokens", []),
    ]


def _pre_tokenizer(spec: Mapping[str, Any]) -> str:
    rule = json.dumps(spec.get("pre_tokenizer"))
    if "Digits" in rule:
        return "smollm"
    if "Split" not in rule:
        return "gpt-2"
    if "p{Lu}" in rule:
        return "gpt-4o"
    if "p{N}{1,3}" in rule:
        return "llama-bpe"
    return "qwen35" if "p{M}" in rule else "qwen2" if "'ll" in rule else "unknown"


def _template_token(spec: Mapping[str, Any], place: int) -> str | None:
    """The token that is put before a text (0) or after it (-1), if there is one."""
    outer = spec.get("post_processor") or {}
    steps = outer.get("processors", [outer])
    ends = (step["single"][place] for step in steps if step.get("single"))
    return next((end["SpecialToken"]["id"] for end in ends if "SpecialToken" in end), None)
