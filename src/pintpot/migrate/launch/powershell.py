"""The commands of a PowerShell script."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from pintpot.migrate.launch import batch
from pintpot.migrate.launch.lexer import SPACE_AFTER_MARK
from pintpot.migrate.launch.limits import check_nesting
from pintpot.migrate.launch.records import Statement
from pintpot.migrate.launch.scope import Scope, arithmetic

_NAME = r"(?:(?:env|script|global):)?(\w+)"
_TOKEN = re.compile(
    rf"""(?isx)
      (?P<broken>`[ \t]+(?:\#[^\n]*)?\n)
    | (?P<blank>[ \t]+ | `\n | (?<=\s)`(?=\s|\Z) | <\#.*?(?:\#>|\Z) | \#[^\n]* | --%
        | (?<!\S)PS\ [A-Z]:[^>\n]{{0,200}}> | [0-9*]?>{{1,2}}(?:&1|[ \t]*(?:"[^"\n]*"|\S+)))
    | (?P<assign>(?:\[[\w\[\]]{{1,20}}\][ \t]*)?\${_NAME}[ \t]*(?P<add>\+?)=)
    | (?P<end>[\n;|{{}}] | &&)
    | (?P<open>[@$]?\() | (?P<close>\)) | (?P<comma>,)
    | (?P<single>(?<![A-Z0-9])'(?:[^']|'')*+')
    | (?P<double>"(?:[^"`]|`.|"")*+")
    | (?P<bare>(?:\$\{{[\w:]+\}}|`\S|(?<=[A-Z0-9])'|[^\s`;|{{}}(),'"])+ | .)
    """
)
_INSIDE = re.compile(
    rf'(?is)`(.)|("")|\$\{{{_NAME}\}}|\$\(\${_NAME}\)|\${_NAME}|(\$\([^()]{{0,99}}\))'
)
_ALONE = re.compile(rf"(?i)[$@]{_NAME}")
_BRANCHING = ("if", "elseif", "else", "switch", "catch")
_START_SWITCHES = ("-nonewwindow", "-wait", "-passthru", "-filepath", "-argumentlist", "-args")
_START_OPTIONS = re.compile(r"(?i)-(WindowStyle|WorkingDirectory|Verb|RedirectStandard\w+)")


class _Token(NamedTuple):
    kind: str
    match: re.Match[str]
    line: int
    spaced: bool  # from the one before


def statements(text: str, scope: Scope) -> Iterator[Statement]:
    tokens = deque(_tokens(text))
    blocks: list[bool] = []  # for each open brace, whether it is a branch
    while tokens:
        line, words = tokens[0].line, _words(tokens, scope, any(blocks[-16:]))
        end = tokens.popleft() if tokens else None
        if words and (command := _started(words)):
            continued = end is not None and end.line > line
            yield Statement(command, line, scope.environ(), scope.take_notes(), continued)
        if end and end.match[0] == "{":
            blocks.append(bool(words) and words[0].lower() in _BRANCHING)
        elif end and end.match[0] == "}" and blocks:
            blocks.pop()


def _tokens(text: str) -> Iterator[_Token]:
    line, spaced = 1, True
    for match in _TOKEN.finditer(text):
        kind = match.lastgroup or ""
        if kind != "blank":
            yield _Token(kind, match, line, spaced)
        spaced = kind not in ("single", "double", "bare", "comma")
        line += match[0].count("\n")


def _words(
    tokens: deque[_Token], scope: Scope, branch: bool, depth: int = 0, listing: bool = False
) -> list[str]:
    """Up to the end of a statement or a bracket. When `listing`, commas only part words."""
    check_nesting(depth)
    words: list[str] = []
    glue = False
    while tokens and tokens[0].kind not in ("end", "close"):
        kind, match, line, spaced = tokens.popleft()
        glue = glue and not spaced
        if kind == "broken":
            scope.note(SPACE_AFTER_MARK.format("backtick", line))
        elif kind == "assign":
            value = _words(tokens, scope, branch, depth + 1, listing=True)
            name = re.findall(r"\w+", match[0])[-1]
            scope.set(name, _evaluated(value), bool(match["add"]), branch)
        elif kind == "open":
            words += _bracket(tokens, scope, branch, depth + 1)
        elif kind == "comma" and (listing or "start-process" in " ".join(words[:1]).lower()):
            while tokens and tokens[0].match[0] == "\n":
                tokens.popleft()
            if tokens and tokens[0].kind == "assign":  # the next of param(...)
                break
            glue = False
        elif fields := _fields(kind, match[0], scope):
            if glue and words:
                words[-1] += fields.pop(0)
            words += fields
            glue = True
    return words


def _bracket(tokens: deque[_Token], scope: Scope, branch: bool, depth: int) -> list[str]:
    words = []
    while tokens and tokens[0].kind != "close":
        if tokens[0].kind == "end":
            tokens.popleft()
        else:
            words += _words(tokens, scope, branch, depth, listing=True)
    if tokens:
        tokens.popleft()
    return _evaluated(words)


def _fields(kind: str, text: str, scope: Scope) -> list[str]:
    def value(found: re.Match[str]) -> str:
        escaped, doubled, *names, command = found.groups()
        if name := next(filter(None, names), None):
            return " ".join(_variable(name, scope))
        return escaped or (doubled and '"') or scope.not_run(command)

    if kind == "bare" and (alone := _ALONE.fullmatch(text)):
        return list(_variable(alone[1], scope))
    if kind == "single":
        text = text[1:-1].replace("''", "'")
    else:
        text = _INSIDE.sub(value, text[1:-1] if kind == "double" else text)
    # Before version 7.3, PowerShell needs a backslash to pass a quote on to a program.
    return [text.replace('\\"', '"') if text.startswith("{") else text]


def _variable(name: str, scope: Scope) -> list[str]:
    known = {"psscriptroot": ["."], "true": ["true"], "false": ["false"], "args": []}
    if name.lower() in known and not scope.has(name):
        return known[name.lower()]
    return scope.words(name)


def _evaluated(words: list[str]) -> list[str]:
    """The few expressions that launch scripts use."""
    if words and words[0].lower() == "join-path":
        return ["\\".join(word.rstrip("\\") for word in words[1:] if not word.startswith("-"))]
    if re.search(r"\d ?[*/+] ?\d", sum_ := " ".join(words)) and (result := arithmetic(sum_)):
        return [result]
    if len(words) > 2 and set(words[1::2]) == {"+"} and not words[0].startswith("-"):
        return ["".join(words[::2])]
    return [word for word in words if word != "+"]


def _started(words: list[str]) -> list[str]:
    """The command that Start-Process starts."""
    if words[0].lower() != "start-process":
        return words
    command = [
        word
        for before, word in pairwise(words)
        if word.lower() not in _START_SWITCHES
        and not (_START_OPTIONS.fullmatch(word) or _START_OPTIONS.fullmatch(before))
    ]
    if len(command) == 2:
        return [command[0], *batch.split(command[1])]
    return [word.strip('"') if word.startswith('"') else word for word in command]
