"""Parses flags, variables and a file's keys into settings, with notes on repeats and conflicts."""

import re
import shlex
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pintpot.options import values
from pintpot.options.flag import NOT_NEEDED, REFUSED, Declined, Flag, FlagResult, Group
from pintpot.options.lookup import PREFIX, FlagTable, is_flag

_SECRETS = ("api_key", "hf_token")
_SECURITY = ("api_key", "api_key_file", "ssl_cert_file", "ssl_key_file")
_CUMULATIVE = ("api_key", "allowed_hosts", "cors_origins", "override_tensor")
_ALTERNATIVES = ({"n_cpu_moe", "cpu_moe", "override_tensor"}, {"mmproj", "no_mmproj"})


class FlagProblem(NamedTuple):
    key: str
    message: str
    kept: list[str]  # the flag, if even `import` must not leave it out


@dataclass
class ParsedFlags:
    """One layer of settings: a command line, the environment, or a file."""

    table: FlagTable
    groups: Collection[Group]  # those that the command has a use for
    values: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # for each key, the words that set it
    conflicts: list[str] = field(default_factory=list)
    problems: list[FlagProblem] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # names alone: a value may be a secret
    positional: list[str] = field(default_factory=list)  # words that belong to no flag
    preceding: list[str] = field(default_factory=list)  # for each of those, the flag before it
    _notes: list[str] = field(default_factory=list)
    _flags_by_note: dict[str, dict[str, None]] = field(default_factory=dict)
    _seen: set[str] = field(default_factory=set)

    @property
    def notes(self) -> list[str]:
        shared = [f"{', '.join(flags)}: {note}." for note, flags in self._flags_by_note.items()]
        return list(dict.fromkeys(self._notes + shared))

    def note(self, text: str) -> None:
        self._notes.append(text)

    def read_words(self, words: Iterable[str], own: Mapping[str, bool]) -> list[str]:
        """Returns the words that belong to the command's `own` flags, true if they take a value."""
        queue, passed, last = deque(words), [], ""
        while queue:
            word = queue.popleft()
            name, equals, attached = word.partition("=")
            last = flag_name(word) if is_flag(word) else last
            if name in own:
                has_value = own[name] and queue and not equals and not self._knows(queue[0], own)
                passed += [word, queue.popleft()] if has_value else [word]
            elif not is_flag(word):
                if word != "--":
                    self.positional.append(word)
                    self.preceding.append(last)
            elif flag := self.table.by_name(name):
                text = attached if equals else self._take_value(flag, queue)
                may_be_secret = text is None and queue and flag.key in _SECRETS
                if may_be_secret and not self._knows(queue[0].partition("=")[0], own):
                    queue.popleft()  # or it would be shown as an unknown flag
                    hint = f"If it starts with a dash, write {name}=KEY."
                    self._reject(flag, f"{name} needs a value. {hint}")
                else:
                    self._apply(flag, name.strip(), text, " ")
            elif len(parts := word.split(maxsplit=1)) == 2 and self.table.by_name(parts[0]):
                self.note(f"{last} and its value were one word, and are read as two.")
                queue.extendleft(reversed(parts))
            else:
                self.unknown.append(last)
                _take_until_flag(queue)
        return passed

    def read_variables(self, environ: Mapping[str, str]) -> None:
        for name, text in environ.items():
            if flag := self.table.by_variable(name):
                if text or flag.key in _SECURITY:
                    self._apply(flag, name, text, "=")
            elif text and name.startswith(PREFIX):
                self.note(f"{name} is unknown.{self.table.suggestion(name)}")

    def read_keys(self, pairs: Iterable[tuple[str, str]]) -> None:
        for key, text in pairs:
            if flag := self.table.by_key(key):
                self._apply(flag, key, text, " = ")
            else:
                self.unknown.append(key)

    def put(self, key: str, value: Any, source: str) -> None:
        old, before = self.values.get(key), self.sources.get(key)
        if old is not None and old == value:
            self.note(f"{source} repeats {before}.")
        elif old is not None and key in _CUMULATIVE:
            value = ",".join(dict.fromkeys(f"{old},{value}".split(",")))
            source = f"{before} {source}"
        elif old is not None:
            if not isinstance(value, dict) or old | value != value | old:
                self._conflict(key, f"{before} conflicts with {source}. The last one wins.")
            value = old | value if isinstance(value, dict) else value
        self.values[key], self.sources[key] = value, source

    def fall_back_on(self, lower: "ParsedFlags", note_overrides: bool) -> None:
        """Takes from a layer of lower priority whatever this one does not set."""
        taken = set(self.values).union(*(x for x in _ALTERNATIVES if x & self.values.keys()))
        for key, value in lower.values.items():
            if key not in taken:
                self.values[key], self.sources[key] = value, lower.sources[key]
            elif note_overrides and self.values.get(key, value) != value:
                self._conflict(key, f"{self.sources[key]} overrides {lower.sources[key]}.")
        self.conflicts += [key for key in lower.conflicts if key not in self.conflicts]
        self._notes += lower.notes
        self.problems += lower.problems
        self.unknown += lower.unknown

    def _apply(self, flag: Flag, name: str, text: str | None, separator: str) -> None:
        if flag.group is not None and flag.group not in self.groups:
            if separator == " ":  # variables and files are shared with other commands
                self._note_on(name, f"{NOT_NEEDED}: this command has no use for it")
            return
        if text is None and flag.value and not flag.value.startswith("["):
            self._reject(flag, f"{name} needs a value.")
            return
        try:
            result = flag.read("true" if text is None else text)
        except values.WrongValueError as error:
            given = "" if flag.key in _SECRETS else f", not {shorten(text or '')!r}"
            self._reject(flag, f"{name} takes {error}{given}.")
            return
        except values.EmptyValueError:
            self._reject(flag, f"{name} is empty. Give it a value, or leave it out.")
            return
        if isinstance(result, Declined):
            result = FlagResult({}, f"{result.verdict}: {result.reason}")
        settings, note = result if isinstance(result, FlagResult) else ({flag.key: result}, "")
        if note.startswith(REFUSED):
            words = [self.table.as_flag(name), *([] if text is None else [text])]
            self.problems.append(FlagProblem(flag.key, f"{name} {note}.", words))
            return
        source = name
        if text is not None and flag.key not in _SECRETS:
            source += separator + shlex.quote(shorten(text))
        for key, value in settings.items():
            self.put(key, value, source)
        if note:
            self._note_on(name, note)
        if not settings and name in self._seen:
            self.note(f"{name} is given more than once.")
        self._seen.add(name)

    def _take_value(self, flag: Flag, queue: deque[str]) -> str | None:
        if flag.arity == "many":
            return ",".join(words) if (words := _take_until_flag(queue)) else None
        if flag.arity == "none" or not queue:
            return None
        if is_flag(following := queue[0]):
            # A value may start with a dash, but a known flag here means that the value was lost.
            known = self.table.by_name(following.partition("=")[0]) or following.startswith("--")
            if flag.arity == "optional" or (known and " " not in following.strip()):
                return None
        return queue.popleft()

    def _knows(self, word: str, own: Collection[str]) -> bool:
        return word in own or (word.startswith("-") and self.table.by_name(word) is not None)

    def _conflict(self, key: str, note: str) -> None:
        self.conflicts += [] if key in self.conflicts else [key]
        self.note(note)

    def _reject(self, flag: Flag, message: str) -> None:
        kept = [flag.long_name, ""] if flag.key in _SECURITY else []
        self.problems.append(FlagProblem(flag.key, message, kept))

    def _note_on(self, name: str, note: str) -> None:
        self._flags_by_note.setdefault(note, {})[name] = None


def flag_name(word: str) -> str:
    """Without any value that is joined to it."""
    return shorten(re.split(r"[=\s]", word.strip())[0])


def shorten(text: str) -> str:
    return text if len(text) <= 60 else f"{text[:20]}...{text[-37:]}"


def _take_until_flag(queue: deque[str]) -> list[str]:
    words = []
    while queue and not is_flag(queue[0]):
        words.append(queue.popleft())
    return words
