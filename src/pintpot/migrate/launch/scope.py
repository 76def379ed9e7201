"""A file's own variables. The environment that pintpot runs in is never consulted."""

import ast
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

from pintpot.migrate.launch.limits import check_expanded, check_nesting
from pintpot.migrate.launch.records import UNSET, is_for_server, unset, unset_note

_NAME = re.compile(r"\$([A-Za-z_]\w*|[0-9@*])", re.ASCII)
_BRACED = re.compile(r"(\w+|[@*])(\[[@*]\])?(?:(:?[-=+?])(.*))?", re.DOTALL)
_BRACKETS = {"{": re.compile(r"[{}]"), "(": re.compile(r"[()]")}
_HOMES = ("HOME", "USERPROFILE")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
}


class Budget:
    """Counts all that one file expands to, because ten lines can double a value ten times."""

    def __init__(self, marks_unset: bool = False) -> None:
        self.marks_unset = marks_unset  # or else such a variable is empty
        self._spent = 0

    def spend(self, characters: int) -> None:
        self._spent += characters
        check_expanded(self._spent)


class Scope:
    def __init__(
        self, budget: Budget, environ: Mapping[str, str] | None = None, any_case: bool = False
    ) -> None:
        self.budget = budget
        self._key: Callable[[str], str] = str.upper if any_case else str
        self._values = {self._key(name): [text] for name, text in (environ or {}).items()}
        self._environ = {
            name: text for name, text in (environ or {}).items() if is_for_server(name)
        }
        self._doubts: dict[str, list[str]] = {}  # the notes on each variable's value
        self._notes: list[str] = []

    def has(self, name: str) -> bool:
        return self._key(name) in self._values

    def set(self, name: str, words: list[str], add: bool = False, branch: bool = False) -> None:
        """No condition is evaluated, so a value from a `branch` only fills a gap."""
        key, notes = self._key(name), self.take_notes()
        old = self._values.get(key, [])
        self.budget.spend(sum(map(len, old)))
        if branch:
            notes.append(
                f"{name} depends on a condition, which is not evaluated: its first value is used, "
                "with all that is added to it."
            )
        grows = add or " ".join(words).startswith(" ".join(old) + " ")  # ARGS="$ARGS --more"
        if add or (branch and any(old) and not grows):
            notes = list(dict.fromkeys(self._doubts.get(key, []) + notes))
            words = old + words if add else old
            self.budget.spend(len(words))
        self._values[key], self._doubts[key] = words, notes[:16]
        if is_for_server(key):
            self._environ[key] = " ".join(words)

    def unset(self, name: str) -> None:
        self._values.pop(self._key(name), None)
        self._environ.pop(self._key(name), None)

    def words(self, name: str) -> list[str]:
        key = self._key(name)
        if key not in self._values:
            if key in _HOMES:
                return ["~"]
            if key == "PWD":
                return ["."]
            if name[0].isalpha():  # a script's own arguments are usually none
                self.note(unset_note(name))
            return [unset(name)] if self.budget.marks_unset and UNSET.fullmatch(unset(name)) else []
        self._notes += self._doubts.get(key, [])
        self.budget.spend(sum(len(word) + 1 for word in self._values[key]))
        return self._values[key]

    def text(self, name: str) -> str:
        return " ".join(self.words(name))

    def values(self) -> dict[str, list[str]]:
        return dict(self._values)

    def environ(self) -> dict[str, str]:
        """The variables that a server would read."""
        self.budget.spend(len(self._environ))
        return dict(self._environ)

    def note(self, text: str) -> None:
        self._notes.append(text)

    def take_notes(self) -> list[str]:
        notes, self._notes = self._notes, []
        return list(dict.fromkeys(notes))

    def not_run(self, command: str) -> str:
        self.note(f"{command[:60]} is left as it is, because import runs nothing.")
        return command

    def expand(self, text: str, depth: int = 0, doubled: bool = False) -> str:
        """Fills in every `$`. Where it is `doubled`, as in compose, `$$` is a dollar."""
        pieces, at = [], 0
        while (dollar := text.find("$", at)) >= 0:
            pieces.append(text[at:dollar])
            if doubled and text[dollar + 1 : dollar + 2] in ("$", "("):
                words, at = ["$"], dollar + 1 + (text[dollar + 1] == "$")
            else:
                words, at = self.dollar(text, dollar, depth, doubled)
            pieces.append(" ".join(words))
        return "".join(pieces) + text[at:]

    def dollar(
        self, text: str, at: int, depth: int = 0, doubled: bool = False
    ) -> tuple[list[str], int]:
        """The words that the `$` at `at` stands for in a shell, and where it ends."""
        check_nesting(depth)
        if name := _NAME.match(text, at):
            return self.words(name[1])[: None if name[1] in "@*" else 1], name.end()
        if not (end := closing(text, at + 1)):
            return ["$"], at + 1
        whole, inside = text[at:end], text[at + 2 : end - 1]
        if whole.startswith("$(("):
            filled = re.sub(r"[A-Za-z_]\w*", lambda name: self.text(name[0]), inside)
            return [arithmetic(re.sub(r"[${}]", "", filled)) or self.not_run(whole)], end
        if whole in ("$(pwd)", '$(dirname "$0")'):
            return ["."], end
        if whole[1] == "(" or not (braced := _BRACED.fullmatch(inside)):
            return [self.not_run(whole)], end
        variable, _, operation, other = braced.groups()
        is_set = variable in _HOMES or self.has(variable)
        if is_set and operation and operation[0] == ":":
            is_set = any(self.words(variable))
        if not operation or operation[-1] == "?" or (is_set and operation[-1] != "+"):
            return self.words(variable), end
        if not is_set and operation[-1] == "+":
            return [], end
        value = self.expand(re.sub(r'^"(.*)"$|"(\$[\w{}]+)"', r"\1\2", other), depth + 1, doubled)
        if operation[-1] == "=":
            self.set(variable, [value])
        return [value], end


def closing(text: str, at: int) -> int | None:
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
        return _OPERATORS[type(node.op)](value(node.left), value(node.right))

    if not re.fullmatch(r"[-+*/() 0-9]{1,64}", text):
        return None
    try:
        return str(value(ast.parse(text.strip(), mode="eval").body))
    except (SyntaxError, KeyError, AttributeError, ZeroDivisionError):
        return None
