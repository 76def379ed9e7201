"""The manual's pages, and the commands, programs and links in them."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token

from tests.support.paths import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]
SHELLS = ("", "sh", "bash", "shell", "console")


class Command(NamedTuple):
    line: str
    comment: str
    shown: str  # the output that follows a `$` prompt


class Block(NamedTuple):
    place: str
    language: str
    text: str

    @property
    def commands(self) -> list[Command]:
        if self.language not in SHELLS:
            return []
        text = re.sub(r" *\\\n *", " ", self.text)
        entries = re.split(r"(?m)^\$ ", text) if text.startswith("$ ") else text.splitlines()
        found = []
        for entry in entries:
            first, _, shown = entry.partition("\n")
            line, _, comment = f" {first}".partition(" # ")
            if line.strip():
                found.append(Command(line.strip(), comment, shown))
        return found


def blocks() -> Iterator[Block]:
    for page in PAGES:
        for token in _parse(page):
            if token.type in ("code_block", "fence"):
                yield Block(f"{page.name}:{token.map[0] + 1}", token.info.strip(), token.content)


def links(page: Path) -> Iterator[tuple[Path, str]]:
    """The file and the anchor of each link within the repository."""
    for child in (child for token in _parse(page) for child in token.children or ()):
        url = child.attrGet("href") or child.attrGet("src")
        if url and "://" not in url:
            name, _, anchor = url.partition("#")
            yield (page.parent / name).resolve() if name else page, anchor


def anchors(page: Path) -> set[str]:
    """As GitHub makes them from headings."""
    tokens = _parse(page)
    titles = (tokens[at + 1].content for at, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def _parse(page: Path) -> list[Token]:
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))
