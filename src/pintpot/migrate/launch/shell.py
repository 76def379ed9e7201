"""The commands of a shell script, with its variables followed and nothing run."""

import re
from collections.abc import Iterator

from pintpot.migrate.launch.lexer import Lexer
from pintpot.migrate.launch.records import Statement
from pintpot.migrate.launch.scope import Scope

_END = re.compile(r"&&|\|\||;;?|\|&?|&(?!>)|[()\s]|\Z")
_COMMENT = re.compile(r"#.*")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=", re.ASCII)
_HEREDOC = re.compile(r"<<-?[ \t]*['\"]?(\w+)['\"]?")
_REDIRECTION = re.compile(r"(?!<[A-Za-z][\w ./-]{0,60}(?<! )>)[0-9&]?[<>]{1,3}[&|]?")
_UNTIL_SPACE = re.compile(r"[^\s'\"$]+(?=\s|\Z)")
_OPEN, _CLOSE, _NEWLINE = re.compile(r"\("), re.compile(r"\)|\Z"), re.compile(r"\s")

_DECLARING = ("export", "local", "readonly", "declare", "typeset")
_LEADING = ("then", "else", "do", "{", "!", "$", "%", "-", "*", "\u2022")  # prompts, bullets too
_EMPTY_LINES = re.compile(r"\n+")
_TESTS = ("[", "[[", "test")


def statements(text: str, scope: Scope) -> Iterator[Statement]:
    return _Script(text, scope).statements()


class _Script:
    def __init__(self, text: str, scope: Scope) -> None:
        self._lexer, self._scope = Lexer(text, scope), scope
        self._branches = 0  # open `if` and `case` blocks
        self._guarded = False  # by a test and && or ||
        self._heredocs: list[str] = []

    def statements(self) -> Iterator[Statement]:
        lexer = self._lexer
        lexer.take(_EMPTY_LINES)  # a block of a post has one for every line before it
        while lexer.at < len(lexer.text):
            line = lexer.line
            words, assigned, end = self._command()
            if words and words[0] not in _DECLARING:
                environ = self._scope.environ() | {name: " ".join(x) for name, x in assigned}
                notes = lexer.notes + self._scope.take_notes()
                continued = lexer.line - line > (end == "\n")
                yield Statement(self._with_passed_on(words), line, environ, notes, continued)
            lexer.notes = []
            self._follow(words, end)

    def _command(self) -> tuple[list[str], list[tuple[str, list[str]]], str]:
        """Its words, the variables that are set for it alone, and what ends it."""
        lexer = self._lexer
        words: list[str] = []
        assigned: list[tuple[str, list[str]]] = []
        while True:
            lexer.skip_blanks()
            if end := lexer.take(_END):
                return words, assigned, end[0]
            if lexer.take(_COMMENT):
                continue
            if heredoc := lexer.take(_HEREDOC):
                self._heredocs.append(heredoc[1])
            elif lexer.take(_REDIRECTION):
                lexer.skip_blanks()
                lexer.word()
            elif (not words or words[0] in _DECLARING) and (name := lexer.take(_ASSIGNMENT)):
                value = self._assign(name[1], add=bool(name[2]), declared=bool(words))
                assigned += [] if value is None else [(name[1], value)]
            elif words[-1:] == ["--samplers"] and (unquoted := lexer.take(_UNTIL_SPACE)):
                words.append(unquoted[0])  # its semicolons end nothing
            else:
                fields = lexer.word()
                if words or not fields or fields[0] not in _LEADING:
                    words += fields

    def _assign(self, name: str, add: bool, declared: bool) -> list[str] | None:
        """Returns the value if it is for the command that follows, and sets it if there is none."""
        lexer, scope = self._lexer, self._scope
        if lexer.take(_OPEN):
            value = self._array()
        else:
            before = scope.text(name) if add and scope.has(name) else ""
            value, add = [before + "".join(lexer.word(split=False))], False
        lexer.skip_blanks()
        ahead = _COMMENT.match(lexer.text, lexer.at) or _END.match(lexer.text, lexer.at)
        if ahead or declared or _ASSIGNMENT.match(lexer.text, lexer.at):
            scope.set(name, value, add, branch=self._guarded or self._branches > 0)
            return None
        return value

    def _array(self) -> list[str]:
        lexer = self._lexer
        words: list[str] = []
        while True:
            lexer.skip_blanks()
            if lexer.take(_CLOSE):
                return words
            start = lexer.at
            if not (lexer.take(_NEWLINE) or lexer.take(_COMMENT)):
                words += lexer.word()
                lexer.at = max(lexer.at, start + 1)

    def _with_passed_on(self, words: list[str]) -> list[str]:
        """`docker run -e NAME` takes its value from the script."""
        return [
            f"{word}={self._scope.text(word)}"
            if before in ("-e", "--env") and self._scope.has(word)
            else word
            for before, word in zip(["", *words], words, strict=False)
        ]

    def _follow(self, words: list[str], end: str) -> None:
        first = words[0] if words else ""
        self._branches += (first in ("if", "case")) - (first in ("fi", "esac"))
        self._guarded = end in ("&&", "||") and (self._guarded or first in _TESTS)
        if first == "unset":
            for name in words[1:]:
                self._scope.unset(name)
        while end == "\n" and self._heredocs:
            last = re.compile(rf"(?m)^[ \t]*{self._heredocs.pop(0)}[ \t]*$")
            found = last.search(self._lexer.text, self._lexer.at)
            self._lexer.at = found.end() if found else len(self._lexer.text)
