"""A systemd unit's ExecStart, with its Environment filled in."""

import re
from collections.abc import Iterator

from pintpot.migrate.launch import commands
from pintpot.migrate.launch.lexer import SPACE_AFTER_MARK
from pintpot.migrate.launch.records import Launch, Statement, is_flag
from pintpot.migrate.launch.scope import Budget, Scope

_WORD = re.compile(r"""(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+'|\\.|\S)+""")
_QUOTED = re.compile(r""""((?:[^"\\]|\\.)*+)"|'((?:[^'\\]|\\.)*+)'|(\\.|.)""")
_ESCAPE = re.compile(r"""\\(?:([\\"' ])|([nts])|u([0-9a-cA-CefEF][0-9a-fA-F]{3}))|%([%h])""")
_VARIABLE = re.compile(r"\$\$|\$\{(\w+)\}")


def launches(text: str, budget: Budget) -> list[Launch]:
    scope, environ = Scope(budget), {}
    starts: list[tuple[int, str, list[str]]] = []
    elsewhere = []
    for number, line, notes in logical_lines(text):
        key, _, value = (part.strip() for part in line.partition("="))
        if key == "Environment":
            for name, _, given in (word.partition("=") for word in split_words(value)):
                scope.set(name, [given])
                environ[name] = given
        elif key == "EnvironmentFile":
            elsewhere.append(f"The variables in {value} are missing: import reads one file.")
        elif key == "ExecStart":  # an empty one, in an override, clears those before it
            starts = [*starts[-8:], (number, value.lstrip("-@+!:"), notes)] if value else []
    found = []
    for number, value, notes in starts:
        words = [field for word in split_words(value) for field in _expanded(word, scope)]
        statement = Statement(words, number, environ, notes + scope.take_notes() + elsewhere)
        found += commands.in_statement(statement, budget)
    return found


def logical_lines(text: str) -> list[tuple[int, str, list[str]]]:
    lines: list[tuple[int, list[str], list[str]]] = []
    continued = False
    for number, written in enumerate(text.split("\n"), 1):
        line = written.strip()
        if line.startswith(("#", ";")):
            continue
        if line and not continued:
            if lines and is_flag(line):
                lines[-1][2].append(commands.orphaned(number, line.split()[0], "backslash"))
            else:
                lines.append((number, [], []))
        continued = line.endswith("\\")
        if line:
            lines[-1][1].append(line.removesuffix("\\"))
        if continued and not written.endswith("\\"):
            lines[-1][2].append(SPACE_AFTER_MARK.format("backslash", number))
    return [(number, " ".join(parts), notes) for number, parts, notes in lines]


def split_words(line: str) -> Iterator[str]:
    def character(escape: re.Match[str]) -> str:
        itself, letter, code, specifier = escape.groups()
        named = {"n": "\n", "t": "\t", "s": " ", "%": "%", "h": "~"}
        return itself or (code and chr(int(code, 16))) or named[letter or specifier]

    for word in _WORD.findall(line):
        word = word.removeprefix("\\ ")  # a former line break
        yield _ESCAPE.sub(character, _QUOTED.sub(r"\1\2\3", word))


def _expanded(word: str, scope: Scope) -> list[str]:
    """`$NAME` alone is split into words, and `${NAME}` never is."""
    if re.fullmatch(r"\$\w+", word):
        return list(split_words(scope.text(word[1:])))
    return [_VARIABLE.sub(lambda name: scope.text(name[1]) if name[1] else "$", word)]
