"""Ends a code completion where an editor wants it to: at a dedent, or when it has taken long."""

import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class LineLimits:
    indent: int = 0  # spaces and tabs that each line after the first must start with
    seconds: float = math.inf  # from the first token; after that, a line's end is the answer's


class LineScanner:
    """Passes text on until a limit is reached. As in llama-server, a blank line is a dedent."""

    def __init__(self, limits: LineLimits) -> None:
        self._limits = limits
        self._deadline: float | None = None
        self._missing = 0  # of this line's indentation
        self.reached = False

    def feed(self, text: str) -> str:
        if self.reached:
            return ""
        now = time.monotonic()
        if self._deadline is None:
            self._deadline = now + self._limits.seconds
        for place, character in enumerate(text):
            if self._missing and character not in " \t":
                self.reached = True
                return text[:place]
            if character == "\n" and now > self._deadline:
                self.reached = True
                return text[: place + 1]
            self._missing = self._limits.indent if character == "\n" else max(self._missing - 1, 0)
        return text
