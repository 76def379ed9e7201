"""What a recorded step copies between the GPU and the host."""

from collections.abc import Iterable
from typing import NamedTuple

from pintpot.backends.gpu.commands import Buffer, Command, Copy


class Traffic(NamedTuple):
    """In bytes. A row of the embedding table, which a kernel reads from RAM, is left out."""

    to_host: int
    from_host: int

    @classmethod
    def of(cls, commands: Iterable[Command]) -> "Traffic":
        copies = [command for command in commands if isinstance(command, Copy)]
        return cls(
            sum(copy.size for copy in copies if _in_ram(copy.target)),
            sum(copy.size for copy in copies if _in_ram(copy.source)),
        )


def _in_ram(place: object) -> bool:
    return not isinstance(place, Buffer) or place.arena == "host"
