"""The rows of the table of flags."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

Group = Literal[
    "model", "server", "prompt", "fit", "placement", "speculation", "images", "rope", "cache",
    "chat", "sampling",
]  # fmt: skip

NOT_NEEDED = "not needed"
UNSUPPORTED = "not supported"
REFUSED = "stops the start"  # going on without it would leave the server open, or run another model


class FlagResult(NamedTuple):
    """What a flag's reader returns if it does anything other than set the flag's own key."""

    values: Mapping[str, Any]
    note: str = ""


@dataclass(frozen=True)
class Flag:
    group: Group | None  # None: every command takes it
    names: str
    read: Callable[[str], Any]  # gives a value, a FlagResult or a Declined
    value: str | None  # as help shows it: N, [optional] or MANY...; a switch has None, reads "true"
    help: str = ""  # empty for another server's spelling, which help leaves out
    variable: str = ""  # where it is not LLAMA_ARG_ and the long name in capitals
    auto: tuple[object, ...] = ()  # the values that leave the choice to pintpot
    key: str = ""  # what it sets: an option, a field of Sampling, or a value that a command reads

    @property
    def arity(self) -> Literal["none", "one", "optional", "many"]:
        if self.value is None:
            return "none"
        if self.value.endswith("..."):
            return "many"
        return "optional" if self.value.startswith("[") else "one"

    @property
    def long_name(self) -> str:
        return next(name for name in self.names.split() if name.startswith("--"))

    @property
    def label(self) -> str:
        """As messages name it: --ctx-size (-c)."""
        first = self.names.split()[0]
        return first if first == self.long_name else f"{self.long_name} ({first})"


@dataclass(frozen=True)
class Declined:
    """Why a flag sets nothing, and the flags that this always holds for. `--x` covers `--no-x`."""

    verdict: str
    reason: str
    switches: str = ""
    options: str = ""  # each takes one value
    lists: str = ""  # each takes every word up to the next flag
