"""Reads a compiled shader's arguments by name, and sets its constants."""

import struct
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pintpot import _native

_NAME, _MEMBER_NAME, _TYPE_INT, _TYPE_FLOAT, _TYPE_VECTOR, _TYPE_STRUCT = 5, 6, 21, 22, 23, 30
_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT, _FUNCTION, _MEMBER_DECORATE = 48, 49, 50, 54, 72
_OFFSET = 35

NOT_BUILT = (
    "This copy of pintpot was built without its Vulkan shaders. Install glslc (Debian's glslc, "
    "conda-forge's shaderc), and install pintpot again."
)


def folder() -> Path:
    """The build puts the shaders beside the C++ kernels."""
    return Path(_native.__file__).with_name("_shaders")


def is_built(name: str = "matvec") -> bool:
    return (folder() / f"{name}.spv").exists()


class Argument(NamedTuple):
    offset: int
    format: str  # as `struct` has it: "I", "f", or "2I" for an Address, "2i" for a Virtual


class Shader:
    def __init__(self, code: bytes) -> None:
        self._words: list[int] = np.frombuffer(code, "<u4").tolist()
        self._constants: dict[str, tuple[int, str]] = {}  # where each is, and its format
        names: dict[int, str] = {}
        formats: dict[int, str] = {}
        members: dict[tuple[int, int], str] = {}
        offsets: dict[tuple[int, int], int] = {}
        at = 5
        while (opcode := self._words[at] & 0xFFFF) != _FUNCTION:
            end = at + (self._words[at] >> 16)
            first, *rest = self._words[at + 1 : end]
            if opcode == _NAME:
                names.setdefault(first, _text(rest))  # later ones are aliases
            elif opcode == _MEMBER_NAME:
                members[first, rest[0]] = _text(rest[1:])
            elif opcode == _MEMBER_DECORATE and rest[1] == _OFFSET:
                offsets[first, rest[0]] = rest[2]
            elif opcode in (_TYPE_INT, _TYPE_FLOAT):
                formats[first] = "f" if opcode == _TYPE_FLOAT else "i" if rest[1] else "I"
            elif opcode == _TYPE_VECTOR and rest[0] in formats:
                formats[first] = f"{rest[1]}{formats[rest[0]]}"
            elif opcode == _TYPE_STRUCT and names.get(first) == "Arguments":
                self.arguments = {
                    members[first, index]: Argument(offsets[first, index], formats[member])
                    for index, member in enumerate(rest)
                }
            elif opcode in (_SPEC_TRUE, _SPEC_FALSE, _SPEC_CONSTANT):
                self._constants[names[rest[0]]] = at, formats.get(first, "?")
            at = end

    def specialised(self, values: Mapping[str, float]) -> bytes:
        """Its defaults are replaced, so that even a translation to Metal can size arrays by them.

        Values for constants that it lacks are left out.
        """
        words = self._words.copy()
        for name in values.keys() & self._constants.keys():
            at, kind = self._constants[name]
            if kind == "?":
                words[at] = 3 << 16 | (_SPEC_TRUE if values[name] else _SPEC_FALSE)
            else:
                words[at + 3] = int.from_bytes(struct.pack(f"<{kind}", values[name]), "little")
        return np.array(words, "<u4").tobytes()

    @property
    def constants(self) -> set[str]:
        return set(self._constants)


@cache
def shader(name: str) -> Shader:
    return Shader((folder() / f"{name}.spv").read_bytes())


def _text(words: list[int]) -> str:
    return struct.pack(f"<{len(words)}I", *words).partition(b"\0")[0].decode()
