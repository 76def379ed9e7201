"""Vocabularies for tests of the text layer."""

import json
import lzma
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
