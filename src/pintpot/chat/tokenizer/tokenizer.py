"""Text to token ids and back, from the vocabulary in the model's file."""

import re
import sys
from array import array
from collections.abc import Collection, Iterable, Iterator
from itertools import chain

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from pintpot.chat.formats import FORMATS
from pintpot.chat.images import IMAGE_PAD, VISION_END, VISION_START
from pintpot.chat.surrogates import scrub
from pintpot.chat.tokenizer.bpe import build_bpe, bytes_of_spelling, slices
from pintpot.core.lru_cache import LruCache
from pintpot.errors import ContextOverflowError, RequestError
from pintpot.formats.checkpoint import Vocabulary

# Files name one end token, and models use two.
_END_TOKENS: tuple[str, ...]
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
# Code models also end a completion by starting the next file, as llama.cpp knows.
_END_TOKENS += ("<|fim_pad|>", "<fim_pad>", "<|repo_name|>", "<reponame>", "<|file_sep|>")
# The output is parsed by these, so they stay text even if a converter made them control tokens.
_MARKUP = frozenset(tag for each in FORMATS for tag in each.parsed_tags)
# Inserted into a control token's text to escape it. Input cannot forge it: see `scrub`.
_ESCAPE = "\ud800"

CACHE_BYTES = 16 << 20  # about five full contexts
# A prompt is counted exactly up to this far past the context, since clients trim by the excess.
COUNTED_EXCESS = 16_384
LONGEST_TOKEN = 64  # characters, for all but a few: so much text is enough for each token wanted


