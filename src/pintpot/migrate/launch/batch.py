"""The commands of a Windows batch file."""

import re
from collections.abc import Iterator

from pintpot.migrate.launch.lexer import SPACE_AFTER_MARK
from pintpot.migrate.launch.records import Statement
from pintpot.migrate.launch.scope import Scope, arithmetic

_COMMENT = re.compile(r"(?i)@?(rem(\s|$)|:)")
_PROMPT = re.compile(r"^[A-Za-z]:\\[^>\"]{0,200}>(?=[\w.\"])")
_VARIABLE = re.compile(r"%%|%~dp0|%~?[0-9*]|%([A-Za-z_][\w()]*)%|!([A-Za-z_]\w*)!")
_PARTS = re.compile(r'(?:"[^"]*"?|\^.?|>&|[^"^&|])+')
_SET = re.compile(r'(?i)@?(if\s.{0,200}?[\s(])?set\s+(/[ap]\s+)?("?)(\w+)=(.*)')
_JSON = r'"\{.{0,2000}?\}"(?=\s|$)'
_WORD = re.compile(rf'[0-9]?[<>]{{1,2}}\s*(?:"[^"]*"|\S+)|((?:{_JSON}|"[^"]*"?|\^.?|[^\s"^<>])+)')


def statements(text: str, scope: Scope) -> Iterator[Statement]:
    branches = 0
    for number, lines, notes in _logical_lines(text):
        line = _VARIABLE.sub(lambda name: _value(name, scope), _PROMPT.sub("", " ".join(lines)))
        for part in (part.strip() for part in _PARTS.findall(line)):
            if setting := _SET.fullmatch(part):
                _assign(setting, scope, branch=branches > 0)
            elif words := split(part.removeprefix("@")):
                said = notes + scope.take_notes()
                yield Statement(words, number, scope.environ(), said, len(lines) > 1)
            branches = max(branches - part.startswith(")"), 0) + part.endswith("(")


def split(line: str) -> list[str]:
    words = []
    for word in filter(None, _WORD.findall(line)):
        if word.startswith('"{'):
            words.append(re.sub(r'\\"|""', '"', word[1:-1]))
        elif word != "^":  # a former line break
            words.append(re.sub(r'"([^"]*)"?|\^(.)', r"\1\2", word))
    return words


def _logical_lines(text: str) -> Iterator[tuple[int, list[str], list[str]]]:
    lines: list[str] = []
    notes: list[str] = []
    first = 1
    for number, written in enumerate([*text.split("\n"), ""], 1):
        line = written.strip()
        if _COMMENT.match(line):
            continue
        first = first if lines else number
        lines.append(line.removesuffix("^"))
        if not line.endswith("^"):
            yield first, lines, notes
            lines, notes = [], []
        elif not written.endswith("^"):
            notes.append(SPACE_AFTER_MARK.format("^", number))


def _value(variable: re.Match[str], scope: Scope) -> str:
    if name := variable[1] or variable[2]:
        return "." if name.upper() == "CD" else scope.text(name)
    return {"%%": "%", "%~dp0": ".\\"}.get(variable[0], "")


def _assign(setting: re.Match[str], scope: Scope, branch: bool) -> None:
    condition, option, quote, name, value = setting.groups()
    if quote and '"' in value:
        value = value[: value.rindex('"')]
    elif not quote:
        value = re.sub(r"\^(.)", r"\1", value)
    kind = (option or "").strip().lower()
    if kind == "/a":
        value = arithmetic(value) or scope.not_run(value)
    if kind != "/p":  # which asks the user
        scope.set(name, [value], branch=branch or bool(condition))
