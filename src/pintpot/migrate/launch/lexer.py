"""What the readers of scripts share: a position in the text, and lines that continue."""

import re
from collections.abc import Iterator

from pintpot.options.lookup import is_flag

_Lines = tuple[int, list[str], list[str]]  # the number of the first, the lines, and notes
_BROKEN_CONTINUATION = (
    "A space or a comment follows the {} on line {}, so the command really ends there. "
    "It is read as if it went on."
)


class Lexer:
    continuation: str  # what messages call the character that continues a line
    broken_continuation: str  # the pattern of that character with something after it
    blank: str  # the pattern of all else that only separates words

    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0
        self.notes: list[str] = []
        self._counted, self._line = 0, 1

    @property
    def line(self) -> int:
        self._line += self.text.count("\n", self._counted, self.at)
        self._counted = self.at
        return self._line

    def peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self.text, self.at)

    def take(self, pattern: str) -> re.Match[str] | None:
        if match := self.peek(pattern):
            self.at = match.end()
        return match

    def skip_blanks(self) -> bool:
        """True if there were any."""
        start = self.at
        while (broken := self.take(self.broken_continuation)) or self.take(self.blank):
            if broken:
                self.notes.append(_BROKEN_CONTINUATION.format(self.continuation, self.line - 1))
        return self.at > start


def logical_lines(text: str, comment: str, ending: str) -> Iterator[_Lines]:
    """Groups lines that end in `ending` with the next, and leaves out comments."""
    lines: list[str] = []
    notes: list[str] = []
    first = 1
    for number, written in enumerate([*text.split("\n"), ""], 1):
        if re.match(comment, line := written.strip()):
            continue
        first = first if lines else number
        lines.append(line.removesuffix(ending))
        if not line.endswith(ending):
            yield first, lines, notes
            lines, notes = [], []
        elif not written.endswith(ending):
            notes.append(_BROKEN_CONTINUATION.format(ending.replace("\\", "backslash"), number))


def directives(text: str) -> list[tuple[int, str, list[str]]]:
    """The logical lines of a unit or a Dockerfile. A line of flags joins the one before it."""
    found: list[_Lines] = []
    for number, lines, notes in logical_lines(text, "[#;]", "\\"):
        if found and is_flag(lines[0]):
            found[-1][1].extend(lines)
            found[-1][2].extend([rejoined_note(f"line {number}", lines[0].split()[0]), *notes])
        elif any(lines):
            found.append((number, lines, notes))
    return [(number, " ".join(lines).strip(), notes) for number, lines, notes in found]


def rejoined_note(line: str, first_word: str, continuation: str = "backslash") -> str:
    return (
        f"{line.capitalize()} ({first_word[:40]} ...) is orphaned: no {continuation} joins it to "
        "the command above, so the server never got it. It is included here."
    )
