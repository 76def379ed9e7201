"""Fill-in-the-middle prompts, laid out as llama-server does."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from pintpot.chat.tokenizer.tokenizer import LONGEST_TOKEN, Tokenizer
from pintpot.errors import RequestError

WINDOW = 2048  # tokens around the cursor: three quarters before it, and the rest after

# Before the prefix, the suffix and the middle: as Qwen, StarCoder and DeepSeek spell them.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001
)
_REPO_NAME = ("<|repo_name|>", "<reponame>")
_FILE_SEPARATOR = "<|file_sep|>"


class Snippet(NamedTuple):
    filename: str
    text: str


def can_infill(tokens: Collection[str]) -> bool:
    """Whether a vocabulary with these tokens has the markers."""
    return any(all(marker in tokens for marker in each) for each in _MARKERS)


def _markers(tokenizer: Tokenizer) -> list[int]:
    """Empty if the model was not trained to fill in."""
    found = ([tokenizer.added[m] for m in each if m in tokenizer.added] for each in _MARKERS)
    return next((tokens for tokens in found if len(tokens) == 3), [])


def infill_prompt(
    tokenizer: Tokenizer,
    context: int,
    prefix: str,
    suffix: str,
    line: str = "",
    snippets: Sequence[Snippet] | None = None,
) -> list[int]:
    """`line` ends the prefix. With no `snippets`, not even an empty list, no file is named.

    Whatever is too far from the cursor is dropped, since an editor cannot shorten a request.
    """
    if not (markers := _markers(tokenizer)):
        raise RequestError(
            "This model has no fill-in-the-middle tokens, so it cannot write between a prefix and "
            "a suffix. Use one that has, such as Qwen3.6."
        )
    window = min(WINDOW, context // 2)
    quarter = window // 4
    typed = _last_tokens(tokenizer, line, 3 * quarter)
    before = _last_tokens(tokenizer, prefix, min(3 * quarter, window - len(typed)))
    after = tokenizer.encode_plain(suffix[: quarter * LONGEST_TOKEN])
    after = after[: max(quarter - 2 - len(typed), 0)]
    # Cut alike in every request, so that the cache keeps them while the cursor moves.
    files = [] if snippets is None else _files(tokenizer, snippets, context - window - quarter)
    return tokenizer.with_start(
        [*files, markers[0], *before, *typed, markers[1], *after, markers[2]]
    )


def _files(tokenizer: Tokenizer, snippets: Sequence[Snippet], room: int) -> list[int]:
    """The last `room` tokens of the repository's name, the snippets, and the open file's name."""
    separator, encode = tokenizer.added.get(_FILE_SEPARATOR), tokenizer.encode_plain

    def heading(filename: str) -> list[int]:
        if separator is None:
            return encode("\n\n--- snippet ---\n\n")
        return [separator, *_last_tokens(tokenizer, f"{filename}\n", room)]

    tokens = [] if separator is None else heading("filename")
    for filename, text in reversed(snippets):
        if len(tokens) >= room:
            break
        tokens[:0] = heading(filename) + _last_tokens(tokenizer, text, room)
    if names := [tokenizer.added[each] for each in _REPO_NAME if each in tokenizer.added]:
        tokens[:0] = [names[0], *encode("myproject\n")]
    return tokens[max(len(tokens) - room, 0) :]


def _last_tokens(tokenizer: Tokenizer, text: str, count: int) -> list[int]:
    return tokenizer.encode_plain(text[-count * LONGEST_TOKEN :])[-count:] if count else []
