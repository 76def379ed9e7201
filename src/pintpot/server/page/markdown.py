"""Markdown as a tree that the page turns into DOM nodes. No HTML is ever written or read.

A node is a string of text, or `{"tag", "children"}` with any of `href`, `start`, `align`,
`language` and `kind`.
"""

import re
import time
from collections.abc import Iterator, Sequence

from markdown_it import MarkdownIt
from markdown_it.token import Token

from pintpot.server.http.json_io import Json
from pintpot.server.page.highlight import highlight

MAX_CHARACTERS = 200_000  # the page shows a longer answer as plain text
MAX_DEPTH = 40  # deeper emphasis gives its text to its parent; deeper blocks are left out
HIGHLIGHT_SECONDS = 1.0  # of processor time, for all the code in a text

# CommonMark, tables and strikethrough. A run of "[" takes time in proportion to maxNesting.
_PARSER = MarkdownIt("js-default", {"html": False, "maxNesting": MAX_DEPTH})
_SAFE_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LINE_END = re.compile(r"\r\n?|\n")


def parse(text: str) -> Json:
    """`blocks`, of which the first `settled` will stay as they are when the text grows.

    `rest` is the source of the others. A stream sends only that again, with what has come since,
    so a long answer does not take ever more time from the engine's thread. `seconds` is
    the processor time that this took, by which the page paces itself.
    """
    start = time.thread_time()
    tokens = _PARSER.parse(text)
    first_lines = [token.map[0] for token in tokens if token.level == 0 and token.map]
    # The last block may yet join the one before it, as "2" does when it becomes "2. Item".
    settled = max(len(first_lines) - 2, 0)
    rest = _LINE_END.split(text, first_lines[settled])[-1] if settled else text
    blocks = _tree(tokens, time.thread_time() + HIGHLIGHT_SECONDS)
    result = {"blocks": blocks, "settled": settled, "rest": rest}
    return result | {"seconds": time.thread_time() - start}


def _tree(tokens: Sequence[Token], deadline: float) -> list[Json | str]:
    blocks: list[Json | str] = []
    parents = [blocks]
    for token in _flattened(tokens):
        if token.nesting < 0:
            parents.pop()
        elif token.nesting == 0:
            parents[-1].append(_leaf(token, deadline))
        elif token.hidden or len(parents) > MAX_DEPTH:  # hidden: a tight list's paragraphs
            parents.append(parents[-1])
        else:
            element = _element(token)
            parents[-1].append(element)
            parents.append(element["children"])
    return blocks


def _flattened(tokens: Sequence[Token]) -> Iterator[Token]:
    for token in tokens:
        yield from (token.children or ()) if token.type == "inline" else (token,)


def _element(token: Token) -> Json:
    if token.tag == "a":
        return _link(str(token.attrs["href"]), [])
    element: Json = {"tag": token.tag, "children": []}
    if "start" in token.attrs:
        element["start"] = token.attrs["start"]
    if "style" in token.attrs:
        element["align"] = str(token.attrs["style"]).removeprefix("text-align:")
    return element


def _leaf(token: Token, deadline: float) -> Json | str:
    match token.type:
        case "fence" | "code_block":
            language = token.info.strip().partition(" ")[0]
            runs = highlight(token.content, language, deadline)
            return {"tag": "pre", "children": runs, "language": language}
        case "code_inline":
            return {"tag": "code", "children": [token.content]}
        case "hardbreak" | "softbreak":  # models break lines where they mean to
            return {"tag": "br", "children": []}
        case "hr":
            return {"tag": "hr", "children": []}
        case "image":  # loading it would tell its host whatever the model put in the address
            return _link(str(token.attrs["src"]), [token.content or "image"])
    return token.content


def _link(address: str, children: list[Json | str]) -> Json:
    if _SAFE_LINK.match(address):
        return {"tag": "a", "children": children, "href": address}
    return {"tag": "span", "children": children}
