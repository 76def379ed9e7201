"""A text, cut into chunks as llama-perplexity cuts it."""

import hashlib
from dataclasses import dataclass

import numpy as np

from pintpot.chat import Tokenizer
from pintpot.errors import SettingsError
from pintpot.evaluate.scorer import Tokens

MAX_CHARACTERS_PER_TOKEN = 256


@dataclass(frozen=True)
class Chunks:
    tokens: Tokens  # [chunks, length]; each is read from an empty context
    unscored: int  # tokens at the start of each that are not scored

    @property
    def length(self) -> int:
        return int(self.tokens.shape[1])

    @property
    def scored(self) -> int:
        return len(self.tokens) * (self.length - self.unscored)

    def first(self, count: int | None) -> "Chunks":
        return Chunks(self.tokens[:count], self.unscored)

    def with_start(self, tokenizer: Tokenizer) -> "Chunks":
        """A model that wants a BOS gets it in place of each chunk's first token."""
        tokens = self.tokens.copy()
        for start in tokenizer.with_start([]):
            tokens[:, 0] = start
        return Chunks(tokens, self.unscored)

    def digest(self, tokenizer: Tokenizer) -> str:
        """The same for two tokenizers only if they spell the first chunk alike."""
        return hashlib.sha256(tokenizer.decode(self.tokens[0].tolist()).encode()).hexdigest()


def default_unscored(length: int) -> int:
    return length // 2 + 1


def split_text(
    text: str, tokenizer: Tokenizer, length: int, unscored: int, max_chunks: int | None
) -> Chunks:
    if max_chunks:
        text = text[: (max_chunks * length + 1) * MAX_CHARACTERS_PER_TOKEN]
    ids = tokenizer.with_start(tokenizer.encode(text.removesuffix("\n"), special=False))
    count = min(len(ids) // length, max_chunks or len(ids))
    if not count:
        raise SettingsError(
            f"The text has {len(ids):,} tokens, and one chunk takes {length:,}. Give a longer "
            "text, or a smaller -c."
        )
    tokens = np.array(ids[: count * length], np.int32).reshape(count, length)
    return Chunks(tokens, unscored).with_start(tokenizer)
