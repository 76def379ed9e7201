"""Finding markers in text that is still arriving, with the same result however it is cut."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

END = "\udfff"
"""Stands for the model's end token. Decoded text never holds half of a surrogate pair."""

MOST_SPACE = 16  # between the parts of a marker
_SIGNS = {" ": rf"\s{{0,{MOST_SPACE}}}", "^": r"(?<=\n)"}


class Scanner:
    """Passes text on up to the first marker, holding back whatever may yet become one."""

    def __init__(self, markers: Sequence[str]) -> None:
        self._markers = [marker for marker in markers if marker]
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str, final: bool = False) -> str:
        """The text that is now certain to come before any marker."""
        if self.found:
            return ""
        if not self._markers:
            return text
        text = self._held + text
        # The marker that ends first wins, as it would if characters came one at a time.
        hits = [(at + len(m), at, m) for m in self._markers if (at := text.find(m)) >= 0]
        if hits:
            _, at, self.found = min(hits)
            return text[:at]
        certain = len(text)
        if not final:
            certain = min((_unfinished(text, m) for m in self._markers), default=certain)
        self._held = text[certain:]
        return text[:certain]


def _unfinished(text: str, marker: str) -> int:
    """Where the longest start of `marker` that ends `text` begins; len(text) if there is none."""
    at = text.find(marker[0], max(len(text) - len(marker) + 1, 0))
    while at >= 0 and not marker.startswith(text[at:]):
        at = text.find(marker[0], at + 1)
    return at if at >= 0 else len(text)


class Gap(NamedTuple):
    """A part of a marker that varies."""

    name: str
    regex: str


Marker = tuple[str | Gap, ...]
"""In its strings, a space is any white space, and `^` a line's start. It starts with a string."""


class MarkerMatch(NamedTuple):
    marker: Marker
    text: str
    gaps: dict[str, str]


Counts = Callable[[MarkerMatch], bool]


class Markers:
    """Where several fit, the first that is listed wins."""

    def __init__(self, *markers: Marker) -> None:
        self._markers = [
            (marker, re.compile(_regex(marker, "{}")), re.compile(_regex(marker, r"(?:{}|\Z)")))
            for marker in markers
        ]
        firsts = "".join({str(marker[0]).lstrip("^")[0] for marker in markers})
        self._first = re.compile(f"[{re.escape(firsts)}]" if firsts else "(?!)")

    def search(
        self, text: str, start: int, final: bool, counts: Counts
    ) -> tuple[int, MarkerMatch | None]:
        """Where the plain text stops, and the marker there, if it is certain yet."""
        for first in self._first.finditer(text, start):
            if (found := self.match(text, first.start(), final, counts)) is not False:
                return first.start(), found
        return len(text), None

    def match(
        self, text: str, at: int, final: bool, counts: Counts
    ) -> MarkerMatch | Literal[False] | None:
        """None if it is too soon to tell."""
        for marker, whole, begun in self._markers:
            if not begun.match(text, at):
                continue
            if not (match := whole.match(text, at)):
                if not final:
                    return None
            elif counts(found := MarkerMatch(marker, match[0], match.groupdict())):
                return found
        return False


class TextBuffer:
    """Text that has arrived, and is not yet read."""

    def __init__(self) -> None:
        self.final = False  # no more will come
        self._text = "\n"
        self._at = 1  # a marker may look at the character before

    def __len__(self) -> int:
        return len(self._text) - self._at

    def add(self, text: str, final: bool) -> None:
        self._text, self._at, self.final = self._text[self._at - 1 :] + text, 1, final

    def peek(self, count: int) -> str:
        return self._text[self._at : self._at + count]

    def take(self, count: int) -> str:
        """END is taken, but not returned."""
        self._at += count
        return self._text[self._at - count : self._at].removesuffix(END)

    def take_run(self, run: re.Pattern[str]) -> str:
        match = run.match(self._text, self._at)
        return self.take(len(match[0])) if match else ""

    def take_until(self, markers: Markers, counts: Counts) -> tuple[str, MarkerMatch | None]:
        """Takes the plain text, and leaves the marker after it."""
        at, found = markers.search(self._text, self._at, self.final, counts)
        return self.take(at - self._at), found

    def starts_with(self, markers: Markers) -> MarkerMatch | Literal[False] | None:
        """None if it is too soon to tell."""
        return markers.match(self._text, self._at, self.final, lambda _: True)


def _regex(marker: Marker, step: str) -> str:
    """`step` wraps each part that needs a character."""
    parts = []
    for part in marker:
        if isinstance(part, Gap):
            parts.append(step.format(f"(?P<{part.name}>{part.regex})"))
        else:
            parts += [_SIGNS.get(each) or step.format(re.escape(each)) for each in part]
    return "".join(parts)
