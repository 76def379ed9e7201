"""Cuts shell text into words, and forgives what pasting, prose and Windows paths do to it."""

import re

from pintpot.migrate.launch.scope import Scope, closing

SPACE_AFTER_MARK = (
    "A space or a comment follows the {} on line {}, so the command really ends there. "
    "It is read as if it went on."
)

# A mark between spaces is a former line break. Markdown doubles the backslash.
_BLANK = re.compile(r"[ \t]+|\\{1,2}\n|(?<=\s)(?:\\{1,2}|[\^`])(?=[ \t]|\Z)|\\(?= +-)|`#[^`\n]*`")
_BROKEN_CONTINUATION = re.compile(r"\\{1,2}[ \t]+(?:#.*)?\n")
_PLAIN = re.compile(r"[^\s\\'\"$`;&|<>()]+")
_PLACEHOLDER = re.compile(r"<[A-Za-z][\w ./-]{0,60}(?<! )>")
_WINDOWS = r"(?:[A-Za-z]:|\.\.?)\\(?![\\\s])|\\\\\w"
_BARE_WINDOWS_PATH = re.compile(rf"(?={_WINDOWS})[^\s\"'$`;&|]*[^\s\"'$`;&|\\]")
_QUOTED_WINDOWS_PATH = re.compile(rf'"(?={_WINDOWS})([^"$\n]*)"')
_IN_QUOTES = re.compile(r'[^"\\$]+|\\.|\$', re.DOTALL)
_WHOLE_ARRAY = re.compile(r'"(\$@|\$\{(?:@|\w+\[@\])\})"')
_IN_WORD_GROUP = re.compile(r"\([^\s()]{0,200}\)")  # of a pattern that lost its quotes


class Lexer:
    """With no scope, `$` is an ordinary character."""

    def __init__(self, text: str, scope: Scope | None) -> None:
        self.text, self.at = text, 0
        self.notes: list[str] = []
        self._scope = scope
        self._counted, self._line = 0, 1

    @property
    def line(self) -> int:
        self._line += self.text.count("\n", self._counted, self.at)
        self._counted = self.at
        return self._line

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self.text, self.at):
            self.at = match.end()
        return match

    def skip_blanks(self) -> None:
        while True:
            line = self.line
            if self.take(_BROKEN_CONTINUATION):
                self.notes.append(SPACE_AFTER_MARK.format("backslash", line))
            elif not self.take(_BLANK):
                return

    def word(self, split: bool = True) -> list[str]:
        """The fields of the word that starts here: an unquoted variable may give any number."""
        if self._scope and (array := self.take(_WHOLE_ARRAY)):
            return self._scope.dollar(array[1], 0)[0]
        if whole := self.take(_PLACEHOLDER):
            return [whole[0]]
        fields: list[list[str]] = [[path[0]] if (path := self.take(_BARE_WINDOWS_PATH)) else []]
        while self.at < len(self.text):
            character = self.text[self.at]
            if plain := self.take(_PLAIN) or (fields[-1] and self.take(_IN_WORD_GROUP)):
                fields[-1].append(plain[0])
            elif character in "'\"":
                fields[-1].append(self._quoted(character))
            elif character == "\\" and (escaped := self._escaped()) is not None:
                fields[-1].append(escaped)
            elif character == "`":
                fields[-1].append(self._backticks())
            elif character == "$":
                value = self._dollar()
                first, *others = re.split(r"\s+", value) if split else [value]
                fields[-1] += [first] if first else []
                fields += [[other] if other else [] for other in others]
            else:
                break
        return ["".join(pieces) for pieces in fields if pieces]

    def _escaped(self) -> str | None:
        following = self.text[self.at + 1 : self.at + 2]
        if _BROKEN_CONTINUATION.match(self.text, self.at) or _BLANK.match(self.text, self.at):
            return None
        self.at += 2
        # A shell would drop this backslash, but no one writes it for that: it is a path's.
        return f"\\{following}" if following.isalnum() or following == "." else following

    def _quoted(self, quote: str) -> str:
        if path := self.take(_QUOTED_WINDOWS_PATH):
            return path[1]
        start, text = self.at + 1, self.text
        end = text.find(quote, start)
        after_letter = text[max(start - 2, 0) : start - 1].isalnum()
        is_prose = after_letter and (text[start : start + 1].isalpha() or "\n" in text[start:end])
        self.at = start
        if end < 0 or is_prose:  # it's, the users', a 24" screen
            if not after_letter:
                self.notes.append(f"The quote on line {self.line} is never closed.")
            return quote
        if quote == "'":
            self.at = end + 1
            return text[start:end]
        pieces = []
        while piece := _IN_QUOTES.match(text, self.at):
            if piece[0] == "$":
                pieces.append(self._dollar())
            else:
                self.at = piece.end()
                is_escape = piece[0][0] == "\\" and piece[0][1] in '"\\$`\n'
                pieces.append(piece[0][1].strip("\n") if is_escape else piece[0])
        self.at += 1
        return "".join(pieces)

    def _dollar(self) -> str:
        start = self.at
        if self._scope:
            words, self.at = self._scope.dollar(self.text, start)
            return " ".join(words)
        self.at = closing(self.text, start + 1) or start + 1
        return self.text[start : self.at]

    def _backticks(self) -> str:
        start = self.at
        end = self.text.find("`", start + 1, start + 200)
        if end < 0 or "\n" in self.text[start:end]:
            self.at += 1
            return ""
        self.at = end + 1
        command = self.text[start : self.at]
        return self._scope.not_run(command) if self._scope else command


def split(text: str) -> list[str]:
    """One command's words, over any number of lines, with no variables and no operators."""
    lexer = Lexer(text, None)
    words: list[str] = []
    lexer.skip_blanks()
    while lexer.at < len(text):
        start = lexer.at
        glued = bool(words) and not text[start - 1].isspace()
        if not (fields := lexer.word()) and lexer.at == start:
            fields = text[start].split()
            lexer.at += 1
        if glued and fields:
            words[-1] += fields.pop(0)
        words += fields
        lexer.skip_blanks()
    return words
