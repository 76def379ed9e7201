"""Byte-level BPE over plain text, with each model family's rule for splitting it into words."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from pintpot.errors import IF_DAMAGED, ModelError
from pintpot.formats.checkpoint import Vocabulary


@dataclass(frozen=True)
class _Rule:
    patterns: tuple[str, ...]  # applied in turn; each match is a word
    nfc: bool = False  # GGUF does not record this
    whole_words: bool = False  # a word in the vocabulary is one token, whatever the merges say


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _gpt4(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_RULES = {
    "qwen35": _Rule((_gpt4(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
    "qwen2": _Rule((_gpt4(r"\p{L}", r"\p{N}"),), nfc=True),
    "llama-bpe": _Rule((_gpt4(r"\p{L}", r"\p{N}{1,3}"),), whole_words=True),
    "smollm": _Rule((r"\p{N}", _GPT2)),
    "gpt-2": _Rule((_GPT2,)),
}


# Every rule above ends a word here, whatever comes before and after.
_BETWEEN_WORDS = re.compile(r"(?<=\S)(?= )|(?<=\S\n)(?=\S)")
_LONGEST_SLICE = 1 << 20


def slices(text: str, size: int = 1 << 12) -> Iterator[str]:
    """`text` in parts that give the same tokens, unless a million characters have no space.

    The library takes 300 bytes of memory for each character, and panics on a very long word.
    Text that grows at its end keeps all its parts but the last.
    """
    start = 0
    while len(text) - start > size:
        gap = _BETWEEN_WORDS.search(text, start + size, start + _LONGEST_SLICE)
        end = gap.start() if gap else start + _LONGEST_SLICE
        yield text[start:end]
        start = end
    if start < len(text):
        yield text[start:]


def _byte_alphabet() -> dict[str, int]:
    """GPT-2's spelling of bytes: visible Latin-1 stands for itself, the rest start at U+0100."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    hidden = sorted(set(range(256)) - set(visible))
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(hidden)}


# Letters outside the alphabet must not pass for Latin-1.
_TO_LATIN1 = dict.fromkeys(range(256), 0x100) | {ord(c): b for c, b in _byte_alphabet().items()}


def spelling_to_bytes(spelling: str) -> bytes:
    """The bytes of an ordinary token. One with letters outside the byte alphabet is plain text."""
    try:
        return spelling.translate(_TO_LATIN1).encode("latin-1")
    except UnicodeEncodeError:
        return spelling.encode(errors="replace")


def build_bpe(vocabulary: Vocabulary) -> Callable[[str], list[int]]:
    """Text to ids. It knows no added tokens, so that no text can turn into one."""
    rule = _RULES.get(vocabulary.pre_tokenizer)
    if rule is None:
        raise ModelError(
            f"The model's pre-tokenizer is '{vocabulary.pre_tokenizer}', and pintpot knows only "
            f"{', '.join(_RULES)}. If the model is of one of these families, convert it again."
        )
    ids = dict(zip(vocabulary.tokens, range(len(vocabulary.tokens)), strict=True))
    # The library panics on a damaged merge that is longer than every token. This one is longer
    # still, and never chosen: the byte alphabet has no space.
    ids[" " * 4 * max(map(len, vocabulary.merges), default=1)] = len(vocabulary.tokens)
    merges: list[Any] = [tuple(merge.split(" ")) for merge in vocabulary.merges]
    try:
        bpe = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=rule.whole_words))
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"The model's vocabulary is damaged ({error}). {IF_DAMAGED}") from None
    if rule.nfc:
        bpe.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in rule.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
    # Only the batch methods release the GIL.
    return lambda text: bpe.encode_batch_fast([text], add_special_tokens=False)[0].ids