class Tokenizer:
    """Thread-safe. With no vocabulary, it takes ids only and gives no text."""

    def __init__(self, vocabulary: Vocabulary | None, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._bpe = build_bpe(vocabulary) if vocabulary else None
        known = vocabulary or Vocabulary([], np.zeros(0, np.int32), [], "", None, (), False)
        self._spellings = known.tokens
        self._kinds = known.kinds
        self._to_bytes = bytes_of_spelling(known)
        self._cache: LruCache[str, array[int]] = LruCache(CACHE_BYTES)

        control = self._of_kind(TokenType.CONTROL)
        self.added = control | self._of_kind(TokenType.USER_DEFINED)
        native = next((each for each in FORMATS if each.is_native_to(self.added)), None)
        own_tags, stop_tags = (set(native.own_tags), native.stop_tags) if native else (set(), ())
        control |= {text: self.added[text] for text in stop_tags if text in self.added}
        control = {text: control[text] for text in control.keys() - _MARKUP - own_tags}
        self.control_ids = frozenset(control.values())
        self._find_added = _any_of(self.added)
        self._find_visible = _any_of(self.added.keys() - control.keys())
        vision = self.added.keys() & {VISION_START, IMAGE_PAD, VISION_END}  # of whatever kind
        self.image_id = self.added[IMAGE_PAD] if len(vision) == 3 else None
        self._escape_control = _Escaper(control.keys() | vision | own_tags)
        # Some vocabularies add words or runs of spaces, which need no escaping.
        tags = {text for text in self.added if text[0] + text[-1] == "<>"}
        self._escape_markup = _Escaper(control.keys() | tags)

        eos_ids = [token for token in known.eos_ids if 0 <= token < vocab_size]
        ends = (control[text] for text in (*_END_TOKENS, *stop_tags) if text in control)
        self.stop_ids = frozenset([*eos_ids, *ends]) - {self.added[text] for text in own_tags}
        self.bos_text = self._spelling(known.bos_id)
        self.eos_text = self._spelling(eos_ids[0] if eos_ids else None)
        self._start = [known.bos_id] if known.add_bos and known.bos_id is not None else []
        self.end_of_input = eos_ids[:1] if known.add_eos else []  # follows a text that is embedded
        unused = np.flatnonzero(known.kinds == TokenType.UNUSED).tolist()
        beyond = range(len(known.tokens), vocab_size) if vocabulary else ()
        self.padding_ids: tuple[int, ...] = (*unused, *beyond)  # rows with logits but no text

    def encode(self, text: str, *, special: bool = True, context: int | None = None) -> list[int]:
        """With `special`, the spelling of a control token gives that token.

        Text far too long for `context` raises ContextOverflowError, without being read to its end.
        """
        find = self._find_added if special else self._find_visible
        return self._encode(scrub(text), find, context).tolist()

    def encode_plain(self, text: str, context: int | None = None) -> list[int]:
        """Untrusted text, in which no control token or tag is found."""
        return self._encode(self.escape(text, markup=True), self._find_added, context).tolist()

    def escape(self, text: str, *, markup: bool = False) -> str:
        """Escape text so that `encode_escaped` finds no control token that starts inside it.

        With `markup`, tags such as `<think>` and `</tool_response>` are escaped too.
        """
        return (self._escape_markup if markup else self._escape_control)(text)

    def encode_escaped(self, text: str, context: int | None = None) -> NDArray[np.int32]:
        """A whole prompt, BOS and all, whose untrusted parts went through `escape`."""
        tokens = self._encode(text, self._find_added, context)
        tokens[:1] = array("i", self.with_start(tokens[:1].tolist()))
        return np.asarray(tokens, np.int32)

    def with_start(self, tokens: list[int]) -> list[int]:
        """The tokens after exactly one BOS, if the model wants one."""
        return tokens if tokens[:1] == self._start else self._start + tokens

    def token_bytes(self, token: int, *, special: bool = False) -> bytes:
        """Often part of a character. Control tokens are empty unless `special`."""
        self.check((token,))
        if token >= len(self._spellings) or self._kinds[token] == TokenType.UNUSED:
            return b""
        if token in self.control_ids and not special:
            return b""
        spelling = self._spellings[token]
        if self.added.get(spelling) == token:
            return spelling.encode(errors="replace")
        return self._to_bytes(spelling)

    def all_bytes(self) -> list[bytes]:
        """`token_bytes` of every id, control tokens included."""
        table = list(map(self._to_bytes, self._spellings[: self.vocab_size]))
        table += [b""] * (self.vocab_size - len(table))
        for token in (*self.added.values(), *self.padding_ids):
            if token < self.vocab_size:
                table[token] = self.token_bytes(token, special=True)
        return table

    def decode(self, tokens: Iterable[int], *, special: bool = True) -> str:
        data = b"".join(self.token_bytes(token, special=special) for token in tokens)
        return data.decode(errors="replace")

    def check(self, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not isinstance(token, int | np.integer):
                raise RequestError(f"A token id must be a whole number, not {token!r:.40}.")
            if not 0 <= token < self.vocab_size:
                raise RequestError(
                    f"Token id {token} is out of range: ids go from 0 to {self.vocab_size - 1}."
                )

    def _encode(self, text: str, find_added: re.Pattern[str], context: int | None) -> "array[int]":
        if self._bpe is None:
            raise RequestError("This model came with no tokenizer. Send token ids, not text.")
        tokens, read = array("i"), 0
        for part, added in _parts(text, find_added):
            check_progress(len(tokens), read / len(text), context)
            read += len(part)
            if added:
                tokens.append(self.added[part])
                continue
            if (ids := self._cache.get(part)) is None:
                ids = array("i", self._bpe(part))
                self._cache.put(part, ids, sys.getsizeof(part) + sys.getsizeof(ids))
            tokens += ids
        return tokens

    def _of_kind(self, kind: TokenType) -> dict[str, int]:
        ids = np.flatnonzero(self._kinds == kind).tolist()
        return {self._spellings[token]: token for token in ids if self._spellings[token]}

    def _spelling(self, token: int | None) -> str:
        if token is None or not 0 <= token < len(self._spellings):
            return ""
        return self._spellings[token]


class _Escaper:
    def __init__(self, spellings: Collection[str]) -> None:
        self._find = _any_of(spellings)
        self._starts = {text[:n] for text in spellings for n in range(1, len(text))}
        self._longest = max(map(len, spellings), default=0)
        self._find_first = _any_of({text[0] for text in spellings})

    def __call__(self, text: str) -> str:
        text = scrub(text)
        if not self._find_first.search(text):
            return text
        text = self._find.sub(lambda m: m[0][0] + _ESCAPE + m[0][1:], text)
        # What a template puts next could finish a token that the text only begins.
        end = len(text.rstrip())
        for start in range(end - 1, max(end - self._longest, -1), -1):
            if text[start:end] in self._starts:
                return text[: start + 1] + _ESCAPE + text[start + 1 :]
        return text


def check_progress(tokens: int, share: float, context: int | None) -> None:
    """Raises if this share of a prompt, with this many tokens, is already far over the context."""
    if context is not None and tokens > context + COUNTED_EXCESS:
        raise ContextOverflowError(round(tokens / share), context, estimated=True)


def _parts(text: str, find_added: re.Pattern[str]) -> Iterator[tuple[str, bool]]:
    """Parts whose tokens do not depend on their neighbours, and whether each is an added token."""
    start = 0
    for added in chain(find_added.finditer(text), [None]):
        if plain := text[start : added.start() if added else None]:
            for part in slices(scrub(plain.replace(_ESCAPE, ""))):
                yield part, False
        if added:
            start = added.end()
            yield added[0], True


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")
