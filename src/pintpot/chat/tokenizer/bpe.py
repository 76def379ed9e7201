"""BPE over plain text, with each model family's rule for splitting it into words."""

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


def _gpt4o() -> str:
    """A word ends where its case rises, and keeps its contraction."""
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    before, after = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    return (
        rf"{before}{upper}*{lower}+{after}|{before}{upper}+{lower}*{after}|\p{{N}}{{1,3}}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_RULES = {
    "qwen35": _Rule((_gpt4(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
    "qwen2": _Rule((_gpt4(r"\p{L}", r"\p{N}"),), nfc=True),
    "llama-bpe": _Rule((_gpt4(r"\p{L}", r"\p{N}{1,3}"),), whole_words=True),
    "smollm": _Rule((r"\p{N}", _GPT2)),
    "gpt-2": _Rule((_GPT2,)),
    "gpt-4o": _Rule((_gpt4o(),), whole_words=True),
    "gemma4": _Rule((r"\n+",)),
}


_SPACE = "\u2581"  # in a vocabulary of characters
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")

# Every rule above ends a word here, whatever comes before and after. Gemma's words are whole lines,
# but its only token with a space after another character is "> </".
_BETWEEN_WORDS = re.compile(rf"(?<=[^\s>{_SPACE}])(?= )|(?<=\S\n)(?=[^\s/])")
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


def bytes_of_spelling(vocabulary: Vocabulary) -> Callable[[str], bytes]:
    """From an ordinary token's spelling to its bytes."""
    return _from_byte_alphabet if vocabulary.is_byte_level else _from_characters


def _from_characters(spelling: str) -> bytes:
    if byte := _BYTE_TOKEN.fullmatch(spelling):
        return bytes.fromhex(byte[1])
    return spelling.replace(_SPACE, " ").encode(errors="replace")


def _from_byte_alphabet(spelling: str) -> bytes:
    """A token with letters outside the alphabet is plain text."""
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
    # still, and never chosen: no alphabet has a plain space.
    ids[" " * 4 * max(map(len, vocabulary.merges), default=1)] = len(vocabulary.tokens)
    merges: list[Any] = [tuple(merge.split(" ")) for merge in vocabulary.merges]
    try:
        fallback = not vocabulary.is_byte_level
        model = models.BPE(ids, merges, ignore_merges=rule.whole_words, byte_fallback=fallback)
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"The model's vocabulary is damaged ({error}). {IF_DAMAGED}") from None
    bpe = tokenizers.Tokenizer(model)
    if rule.nfc:
        bpe.normalizer = normalizers.NFC()
    splits: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.Split(tokenizers.Regex(p), "isolated") for p in rule.patterns
    ]
    if vocabulary.is_byte_level:
        splits.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    else:
        bpe.normalizer = normalizers.Replace(" ", _SPACE)
    bpe.pre_tokenizer = pre_tokenizers.Sequence(splits)
    # Only the batch methods release the GIL.
    return lambda text: bpe.encode_batch_fast([text], add_special_tokens=False)[0].ids
