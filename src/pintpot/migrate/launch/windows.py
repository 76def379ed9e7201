"""The commands of a batch file or a PowerShell script."""

import re
from collections.abc import Iterator
from itertools import pairwise

from pintpot.migrate.launch.command import Command
from pintpot.migrate.launch.lexer import Lexer, logical_lines
from pintpot.migrate.launch.limits import check_nesting
from pintpot.migrate.launch.variables import Scope, arithmetic

_BATCH_PROMPT = re.compile(r"^[A-Za-z]:\\[^>\"]{0,200}>(?=[\w.\"])")
_BATCH_VARIABLE = re.compile(r"%%|%~dp0|%~?[0-9*]|%([A-Za-z_][\w()]*)%|!([A-Za-z_]\w*)!")
_BATCH_COMMAND = re.compile(r'(?:"[^"]*"?|\^.?|>&|[^"^&|])+')
_BATCH_SET = re.compile(r'(?i)@?(if\s.{0,200}?[\s(])?set\s+(?:/([ap])\s+)?("?)(\w+)=(.*)')
_BATCH_WORD = re.compile(
    r'[0-9]?[<>]{1,2}\s*(?:"[^"]*"|\S+)'  # a redirection, which is no word
    r'|((?:"\{.{0,2000}?\}"(?=\s|$)|"[^"]*"?|\^.?|[^\s"^<>])+)'  # JSON keeps its inner quotes
)

_NAME = r"(?:(?:env|script|global):)?(\w+)"
_ASSIGNMENT = rf"(?i)(?:\[[\w\[\]]{{1,20}}\][ \t]*)?\${_NAME}[ \t]*(\+?)="
_END = r"[\n;|{})]|&&|\Z"
_PIECE = (
    r"""(?s)(?<![A-Za-z0-9])'(?P<single>(?:[^']|'')*+)'|"(?P<double>(?:[^"`]|`.|"")*+)"|"""
    r"""(?P<bare>(?:\$\{[\w:]+\}|`\S|(?<=[A-Za-z0-9])'|[^\s`;|{}(),'"])+|.)"""
)
_INTERPOLATED = rf'(?is)`(.)|("")|\$\{{{_NAME}\}}|\$\(\${_NAME}\)|\${_NAME}|(\$\([^()]{{0,99}}\))'
_BUILT_IN = {"psscriptroot": ["."], "true": ["true"], "false": ["false"], "args": []}
_BRANCHING = ("if", "elseif", "else", "switch", "catch")
_START_SWITCHES = ("-nonewwindow", "-wait", "-passthru", "-filepath", "-argumentlist", "-args")
_START_OPTIONS = re.compile(r"(?i)-(WindowStyle|WorkingDirectory|Verb|RedirectStandard\w+)")


def read_batch(text: str, scope: Scope) -> Iterator[Command]:
    def value(variable: re.Match[str]) -> str:
        if name := variable[1] or variable[2]:
            return "." if name.upper() == "CD" else scope.text(name)
        return {"%%": "%", "%~dp0": ".\\"}.get(variable[0], "")

    branches = 0
    for number, lines, notes in logical_lines(text, r"(?i)@?(rem(\s|$)|:)", "^"):
        line = _BATCH_VARIABLE.sub(value, _BATCH_PROMPT.sub("", " ".join(lines)))
        for part in map(str.strip, _BATCH_COMMAND.findall(line)):
            if setting := _BATCH_SET.fullmatch(part):
                _set(setting, scope, branch=branches > 0)
            elif words := _split_batch(part.removeprefix("@")):
                environ, more = scope.environ(), scope.take_notes()
                yield Command(f"line {number}", words, environ, notes + more, len(lines) > 1)
            branches = max(branches - part.startswith(")"), 0) + part.endswith("(")


def _split_batch(line: str) -> list[str]:
    words = []
    for word in filter(None, _BATCH_WORD.findall(line)):
        if word.startswith('"{'):
            words.append(re.sub(r'\\"|""', '"', word[1:-1]))
        elif word != "^":  # a former line break
            words.append(re.sub(r'"([^"]*)"?|\^(.)', r"\1\2", word))
    return words


def _set(setting: re.Match[str], scope: Scope, branch: bool) -> None:
    condition, option, quote, name, value = setting.groups("")
    value = value.rsplit('"', 1)[0] if quote else re.sub(r"\^(.)", r"\1", value)
    if option.lower() == "a":
        value = arithmetic(value) or scope.not_run(value)
    if option.lower() != "p":  # which asks the user
        scope.set(name, [value], branch=branch or bool(condition))


