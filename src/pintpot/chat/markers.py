"""Finding markers in text that is still arriving, with the same result however it is cut."""

import re
from collections.abc import Callable, Sequence

END = "\udfff"
"""Stands for the model's end token. Decoded text never holds half of a surrogate pair."""

_SPACE = r"\s{0,16}"
_NAME = r"[^<>\n\udfff]{1,256}"
_NAME_TO_LINE_END = r"[^\n\udfff]{1,256}(?=>\n|\Z)"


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


class Patterns:
    """Markers with gaps: `~` is any white space, `^` a line's start, and `{word}` a name."""

    def __init__(self, *patterns: str, brackets: bool = False) -> None:
        """With `brackets`, a name whose tag ends its line is first tried with any `<` and `>`."""
        named = [(p, _NAME_TO_LINE_END) for p in patterns if brackets and "{" in p]
        self._patterns = [
            (_compile(p, r"{}", name), _compile(p, r"(?:{}|\Z)", name))
            for p, name in [*named, *((p, _NAME) for p in patterns)]
        ]
        firsts = "".join({pattern.lstrip("^")[0] for pattern in patterns})
        self._first = re.compile(f"[{re.escape(firsts)}]")

    def search(
        self, text: str, start: int, final: bool, counts: Callable[[re.Match[str]], bool]
    ) -> tuple[int, re.Match[str] | None]:
        """Where the plain text stops, and the marker there, if it is certain yet."""
        for first in self._first.finditer(text, start):
            at = first.start()
            for whole, begun in self._patterns:
                if not begun.match(text, at):
                    continue
                match = whole.match(text, at)
                if counts(match) if match else not final:
                    return at, match
        return len(text), None


def _compile(pattern: str, step: str, name: str) -> re.Pattern[str]:
    """`step` wraps each part that needs a character."""
    parts = []
    for part in re.findall(r"\{\w+\}|.", pattern, re.DOTALL):
        if part in "~^":
            parts.append(_SPACE if part == "~" else r"(?<=\n)")
        else:
            group = f"(?P<{part[1:-1]}>{name})"
            parts.append(step.format(group if len(part) > 1 else re.escape(part)))
    return re.compile("".join(parts))
