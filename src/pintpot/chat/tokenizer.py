"""Text to token ids and back, from the vocabulary in the model's file."""

import re
from collections.abc import Collection, Iterable

import numpy as np
from gguf import TokenType

from pintpot.chat.bpe import build_bpe, slices, spelling_to_bytes
from pintpot.errors import RequestError
from pintpot.formats.checkpoint import Vocabulary

# Files name one end token, and models use two.
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
# The output is parsed by these, so they stay text even if a converter made them control tokens.
_MARKUP = ("<think>", "</think>", "<tool_call>", "</tool_call>")
_SURROGATE = re.compile("[\ud800-\udfff]")
# Breaks the spelling of a control token. Text cannot forge it: surrogates are replaced first.
_SHIELD = "\ud800"


class Tokenizer:
    """Safe to share among threads. With no vocabulary, it takes ids only and gives no text."""

    def __init__(self, vocabulary: Vocabulary | None, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self._bpe = build_bpe(vocabulary) if vocabulary else None
        known = vocabulary or Vocabulary([], np.zeros(0, np.int32), [], "", None, (), False)
        self._spellings = known.tokens
        self._kinds = known.kinds

        control = self._of_kind(TokenType.CONTROL)
        self._added = control | self._of_kind(TokenType.USER_DEFINED)
        control = {text: token for text, token in control.items() if text not in _MARKUP}
        self.control_ids = frozenset(control.values())
        self._find_added = _any_of(self._added)
        self._find_visible = _any_of(self._added.keys() - control.keys())
        self._shield_control = _Shield(control)
        # Some vocabularies add words or runs of spaces, which are text like any other.
        tags = {text for text in self._added if text[0] + text[-1] == "<>"}
        self._shield_markup = _Shield(control.keys() | tags)

        eos_ids = [token for token in known.eos_ids if 0 <= token < vocab_size]
        self.stop_ids = frozenset([*eos_ids, *(control[t] for t in _END_TOKENS if t in control)])
        self.bos_text = self._spelling(known.bos_id)
        self.eos_text = self._spelling(eos_ids[0] if eos_ids else None)
        self._start = [known.bos_id] if known.add_bos and known.bos_id is not None else []
        unused = np.flatnonzero(known.kinds == TokenType.UNUSED).tolist()
        beyond = range(len(known.tokens), vocab_size) if vocabulary else ()
        self.padding_ids: tuple[int, ...] = (*unused, *beyond)  # rows with logits but no text

    def encode(self, text: str, *, special: bool = True) -> list[int]:
        """With `special`, the spelling of a control token gives that token."""
        return self._encode(_scrub(text), self._find_added if special else self._find_visible)

    def shield(self, text: str, *, markup: bool = False) -> str:
        """Mark text so that `encode_shielded` finds no control token that starts inside it.

        With `markup`, nor does it find a tag such as `<think>` or `</tool_response>`.
        """
        return (self._shield_markup if markup else self._shield_control)(text)

    def encode_shielded(self, text: str) -> list[int]:
        """Encode trusted text in which all the untrusted parts went through `shield`."""
        return self._encode(text, self._find_added)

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
        if self._added.get(spelling) == token:
            return spelling.encode(errors="replace")
        return spelling_to_bytes(spelling)

    def all_bytes(self) -> list[bytes]:
        """`token_bytes` of every id, control tokens included."""
        table = list(map(spelling_to_bytes, self._spellings[: self.vocab_size]))
        table += [b""] * (self.vocab_size - len(table))
        for token in (*self._added.values(), *self.padding_ids):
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

    def _encode(self, text: str, find_added: re.Pattern[str]) -> list[int]:
        if self._bpe is None:
            raise RequestError("This model came with no tokenizer. Send token ids, not text.")
        tokens: list[int] = []
        for i, part in enumerate(find_added.split(text)):  # plain text and added tokens, in turn
            if i % 2:
                tokens.append(self._added[part])
                continue
            for plain in slices(_scrub(part.replace(_SHIELD, ""))):
                # Only the batch methods release the GIL.
                tokens += self._bpe.encode_batch_fast([plain], add_special_tokens=False)[0].ids
        return tokens

    def _of_kind(self, kind: TokenType) -> dict[str, int]:
        ids = np.flatnonzero(self._kinds == kind).tolist()
        return {self._spellings[token]: token for token in ids if self._spellings[token]}

    def _spelling(self, token: int | None) -> str:
        if token is None or not 0 <= token < len(self._spellings):
            return ""
        return self._spellings[token]


class _Shield:
    def __init__(self, spellings: Collection[str]) -> None:
        self._find = _any_of(spellings)
        self._starts = {text[:n] for text in spellings for n in range(1, len(text))}
        self._longest = max(map(len, spellings), default=0)

    def __call__(self, text: str) -> str:
        text = self._find.sub(lambda m: m[0][0] + _SHIELD + m[0][1:], _scrub(text))
        # What a template puts next could finish a token that the text only begins.
        end = len(text.rstrip())
        for start in range(end - 1, max(end - self._longest, -1), -1):
            if text[start:end] in self._starts:
                return text[: start + 1] + _SHIELD + text[start + 1 :]
        return text


def _any_of(texts: Collection[str]) -> re.Pattern[str]:
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _scrub(text: str) -> str:
    """JSON can carry half of a surrogate pair, which UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
