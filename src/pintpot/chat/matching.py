"""Finds tags and stop strings in streamed text, with the same result however it is split."""

import re
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

END = "\udfff"
"""Stands for the model's end token. Decoded text never holds half of a surrogate pair."""

MAX_SPACE = 16  # characters of white space between the parts of a pattern
_SPECIAL = {" ": rf"\s{{0,{MAX_SPACE}}}", "^": r"(?<=\n)"}


class StopScanner:
    """Passes text on up to the first stop string, holding back whatever may yet become one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = [stop for stop in stops if stop]
        self._held = ""
        self.found: str | None = None

    def feed(self, text: str, final: bool = False) -> str:
        """The text that is now certain to come before any stop string."""
        if self.found:
            return ""
        if not self._stops:
            return text
        text = self._held + text
        # The string that ends first wins, as it would if characters came one at a time.
        hits = [(at + len(m), at, m) for m in self._stops if (at := text.find(m)) >= 0]
        if hits:
            _, at, self.found = min(hits)
            return text[:at]
        certain = len(text)
        if not final:
            certain = min((_unfinished(text, m) for m in self._stops), default=certain)
        self._held = text[certain:]
        return text[:certain]


def _unfinished(text: str, stop: str) -> int:
    """Where the longest start of `stop` that ends `text` begins; len(text) if there is none."""
    at = text.find(stop[0], max(len(text) - len(stop) + 1, 0))
    while at >= 0 and not stop.startswith(text[at:]):
        at = text.find(stop[0], at + 1)
    return at if at >= 0 else len(text)


class Capture(NamedTuple):
    """A part of a pattern that varies, as a named group does in a regex."""

    name: str
    regex: str


TagPattern = tuple[str | Capture, ...]
"""Starts with a string. In its strings, a space matches white space and `^` a line's start."""


class TagMatch(NamedTuple):
    pattern: TagPattern
    text: str
    captures: dict[str, str]


Accepts = Callable[[TagMatch], bool]


class TagMatcher:
    """Matches several patterns at once. Where more than one fits, the first listed wins."""

    def __init__(self, *patterns: TagPattern) -> None:
        self._patterns = [
            (pattern, re.compile(_regex(pattern, "{}")), re.compile(_regex(pattern, r"(?:{}|\Z)")))
            for pattern in patterns
        ]
        firsts = "".join({str(pattern[0]).lstrip("^")[0] for pattern in patterns})
        self._first = re.compile(f"[{re.escape(firsts)}]" if firsts else "(?!)")

    def search(
        self, text: str, start: int, final: bool, accepts: Accepts
    ) -> tuple[int, TagMatch | None]:
        """Where the plain text stops, and the match there if it is certain yet."""
        for first in self._first.finditer(text, start):
            if (found := self.match(text, first.start(), final, accepts)) is not False:
                return first.start(), found
        return len(text), None

    def match(
        self, text: str, at: int, final: bool, accepts: Accepts
    ) -> TagMatch | Literal[False] | None:
        """None if it is too soon to tell."""
        for pattern, whole, partial in self._patterns:
            if not partial.match(text, at):
                continue
            if not (match := whole.match(text, at)):
                if not final:
                    return None
            elif accepts(found := TagMatch(pattern, match[0], match.groupdict())):
                return found
        return False


class TextBuffer:
    """Text that has arrived, and is not yet read."""

    def __init__(self) -> None:
        self.final = False  # no more will come
        self._text = "\n"
        self._at = 1  # a pattern may look at the character before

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

    def take_until(self, matcher: TagMatcher, accepts: Accepts) -> tuple[str, TagMatch | None]:
        """Takes the plain text, and leaves the match after it."""
        at, found = matcher.search(self._text, self._at, self.final, accepts)
        return self.take(at - self._at), found

    def starts_with(self, matcher: TagMatcher) -> TagMatch | Literal[False] | None:
        """None if it is too soon to tell."""
        return matcher.match(self._text, self._at, self.final, lambda _: True)


def _regex(pattern: TagPattern, step: str) -> str:
    """`step` wraps each part that needs a character."""
    parts = []
    for part in pattern:
        if isinstance(part, Capture):
            parts.append(step.format(f"(?P<{part.name}>{part.regex})"))
        else:
            parts += [_SPECIAL.get(each) or step.format(re.escape(each)) for each in part]
    return "".join(parts)
