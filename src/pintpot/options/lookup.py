"""Finds a flag by any spelling of its name, and suggests the nearest one for a misspelling."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from pintpot.options import values
from pintpot.options.flag import Declined, Flag

PREFIX = "LLAMA_ARG_"
LONG_DASHES = "\u2010-\u2015\u2212"  # a regex range. Editors make one of either - or --

_FLAG_LIKE = re.compile(rf"\s*[-{LONG_DASHES}]{{1,2}}[A-Za-z]")
_PASTED_DASHES = re.compile(rf"-?[{LONG_DASHES}]+-?")


class FlagTable:
    def __init__(
        self,
        own: Sequence[Flag],
        foreign: Sequence[Flag],
        declined: Sequence[Declined],
        variables: Mapping[str, str],  # those whose names do not follow from their flags'
    ) -> None:
        self.own = own
        self.flags = (*own, *foreign, *(flag for entry in declined for flag in _rows(entry)))
        self._by_name = {name: flag for flag in self.flags for name in flag.names.split()}
        self._variables = {**variables, **{x.variable: x.long_name for x in own if x.variable}}
        self._honoured = [name for flag in (*own, *foreign) for name in flag.names.split()]

    def by_name(self, name: str) -> Flag | None:
        name = name.strip()
        if dashes := _PASTED_DASHES.match(name):
            return self.by_key(name[dashes.end() :])
        is_long = name.startswith("--")
        name = name.replace("_", "-") if is_long else name
        if name in self._by_name:
            return self._by_name[name]
        if is_long and (switch := self._by_name.get(opposite(name))) and switch.arity == "none":
            return replace(switch, read=lambda text: switch.read(str(values.negated(text))))
        first, *path = name.split(".")
        if (stem := self._by_name.get(first)) and stem.value == "JSON":
            return _one_key_of(stem, path)
        return stem if stem and stem.group is None else None

    def by_key(self, key: str) -> Flag | None:
        """A name with no dashes, as files of settings have it."""
        bare = key.strip().lstrip("-")
        spellings = (f"--{bare.lower()}", f"-{bare.lower()}", f"-{bare}")
        return self.by_variable(bare) or next(filter(None, map(self.by_name, spellings)), None)

    def by_variable(self, name: str) -> Flag | None:
        is_variable = name.startswith(PREFIX) or name in self._variables
        return self.by_name(self.as_flag(name)) if is_variable else None

    def as_flag(self, name: str) -> str:
        """A known flag, variable or file's key, as a command line spells it."""
        derived = f"--{name.removeprefix(PREFIX).lower().replace('_', '-')}"
        return name if is_flag(name) else self._variables.get(name, derived)

    def suggestion(self, name: str) -> str:
        """A sentence to add to a message about an unknown flag, key or variable, or nothing."""
        if name.startswith(PREFIX):
            known = [variable_of(flag)[len(PREFIX) :] for flag in self.own]
            near = nearest(name[len(PREFIX) :], known)
            return f" Did you mean {PREFIX}{near}?" if near else ""
        near = self._nearest_flag(name[:64])
        return f" Did you mean {near if is_flag(name) else near.lstrip('-')}?" if near else ""

    def _nearest_flag(self, name: str) -> str | None:
        bare = re.sub(r"^\W+", "", name).lower().replace("_", "-")
        if glued := re.fullmatch(r"(-[a-z]+)(\d+)", name):
            return f"{glued[1]} {glued[2]}" if glued[1] in self._by_name else None
        honoured = {known.lstrip("-"): known for known in self._honoured}
        every = {known.lstrip("-"): known for known in self._by_name}
        if bare in every:  # the wrong number of dashes
            return honoured.get(bare, every[bare])
        longer = [known for known in honoured if len(bare) > 2 and known.startswith(f"{bare}-")]
        anagrams = [known for known in honoured if sorted(known) == sorted(bare)]
        # A typo in a flag that does something is the likelier one, unless another is very near.
        near = next(iter(anagrams + longer), None) or nearest(bare, every, 0.88)
        near = near or nearest(bare, honoured) or nearest(bare, every, 0.75)
        return near and honoured.get(near, every[near])


def is_flag(word: str) -> bool:
    return _FLAG_LIKE.match(word) is not None


def opposite(name: str) -> str:
    """A long flag with `no-` added or taken away."""
    return f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name[2:]}"


def _rows(entry: Declined) -> list[Flag]:
    kinds = ((entry.switches, None), (entry.options, "VALUE"), (entry.lists, "[VALUE]..."))
    return [Flag(None, names, lambda _: entry, value) for names, value in kinds if names]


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
    return next(iter(difflib.get_close_matches(word, choices, 1, cutoff)), None)
