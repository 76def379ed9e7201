"""The commands of a shell script. It forgives what pasting, prose and Windows paths do to one."""

import re
from collections.abc import Iterator
from itertools import pairwise

from pintpot.migrate.launch.command import Command
from pintpot.migrate.launch.lexer import Lexer
from pintpot.migrate.launch.variables import Scope, closing_bracket

_END = r"&&|\|\||;;?|\|&?|&(?!>)|[()\s]|\Z"
_ASSIGNMENT = r"(?a)([A-Za-z_]\w*)(\+?)="
_PLACEHOLDER = r"<[A-Za-z][\w ./-]{0,60}(?<! )>"  # as in -m <your model>
_WINDOWS_PATH = r"(?=(?:[A-Za-z]:|\.\.?)\\(?![\\\s])|\\\\\w)"
_DECLARING = ("export", "local", "readonly", "declare", "typeset")
_LEADING = ("then", "else", "do", "{", "!", "$", "%", "-", "*", "\u2022")  # prompts, bullets too


class ShellWords(Lexer):
    """Reads words. `$` is ordinary text here."""

    continuation = "backslash"
    broken_continuation = r"\\{1,2}[ \t]+(?:#.*)?\n"
    # A continuation between spaces is a former line break. Markdown doubles the backslash.
    blank = r"[ \t]+|\\{1,2}\n|(?<=\s)(?:\\{1,2}|[\^`])(?=[ \t]|\Z)|\\(?= +-)|`#[^`\n]*`"

    def word(self, split: bool = True) -> list[str]:
        """The fields of the word that starts here: an unquoted variable may give any number."""
        if whole := self.take(_PLACEHOLDER):
            return [whole[0]]
        path = self.take(_WINDOWS_PATH + r"[^\s\"'$`;&|]*[^\s\"'$`;&|\\]")
        fields: list[list[str]] = [[path[0]] if path else []]
        while True:
            if plain := self.take(r"[^\s\\'\"$`;&|<>()]+"):
                fields[-1].append(plain[0])
            elif fields[-1] and (group := self.take(r"\([^\s()]{0,200}\)")):  # an unquoted regex's
                fields[-1].append(group[0])
            elif quote := self.peek("['\"]"):
                fields[-1].append(self._quoted(quote[0]))
            elif self.peek(f"{self.broken_continuation}|(?!`)(?:{self.blank})"):
                break
            elif escape := self.take(r"(?s)\\(?:([^\W_]|\.)|(.?))"):
                # A shell would drop the backslash before a letter, but it is meant as a path's.
                fields[-1].append(escape[0] if escape[1] else escape[2])
            elif ticks := self.take(r"(`[^`\n]{0,198}`)|`"):
                fields[-1].append(self._substitute(ticks[1]) if ticks[1] else "")
            elif self.peek(r"\$"):
                first, *others = re.split(r"\s+", self._dollar()) if split else [self._dollar()]
                fields[-1] += [first] if first else []
                fields += [[other] if other else [] for other in others]
            else:
                break
        return ["".join(pieces) for pieces in fields if pieces]

    def _quoted(self, quote: str) -> str:
        if path := self.take(f'"{_WINDOWS_PATH}([^"$\n]*)"'):
            return path[1]
        text, start = self.text, self.at + 1
        self.at, end = start, text.find(quote, start)
        after_letter = text[max(start - 2, 0) : start - 1].isalnum()
        is_prose = after_letter and (text[start : start + 1].isalpha() or "\n" in text[start:end])
        if end < 0 or is_prose:  # it's, the users', a 24" screen
            if not after_letter:
                self.notes.append(f"The quote on line {self.line} is never closed.")
            return quote
        if quote == "'":
            self.at = end + 1
            return text[start:end]
        pieces = []
        while piece := self.take(r'(?s)(?=\$)|\\(["\\$`])|\\\n|([^"\\$]+|\\.)'):
            pieces.append((piece[1] or piece[2] or "") if piece[0] else self._dollar())
        self.at += 1
        return "".join(pieces)

    def _dollar(self) -> str:
        start, self.at = self.at, closing_bracket(self.text, self.at + 1) or self.at + 1
        return self.text[start : self.at]

    def _substitute(self, command: str) -> str:
        return command


