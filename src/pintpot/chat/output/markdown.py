"""Tracks the model's Markdown, to tell a tag that it quotes from one that it means."""

import re
from typing import Literal

Place = Literal["fence", "span", "line"]  # a fenced block, `code`, or a quoted or indented line


class MarkdownTracker:
    """Text is parsed lazily, since the state matters only at the start of a tag."""

    def __init__(self, tag: str) -> None:
        self.saw_tag = False  # whether that tag has come in the open fence
        self._lexer = re.compile(rf"\n( {{4}}|\t| *>)?|`+|~{{3,}}|{re.escape(tag)}|[^\s`~<]+|\S")
        self._tag = tag
        self._unread = ["\n"]
        self._fence = ""  # the run that opened it
        self._span = ""  # likewise
        self._quoted_line = False
        self._line: list[str] = []  # its first two lexemes

    def add(self, text: str) -> None:
        self._unread.append(text)

    @property
    def place(self) -> Place | None:
        self._read()
        if self._fence:
            return "fence"
        return "span" if self._span else "line" if self._quoted_line else None

    @property
    def fence(self) -> str:
        """What would close the open fence."""
        self._read()
        return self._fence

    @property
    def at_line_start(self) -> bool:
        self._read()
        return not self._line

    def _read(self) -> None:
        text, self._unread = "".join(self._unread), []
        for lexeme in self._lexer.finditer(text):
            self._advance(lexeme[0])

    def _advance(self, lexeme: str) -> None:
        if lexeme[0] == "\n":
            self._end_line()
            self._quoted_line = len(lexeme) > 1
            return
        if self._fence:
            self.saw_tag |= lexeme == self._tag
        elif not self._span and (lexeme[0] == "`" or (lexeme.startswith("~~~") and not self._line)):
            self._span = lexeme
        elif lexeme == self._span:
            self._span = ""
        if len(self._line) < 2:
            self._line.append(lexeme)

    def _end_line(self) -> None:
        if len(self._span) >= 3:
            self._fence = self._span
        elif self._fence and len(self._line) == 1 and self._line[0].startswith(self._fence):
            self._fence, self.saw_tag = "", False
        self._span, self._line = "", []
