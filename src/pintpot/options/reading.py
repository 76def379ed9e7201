"""Reads flags, variables and a file's keys into settings as written, and notes what stands out."""

import re
import shlex
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pintpot.options import lookup, values
from pintpot.options.flag import NOT_NEEDED, Group, Outcome
from pintpot.options.lookup import FlagMatch, FlagTable

SECRETS = ("api_key", "hf_token")

_PROTECTING = ("api_key", "api_key_file", "ssl_cert_file", "ssl_key_file")
_ADDED_UP = ("api_key", "allowed_hosts", "cors_origins", "override_tensor")
_RIVALS = (
    {"n_cpu_moe", "cpu_moe", "override_tensor"},
    {"mmproj", "no_mmproj"},
)
_MAX_SHOWN = 60


@dataclass
class ParsedFlags:
    """One layer of settings: a command line, the environment, or a file."""

    table: FlagTable
    groups: Collection[Group]  # those that the command has a use for
    values: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # for each key, the words that set it
    conflicts: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)  # of values that could not be read
    # What must not be passed over, even by `import`: the problem, and the flag that has it.
    refused: list[tuple[str, list[str]]] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)  # names alone: a value may be a secret
    loose: list[str] = field(default_factory=list)  # words that belong to no flag
    after: list[str] = field(default_factory=list)  # for each of those, the last flag before it
    _notes: list[str] = field(default_factory=list)
    _remarks: dict[str, list[str]] = field(default_factory=dict)  # the flags that each is about
    _used: set[str] = field(default_factory=set)

    @property
    def notes(self) -> list[str]:
        remarks = [f"{', '.join(flags)}: {remark}." for remark, flags in self._remarks.items()]
        return list(dict.fromkeys(self._notes + remarks))

    @property
    def problems(self) -> list[str]:
        return self.errors + [problem for problem, _ in self.refused]

    def note(self, text: str) -> None:
        self._notes.append(text)

    def read_words(self, words: Iterable[str], own: Mapping[str, bool] | None = None) -> list[str]:
        """Returns the words that belong to the command's `own` flags, true if they take a value."""
        queue, passed, last = deque(words), [], ""
        while queue:
            word = queue.popleft()
            name, equals, attached = word.partition("=")
            last = flag_name(word) if lookup.looks_like_flag(word) else last
            if own and name in own:
                has_value = own[name] and queue and not equals and not self._is_flag(queue[0], own)
                passed += [word, queue.popleft()] if has_value else [word]
            elif not lookup.looks_like_flag(word):
                self.loose += [] if word == "--" else [word]
                self.after += [] if word == "--" else [last]
            elif found := self.table.by_name(name):
                text = attached if equals else _take_value(self.table, found, queue)
                may_be_secret = text is None and queue and found.flag.key in SECRETS
                if may_be_secret and not self._is_flag(queue[0].partition("=")[0], own or ()):
                    queue.popleft()  # or it would be shown as an unknown flag
                    self._reject(
                        found, f"{name} needs a value. If it starts with a dash, write {name}=KEY."
                    )
                else:
                    self._use(found, name.strip(), text, " ")
            elif len(parts := word.split(maxsplit=1)) == 2 and self.table.by_name(parts[0]):
                self._notes.append(f"{last} and its value were one word, and are read as two.")
                queue.extendleft(reversed(parts))
            else:
                self.unknown.append(last)
                _take_until_flag(queue)
        return passed

    def read_variables(self, environ: Mapping[str, str]) -> None:
        for name, text in environ.items():
            if found := self.table.by_variable(name):
                if text or found.flag.key in _PROTECTING:
                    self._use(found, name, text, "=", quietly=True)
            elif text and self.table.is_variable(name):
                self._notes.append(f"{name} is unknown.{self.table.suggestion(name)}")

    def read_keys(self, pairs: Iterable[tuple[str, str]]) -> None:
        for key, text in pairs:
            if found := self.table.by_key(key):
                self._use(found, key, text, " = ", quietly=True)
            else:
                self.unknown.append(key)

    def put(self, key: str, value: Any, source: str) -> None:
        old, before = self.values.get(key), self.sources.get(key)
        if old is not None and old != value:
            if key in _ADDED_UP:
                value = ",".join(dict.fromkeys(f"{old},{value}".split(",")))
                source = f"{before} {source}"
            elif isinstance(value, dict) and all(old.get(k, v) == v for k, v in value.items()):
                value = old | value
            else:
                value = old | value if isinstance(value, dict) else value
                self.conflicts += [] if key in self.conflicts else [key]
                self._notes.append(f"{before} conflicts with {source}. The last one wins.")
        elif old is not None:
            self._notes.append(f"{source} repeats {before}.")
        self.values[key], self.sources[key] = value, source

    def cover(self, lower: "ParsedFlags", say: bool) -> None:
        """Take what a layer of less weight sets, where this one is silent."""
        taken = set(self.values).union(*(keys for keys in _RIVALS if keys & set(self.values)))
        for key, value in lower.values.items():
            if key not in taken:
                self.values[key], self.sources[key] = value, lower.sources[key]
            elif say and self.values.get(key, value) != value:
                self.conflicts += [] if key in self.conflicts else [key]
                self._notes.append(f"{self.sources[key]} overrides {lower.sources[key]}.")
        self.conflicts += [key for key in lower.conflicts if key not in self.conflicts]
        self._notes += lower.notes
        self.errors += lower.errors
        self.refused += lower.refused
        self.unknown += lower.unknown

    def _use(
        self, found: FlagMatch, name: str, text: str | None, joint: str, quietly: bool = False
    ) -> None:
        """`quietly` passes over what is for other commands, which share variables and files."""
        flag = found.flag
        if flag.group is not None and flag.group not in self.groups:
            if not quietly:
                self._remark(name, f"{NOT_NEEDED}: this command has no use for it")
            return
        if text is None and flag.arity != "none" and not (flag.value or "").startswith("["):
            self._reject(found, f"{name} needs a value.")
            return
        try:
            spelt = "true" if text is None else text
            result = flag.read(str(values.negated(spelt)) if found.opposite else spelt)
        except values.WrongValueError as error:
            given = "" if flag.key in SECRETS else f", not {shown(text or '')}"
            self._reject(found, f"{name} takes {error}{given}.")
            return
        except values.EmptyValueError:
            self._reject(found, f"{name} is empty. Give it a value, or leave it out.")
            return
        outcome = result if isinstance(result, Outcome) else Outcome({flag.key: result})
        if outcome.is_refusal:
            words = [self.table.as_flag(name), *([] if text is None else [text])]
            self.refused.append((f"{name} {outcome.remark}.", words))
            return
        source = name
        if text is not None and flag.key not in SECRETS and outcome.values:
            source += joint + shlex.quote(_cut(text))
        for key, value in outcome.values.items():
            self.put(key, value, source)
        if outcome.remark:
            self._remark(name, outcome.remark)
        if not outcome.values and name in self._used:
            self._notes.append(f"{name} is given more than once.")
        self._used.add(name)

    def _is_flag(self, word: str, own: Collection[str]) -> bool:
        return word in own or (word.startswith("-") and self.table.by_name(word) is not None)

    def _reject(self, found: FlagMatch, problem: str) -> None:
        if found.flag.key in _PROTECTING:
            self.refused.append((problem, [found.flag.long_name, ""]))
        else:
            self.errors.append(problem)

    def _remark(self, name: str, remark: str) -> None:
        if name not in self._remarks.setdefault(remark, []):
            self._remarks[remark].append(name)


def flag_name(word: str) -> str:
    """Without any value that is joined to it."""
    return _cut(re.split(r"[=\s]", word.strip())[0])


def shown(text: str) -> str:
    return repr(_cut(text))


def _cut(text: str) -> str:
    return text if len(text) <= _MAX_SHOWN else f"{text[:20]}...{text[-37:]}"


def _take_value(table: FlagTable, found: FlagMatch, queue: deque[str]) -> str | None:
    arity = found.flag.arity
    if arity == "many":
        words = _take_until_flag(queue)
        return ",".join(words) if words else None
    if arity == "none" or not queue:
        return None
    following = queue[0]
    if lookup.looks_like_flag(following):
        # A value may start with a dash, but a known flag here means that the value was lost.
        known = table.by_name(following.partition("=")[0]) or following.startswith("--")
        if arity == "optional" or (known and " " not in following.strip()):
            return None
    return queue.popleft()


def _take_until_flag(queue: deque[str]) -> list[str]:
    words = []
    while queue and not lookup.looks_like_flag(queue[0]):
        words.append(queue.popleft())
    return words
