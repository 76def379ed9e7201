"""Code as runs of text, each with the kind of token that the page colours it by."""

import functools
import time
from itertools import groupby

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Token
from pygments.util import ClassNotFound

from pintpot.server.http.json_io import Json

# Some lexers take time with the square of these. Longer code has no colours.
MAX_CHARACTERS = 30_000
MAX_LINE = 1000

_KINDS = {
    Token.Comment: "comment",
    Token.Comment.Preproc: "keyword",
    Token.Comment.PreprocFile: "string",
    Token.Keyword: "keyword",
    Token.Operator.Word: "keyword",
    Token.Name.Tag: "keyword",
    Token.String: "string",
    Token.Number: "constant",
    Token.Keyword.Constant: "constant",
    Token.Name.Builtin: "constant",
    Token.Name.Attribute: "constant",
    Token.Name.Function: "name",
    Token.Name.Class: "name",
    Token.Name.Decorator: "name",
    Token.Generic.Heading: "name",
    Token.Generic.Subheading: "name",
    Token.Generic.Inserted: "inserted",
    Token.Generic.Deleted: "deleted",
}


def highlight(code: str, language: str, deadline: float) -> list[Json | str]:
    """The runs always join to make `code`. Colours stop at `deadline`, a `time.thread_time()`."""
    if not language or len(code) > MAX_CHARACTERS or max(map(len, code.split("\n"))) > MAX_LINE:
        return [code]
    if time.thread_time() > deadline or not (lexer := _lexer(language.lower())):
        return [code]
    runs: list[Json | str] = []
    done = 0
    tokens = lexer.get_tokens_unprocessed(code.removesuffix("\n") + "\n")
    for kind, group in groupby(tokens, lambda token: _kind(token[1])):
        text = "".join(token[2] for token in group)[: len(code) - done]
        # A few lexers rewrite their input.
        if not code.startswith(text, done) or time.thread_time() > deadline:
            break
        if text:
            runs.append({"tag": "span", "children": [text], "kind": kind} if kind else text)
        done += len(text)
    return [*runs, code[done:]] if done < len(code) else runs


@functools.lru_cache(maxsize=64)  # an unknown name searches every installed package
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, startinline=True)  # PHP often comes with no "<?php"
    except ClassNotFound:
        return None


@functools.cache
def _kind(token_type: tuple[str, ...]) -> str:
    return _KINDS.get(token_type) or (_kind(token_type[:-1]) if token_type else "")
