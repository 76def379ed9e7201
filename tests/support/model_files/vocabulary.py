"""Vocabularies for tests of the text layer."""

import json
import lzma
from dataclasses import replace
from pathlib import Path

import numpy as np
from gguf import TokenType
from tokenizers.pre_tokenizers import ByteLevel

from pintpot.formats.checkpoint import Vocabulary

ADDED = ("<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>")
FIM = ("<|fim_prefix|>", "<|fim_middle|>", "<|fim_suffix|>", "<|repo_name|>", "<|file_sep|>")


def byte_vocabulary(*more: str) -> Vocabulary:
    """One token for each byte, then `ADDED`, then `more`."""
    return _vocabulary(sorted(ByteLevel.alphabet()), [], [*ADDED, *more])


def harmony_vocabulary() -> Vocabulary:
    """With `<|end|>` among its end tokens, as some files have it."""
    tags = ("return", "call", "constrain", "channel", "start", "message", "end")
    base = byte_vocabulary(*(f"<|{tag}|>" for tag in tags))
    ends = tuple(base.tokens.index(tag) for tag in ("<|return|>", "<|end|>"))
    return replace(base, pre_tokenizer="gpt-4o", eos_ids=ends)


def gemma_vocabulary() -> Vocabulary:
    """Its kinds are those of llama.cpp's converter."""
    calls = ["<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>']
    merges = ["\u2581 \u2581", "\n \n", "\u2581 a", "> \u2581", ">\u2581 <"]
    groups = {
        TokenType.CONTROL: [
            "<eos>",
            "<bos>",
            "<|turn>",
            "<turn|>",
            "<|tool>",
            "<tool|>",
            "<|think|>",
        ],
        TokenType.USER_DEFINED: ["<|channel>", "<channel|>", *calls],
        TokenType.BYTE: [f"<0x{byte:02X}>" for byte in range(256)],
        TokenType.NORMAL: [*"\u2581\né", *map(chr, range(33, 127))]
        + [merge.replace(" ", "") for merge in merges],
    }
    tokens = [token for group in groups.values() for token in group]
    kinds = np.array([kind for kind, group in groups.items() for _ in group], np.int32)
    return Vocabulary(tokens, kinds, merges, "gemma4", 1, (0,), True)


def qwen_vocabulary(shared_dir: Path) -> Vocabulary:
    """Qwen3.6's own, with the kinds that llama.cpp's converter gives it."""
    folder = shared_dir / "data" / "qwen3.6"
    ids = json.loads(lzma.decompress((folder / "vocab.json.xz").read_bytes()))
    merges = lzma.decompress((folder / "merges.txt.xz").read_bytes()).decode().splitlines()
    added = json.loads((folder / "added_tokens.json").read_text())
    return _vocabulary(sorted(ids, key=ids.get), merges, sorted(added, key=added.get))


def _vocabulary(ordinary: list[str], merges: list[str], added: list[str]) -> Vocabulary:
    kinds = [TokenType.NORMAL] * len(ordinary)
    kinds += [TokenType.CONTROL if text[1] == "|" else TokenType.USER_DEFINED for text in added]
    tokens = ordinary + added
    bos, eos = tokens.index("<|endoftext|>"), tokens.index("<|im_end|>")
    return Vocabulary(tokens, np.array(kinds, np.int32), merges, "qwen35", bos, (eos,), False)
