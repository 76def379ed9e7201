"""Finding a row of the table by any spelling of its name, or the nearest name if there is none."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pintpot.options.flag import Flag

PREFIX = "LLAMA_ARG_"

_FLAG_LIKE = re.compile(r"\s*[-\u2010-\u2015\u2212]{1,2}[A-Za-z]")
_PASTED_DASHES = re.compile(r"-?[\u2010-\u2015\u2212]+-?")


class FlagMatch(NamedTuple):
    flag: Flag
    opposite: bool = False  # a switch, named with `no-` added or taken away


class FlagTable:
    def __init__(
        self,
        own: Sequence[Flag],
        borrowed: Sequence[Flag],
        declined: Sequence[Flag],
        variables: Mapping[str, str],  # those whose names do not follow from their flags'
    ) -> None:
        self.own, self.flags = own, (*own, *borrowed, *declined)
        self._by_name = {name: flag for flag in self.flags for name in flag.names.split()}
        self._variables = {**variables, **{x.variable: x.long_name for x in own if x.variable}}
        self._honoured = [name for flag in (*own, *borrowed) for name in flag.names.split()]

    def by_name(self, name: str) -> FlagMatch | None:
        name = name.strip()
        if dashes := _PASTED_DASHES.match(name):  # editors make one long dash of either - or --
            return self.by_key(name[dashes.end() :])
        if name.startswith("--"):
            name = name.replace("_", "-")
        if name in self._by_name:
            return FlagMatch(self._by_name[name])
        other = f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"
        if (
            name.startswith("--")
            and other in self._by_name
            and self._by_name[other].arity == "none"
        ):
            return FlagMatch(self._by_name[other], opposite=True)
        first, *path = name.split(".")
        if not (stem := self._by_name.get(first)):
            return None
        if stem.value == "JSON":
            return FlagMatch(_one_key_of(stem, path))
        return FlagMatch(stem) if stem.group is None else None

    def by_key(self, key: str) -> FlagMatch | None:
        """A name with no dashes, as files of settings have it."""
        bare = key.strip().lstrip("-")
        spellings = (f"--{bare.lower()}", f"-{bare.lower()}", f"-{bare}")
        return self.by_variable(bare) or next(filter(None, map(self.by_name, spellings)), None)

    def by_variable(self, name: str) -> FlagMatch | None:
        if name in self._variables:
            return self.by_name(self._variables[name])
        return self.by_name(f"--{name[len(PREFIX) :].lower()}") if name.startswith(PREFIX) else None

    def as_flag(self, name: str) -> str:
        """A flag, a variable or a file's key that is known, as a command line spells it."""
        if looks_like_flag(name):
            return name
        return (
            self._variables.get(name) or f"--{name.removeprefix(PREFIX).lower().replace('_', '-')}"
        )

    def is_variable(self, name: str) -> bool:
        return name.startswith(PREFIX) or name in self._variables

    def suggestion(self, name: str) -> str:
        """A sentence to add to a message about an unknown flag, key or variable, or nothing."""
        if name.startswith(PREFIX):
            near = nearest(
                name[len(PREFIX) :], [variable_of(flag)[len(PREFIX) :] for flag in self.own]
            )
            return f" Did you mean {PREFIX}{near}?" if near else ""
        near = self._nearest_flag(name[:64])
        if near and not looks_like_flag(name):
            near = near.lstrip("-")
        return f" Did you mean {near}?" if near else ""

    def _nearest_flag(self, name: str) -> str | None:
        bare = re.sub(r"^\W+", "", name).lower().replace("_", "-")
        if glued := re.fullmatch(r"(-[a-z]+)(\d+)", name):
            return f"{glued[1]} {glued[2]}" if glued[1] in self._by_name else None
        honoured = {known.lstrip("-"): known for known in self._honoured}
        every = {known.lstrip("-"): known for known in self._by_name}
        if bare in every:  # the wrong number of dashes
            return honoured.get(bare, every[bare])
        longer = [known for known in honoured if len(bare) > 2 and known.startswith(f"{bare}-")]
        jumbled = [known for known in honoured if sorted(known) == sorted(bare)]
        # A slip in a flag that does something is the likelier one, unless another is very near.
        near = next(iter(jumbled + longer), None) or nearest(bare, every, 0.88)
        near = near or nearest(bare, honoured) or nearest(bare, every, 0.75)
        return near and honoured.get(near, every[near])


def looks_like_flag(word: str) -> bool:
    return _FLAG_LIKE.match(word) is not None


def _one_key_of(flag: Flag, path: list[str]) -> Flag:
    """vLLM's --speculative-config.method mtp stands for {"method": "mtp"}."""

    def read(text: str) -> object:
        if not re.fullmatch(r"true|false|null|[\[{].*|-?\d+(\.\d+)?", text, re.DOTALL):
            text = json.dumps(text)
        keys = "".join(f"{{{json.dumps(key.replace('-', '_'))}: " for key in path)
        return flag.read(keys + text + "}" * len(path))

    return replace(flag, read=read)


def variable_of(flag: Flag) -> str:
    return flag.variable or PREFIX + flag.long_name[2:].upper().replace("-", "_")


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.7) -> str | None:
    import difflib

    return next(iter(difflib.get_close_matches(word, choices, 1, cutoff)), None)