class ShellScript(ShellWords):
    """Follows the script's variables, and runs nothing."""

    def __init__(self, text: str, scope: Scope) -> None:
        super().__init__(text)
        self._scope = scope
        self._branches = 0  # open `if` and `case` blocks
        self._guarded = False  # by a test and && or ||
        self._heredocs: list[str] = []

    def __iter__(self) -> Iterator[Command]:
        self.take(r"\n+")  # a block of a post has one for every line before it
        while self.at < len(self.text):
            line, self.notes = self.line, []
            words, assigned, end = self._command()
            first = words[0] if words else ""
            if words and first not in _DECLARING:
                environ, notes = self._scope.environ() | assigned, self._scope.take_notes()
                is_multiline = self.line - line > (end == "\n")
                yield Command(f"line {line}", words, environ, self.notes + notes, is_multiline)
            self._branches += (first in ("if", "case")) - (first in ("fi", "esac"))
            self._guarded = end in ("&&", "||") and (self._guarded or first in ("[", "[[", "test"))
            for name in words[1:] if first == "unset" else ():
                self._scope.unset(name)
            while end == "\n" and self._heredocs:
                self.take(rf"(?ms).*?(?:^[ \t]*{self._heredocs.pop(0)}[ \t]*$|\Z)")

    def word(self, split: bool = True) -> list[str]:
        if array := self.take(r'"(\$@|\$\{(?:@|\w+\[@\])\})"'):
            return self._scope.expand_at(array[1], 0)[0]
        return super().word(split)

    def _command(self) -> tuple[list[str], dict[str, str], str]:
        """Its words, the variables that are set for it alone, and what ends it."""
        words: list[str] = []
        assigned: dict[str, str] = {}
        while True:
            self.skip_blanks()
            self.take("#.*")
            if end := self.take(_END):
                break
            if heredoc := self.take(r"<<-?[ \t]*['\"]?(\w+)['\"]?"):
                self._heredocs.append(heredoc[1])
            elif self.take(rf"(?!{_PLACEHOLDER})[0-9&]?[<>]{{1,3}}[&|]?"):  # a redirection
                self.skip_blanks()
                self.word()
            elif (not words or words[0] in _DECLARING) and (name := self.take(_ASSIGNMENT)):
                assigned |= self._assign(name[1], add=bool(name[2]), declared=bool(words))
            elif words[-1:] == ["--samplers"] and (bare := self.take(r"[^\s'\"$]+(?=\s|\Z)")):
                words.append(bare[0])  # its semicolons end nothing
            elif (fields := self.word()) and (words or fields[0] not in _LEADING):
                words += fields
        for index, (flag, variable) in enumerate(pairwise(words), 1):
            if flag in ("-e", "--env") and variable in self._scope:  # docker passes its value on
                words[index] += f"={self._scope.text(variable)}"
        return words, assigned, end[0]

    def _assign(self, name: str, add: bool, declared: bool) -> dict[str, str]:
        """Returns the variable if it is for the command that follows. If none does, sets it."""
        if self.take(r"\("):
            value = self._array()
        else:
            before = self._scope.text(name) if add and name in self._scope else ""
            value, add = [before + "".join(self.word(split=False))], False
        self.skip_blanks()
        if declared or self.peek(f"#|{_END}") or self.peek(_ASSIGNMENT):
            self._scope.set(name, value, add, branch=self._guarded or self._branches > 0)
            return {}
        return {name: " ".join(value)}

    def _array(self) -> list[str]:
        words: list[str] = []
        while self.skip_blanks() or not self.take(r"\)|\Z"):
            if not self.peek(r"\)|\Z") and not self.take(r"\s|#.*"):
                start = self.at
                words += self.word()
                self.at = max(self.at, start + 1)
        return words

    def _dollar(self) -> str:
        words, self.at = self._scope.expand_at(self.text, self.at)
        return " ".join(words)

    def _substitute(self, command: str) -> str:
        return self._scope.not_run(command)


def split(text: str) -> list[str]:
    """One command's words, over any number of lines, with no variables and no operators."""
    lexer = ShellWords(text)
    words: list[str] = []
    lexer.skip_blanks()
    while (start := lexer.at) < len(text):
        if not (fields := lexer.word()) and lexer.at == start:
            fields = text[start].split()
            lexer.at += 1
        if words and fields and not text[start - 1].isspace():
            words[-1] += fields.pop(0)
        words += fields
        lexer.skip_blanks()
    return words
