"""A file's own variables. The environment that pintpot runs in is never consulted."""

import ast
import re
from collections.abc import Callable
from operator import add, floordiv, mul, sub
from typing import Any

from pintpot.migrate.launch.command import UNSET, UNSET_NOTE
from pintpot.migrate.launch.limits import ExpansionLimit, check_nesting

_NAME = re.compile(r"\$([A-Za-z_]\w*|[0-9@*])", re.ASCII)
_BRACED = re.compile(r"\$\{(\w+|[@*])(?:\[[@*]\])?(?:(:?[-=+?])(.*))?\}", re.DOTALL)
_BRACKETS = {"{": re.compile(r"[{}]"), "(": re.compile(r"[()]")}
_FOLDERS = {"HOME": "~", "USERPROFILE": "~", "PWD": "."}
_READ_BY_SERVERS = re.compile(r"LLAMA_.*|CUDA_VISIBLE_DEVICES|PINTPOT_CONFIG|VLLM_API_KEY")
_OPERATORS = {ast.Add: add, ast.Sub: sub, ast.Mult: mul, ast.Div: floordiv}


class Scope:
    """Each value is a list of words, so that it can be an array."""

    def __init__(self, limit: ExpansionLimit, syntax: str = "shell") -> None:
        """`syntax` may also be "windows", whose names have no case, or "compose"."""
        self.values: dict[str, list[str]] = {}
        self.notes: list[str] = []  # since the last command or assignment
        self._limit, self._is_compose = limit, syntax == "compose"
        self._key: Callable[[str], str] = str.upper if syntax == "windows" else str
        self._environ: dict[str, str] = {}
        self._notes_on: dict[str, list[str]] = {}  # given wherever that variable is used

    def __contains__(self, name: str) -> bool:
        return self._key(name) in self.values

    def set(self, name: str, words: list[str], append: bool = False, branch: bool = False) -> None:
        """No condition is evaluated, so a value from a `branch` is used only if there is none."""
        key, notes = self._key(name), self.take_notes()
        old = self.values.get(key, [])
        self._limit.add(sum(map(len, old)))
        if branch:
            notes.append(
                f"{name} depends on a condition, which is not evaluated: its first value is used, "
                "with all that is added to it."
            )
        grows = " ".join(words).startswith(" ".join(old) + " ")  # ARGS="$ARGS --more"
        if append or (branch and not grows and UNSET.sub("", "".join(old))):
            notes = list(dict.fromkeys(self._notes_on.get(key, []) + notes))
            words = old + words if append else old
            self._limit.add(len(words))
        self.values[key], self._notes_on[key] = words, notes[:16]
        if _READ_BY_SERVERS.fullmatch(key):
            self._environ[key] = " ".join(words)

    def unset(self, name: str) -> None:
        self.values.pop(name, None)
        self._environ.pop(name, None)

    def words(self, name: str) -> list[str]:
        if (key := self._key(name)) in self.values:
            self.notes += self._notes_on[key]
            self._limit.add(sum(len(word) + 1 for word in self.values[key]))
            return self.values[key]
        if key in _FOLDERS:
            return [_FOLDERS[key]]
        if name[0].isalpha():  # a script's own arguments are usually none
            self.notes.append(name + UNSET_NOTE)
        return [placeholder] if UNSET.fullmatch(placeholder := f"\ue000{name}\ue001") else []

    def text(self, name: str) -> str:
        return " ".join(self.words(name))

    def environ(self) -> dict[str, str]:
        """The variables that a server would read."""
        self._limit.add(len(self._environ))
        return dict(self._environ)

    def take_notes(self) -> list[str]:
        notes, self.notes = self.notes, []
        return list(dict.fromkeys(notes))

    def not_run(self, command: str) -> str:
        self.notes.append(f"{command[:60]} is left as it is, because import runs nothing.")
        return command

    def expand(self, text: str, depth: int = 0) -> str:
        """Fills in every `$`. In a compose file, `$$` is a dollar and `$(` is text."""
        pieces, at = [], 0
        while (dollar := text.find("$", at)) >= 0:
            pieces.append(text[at:dollar])
            if self._is_compose and text[dollar + 1 : dollar + 2] in ("$", "("):
                words, at = ["$"], dollar + 1 + (text[dollar + 1] == "$")
            else:
                words, at = self.expand_at(text, dollar, depth)
            pieces.append(" ".join(words))
        return "".join(pieces) + text[at:]

    def expand_at(self, text: str, at: int, depth: int = 0) -> tuple[list[str], int]:
        """The words that the `$` at `at` stands for in a shell, and where it ends."""
        check_nesting(depth)
        if name := _NAME.match(text, at):
            return self.words(name[1])[:1], name.end()
        if not (end := closing_bracket(text, at + 1)):
            return ["$"], at + 1
        if (whole := text[at:end]).startswith("$(("):
            filled = re.sub(r"[A-Za-z_]\w*", lambda name: self.text(name[0]), whole[2:-1])
            return [arithmetic(re.sub(r"[${}]", "", filled)) or self.not_run(whole)], end
        if not (braced := _BRACED.fullmatch(whole)):
            return ["." if whole in ("$(pwd)", '$(dirname "$0")') else self.not_run(whole)], end
        variable, operation, other = braced.groups()
        is_set = variable in ("HOME", "USERPROFILE") or variable in self
        if is_set and operation and operation[0] == ":":
            is_set = bool(UNSET.sub("", "".join(self.words(variable))))
        if not operation or operation[-1] == "?" or (is_set and operation[-1] != "+"):
            return self.words(variable), end
        if not is_set and operation[-1] == "+":
            return [], end
        value = self.expand(re.sub(r'^"(.*)"$|"(\$[\w{}]+)"', r"\1\2", other), depth + 1)
        if operation[-1] == "=":
            self.set(variable, [value])
        return [value], end


def closing_bracket(text: str, at: int) -> int | None:
    """Just past the bracket that closes the one at `at`."""
    if (opener := text[at : at + 1]) not in _BRACKETS:
        return None
    depth = 0
    for bracket in _BRACKETS[opener].finditer(text, at):
        depth += 1 if bracket[0] == opener else -1
        check_nesting(depth)
        if not depth:
            return bracket.end()
    return None


def arithmetic(text: str) -> str | None:
    """The value of a short sum or product of whole numbers, such as 256 * 1024."""

    def value(node: Any) -> int:
        if isinstance(node, ast.Constant):
            return int(node.value)  # type: ignore[arg-type]
        return int(_OPERATORS[type(node.op)](value(node.left), value(node.right)))

    if not re.fullmatch(r"[-+*/() 0-9]{1,64}", text):
        return None
    try:
        return str(value(ast.parse(text.strip(), mode="eval").body))
    except (SyntaxError, KeyError, AttributeError, ZeroDivisionError):
        return None
