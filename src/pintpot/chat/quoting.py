"""Follows the model's Markdown, to tell a tag that it quotes from one that it means."""

import re
from typing import Literal

Place = Literal["fence", "span", "line"]  # a fenced block, `code`, or a quoted or indented line


class Quoting:
    """It is asked only at the start of a tag, and reads nothing until then."""

    def __init__(self, watched: str) -> None:
        self.saw_watched = False  # whether that tag has come in the open fence
        self._marks = re.compile(
            rf"\n( {{4}}|\t| *>)?|`+|~{{3,}}|{re.escape(watched)}|[^\s`~<]+|\S"
        )
        self._watched = watched
        self._unread = ["\n"]
        self._fence = ""  # the run that opened it
        self._span = ""  # likewise
        self._quoted_line = False
        self._line: list[str] = []  # its first two marks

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
        for mark in self._marks.finditer(text):
            self._note(mark[0])

    def _note(self, mark: str) -> None:
        if mark[0] == "\n":
            self._end_line()
            self._quoted_line = len(mark) > 1
            return
        if self._fence:
            self.saw_watched |= mark == self._watched
        elif not self._span and (mark[0] == "`" or (mark.startswith("~~~") and not self._line)):
            self._span = mark
        elif mark == self._span:
            self._span = ""
        if len(self._line) < 2:
            self._line.append(mark)

    def _end_line(self) -> None:
        if len(self._span) >= 3:
            self._fence = self._span
        elif self._fence and len(self._line) == 1 and self._line[0].startswith(self._fence):
            self._fence, self.saw_watched = "", False
        self._span, self._line = "", []