class PowerShellScript(Lexer):
    continuation = "backtick"
    broken_continuation = r"`[ \t]+(?:#[^\n]*)?\n"
    blank = (
        r"(?is)[ \t]+|`\n|(?<=\s)`(?=\s|\Z)|<#.*?(?:#>|\Z)|#[^\n]*|--%"
        r'|(?<!\S)PS [A-Z]:[^>\n]{0,200}>|[0-9*]?>{1,2}(?:&1|[ \t]*(?:"[^"\n]*"|\S+))'
    )  # comments, a prompt and redirections too

    def __init__(self, text: str, scope: Scope) -> None:
        super().__init__(text)
        self._scope = scope
        self._blocks: list[bool] = []  # for each open brace, whether it is a branch
        for name, words in _BUILT_IN.items():
            scope.set(name, words)

    def __iter__(self) -> Iterator[Command]:
        scope = self._scope
        while self.at < len(self.text):
            self.notes = []
            self.skip_blanks()
            line, words = self.line, self._words()
            if words and (command := _unwrap_start_process(words)):
                notes = self.notes + scope.take_notes()
                yield Command(f"line {line}", command, scope.environ(), notes, self.line > line)
            if self.peek("{"):
                self._blocks.append(bool(words) and words[0].lower() in _BRANCHING)
            elif self.peek("}") and self._blocks:
                self._blocks.pop()
            self.take(_END)

    def _words(self, depth: int = 0) -> list[str]:
        """Up to the end of a statement or a bracket. Commas separate words in an expression."""
        check_nesting(depth)
        words: list[str] = []
        joins = False  # the next piece continues the last word
        while True:
            joins = not self.skip_blanks() and joins
            if self.peek(_END):
                return words
            if name := self.take(_ASSIGNMENT):
                value = _evaluate(self._words(depth + 1))
                self._scope.set(name[1], value, bool(name[2]), any(self._blocks[-16:]))
            elif self.take(r"[@$]?\("):
                inner = self._words(depth + 1)
                while not self.take(r"\)|\Z"):
                    self.take(_END)
                    inner += self._words(depth + 1)
                words += _evaluate(inner)
                joins = False
            elif (depth or "start-process" in "".join(words[:1]).lower()) and self.take(","):
                while self.skip_blanks() or self.take("\n"):
                    pass
                if self.peek(_ASSIGNMENT):  # the next of param(...)
                    return words
                joins = False
            elif (piece := self.take(_PIECE)) and (fields := self._fields(piece)):
                if joins and words:
                    words[-1] += fields.pop(0)
                words += fields
                joins = True

    def _fields(self, piece: re.Match[str]) -> list[str]:
        def value(found: re.Match[str]) -> str:
            escaped, doubled, *names, command = found.groups()
            if name := next(filter(None, names), None):
                return " ".join(self._scope.words(name))
            return escaped or (doubled and '"') or self._scope.not_run(command)

        if alone := re.fullmatch(rf"(?i)[$@]{_NAME}", piece[0]):
            return list(self._scope.words(alone[1]))
        if piece["single"] is None:
            text = re.sub(_INTERPOLATED, value, piece["bare"] or piece["double"])
        else:
            text = piece["single"].replace("''", "'")
        # Before version 7.3, PowerShell needs a backslash to pass a quote on to a program.
        return [text.replace('\\"', '"') if text.startswith("{") else text]


def _evaluate(words: list[str]) -> list[str]:
    """The few expressions that launch scripts use."""
    if words and words[0].lower() == "join-path":
        return ["\\".join(word.rstrip("\\") for word in words[1:] if not word.startswith("-"))]
    if re.search(r"\d ?[*/+] ?\d", sum_ := " ".join(words)) and (result := arithmetic(sum_)):
        return [result]
    if len(words) > 2 and set(words[1::2]) == {"+"} and not words[0].startswith("-"):
        return ["".join(words[::2])]
    return [word for word in words if word != "+"]


def _unwrap_start_process(words: list[str]) -> list[str]:
    if words[0].lower() != "start-process":
        return words
    command = [
        word
        for before, word in pairwise(words)
        if word.lower() not in _START_SWITCHES
        and not (_START_OPTIONS.fullmatch(word) or _START_OPTIONS.fullmatch(before))
    ]
    if len(command) == 2:
        return [command[0], *_split_batch(command[1])]
    return [word.strip('"') if word.startswith('"') else word for word in command]
