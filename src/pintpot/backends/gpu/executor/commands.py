"""What a step is recorded as. Nothing here holds an address, so a recording needs no GPU."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Element = Literal["u8", "fp16", "i32", "fp32", "i64"]
ELEMENT_BYTES = {"u8": 1, "fp16": 2, "i32": 4, "fp32": 4, "i64": 8}

Lane = Literal["compute", "copy"]
"""Commands of one lane run in order. The two lanes run side by side."""


class Buffer(NamedTuple):
    arena: str
    offset: int  # bytes
    element: Element

    def at(self, index: int) -> "Buffer":
        return Buffer(self.arena, self.offset + index * ELEMENT_BYTES[self.element], self.element)

    def of(self, element: Element) -> "Buffer":
        return Buffer(self.arena, self.offset, element)


class Arena:
    """Hands out offsets. Its memory is allocated later, once, at the size it has reached."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.used = self.peak = 0

    def take(self, element: Element, count: int) -> Buffer:
        buffer = Buffer(self.name, self.used, element)
        self.used += -(-count * ELEMENT_BYTES[element] // 256) * 256
        self.peak = max(self.peak, self.used)
        return buffer


class Kernel(NamedTuple):
    """One compilation of a function in `kernels/`."""

    name: str  # "module.function"
    signature: tuple[tuple[str, str, bool], ...]  # name, Triton's type, whether a multiple of 16
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int
    registers: int | None  # for each thread, at most; None leaves it to the assembler


@dataclass(frozen=True, slots=True)
class KernelLaunch:
    kernel: Kernel
    grid: tuple[int, ...]
    arguments: dict[str, Buffer | int | float]
    label: str  # for profiles
    weight_bytes: int
    lane: Lane = "compute"


@dataclass(frozen=True, slots=True, eq=False)
class Copy:
    target: Buffer
    source: Buffer | NDArray[np.uint8]
    size: int
    lane: Lane = "compute"


@dataclass(frozen=True, slots=True)
class Mark:
    """Notes how far a lane has got, for the other to `Follow`."""

    name: str
    lane: Lane


@dataclass(frozen=True, slots=True)
class Follow:
    name: str
    lane: Lane


@dataclass(frozen=True, slots=True)
class RaiseFlag:
    flag: Buffer


@dataclass(frozen=True, slots=True)
class AwaitFlag:
    flag: Buffer


@dataclass(frozen=True, slots=True)
class HostTurn:
    """The CPU computes its experts of one layer, between the two flags."""

    layer: int  # among the layers whose experts are in RAM
    per_output: bool  # on the outputs' rows, not the tokens'


DeviceCommand = KernelLaunch | Copy | Mark | Follow | RaiseFlag | AwaitFlag
Command = DeviceCommand | HostTurn

# The compiler is told when these are multiples of 16, which lets it use wide loads.
_SPACINGS = ("stride", "width", "height")


def launch(
    name: str,
    grid: tuple[int, ...],
    *,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
    label: str | None = None,
    weight_bytes: int = 0,
    lane: Lane = "compute",
    **parameters: Any,
) -> KernelLaunch:
    """Upper-case parameters are compiled in; the others are passed."""
    signature, constants, arguments = [], [], {}
    for key, value in parameters.items():
        if key.isupper():
            constants.append((key, value))
            continue
        arguments[key] = value
        if isinstance(value, Buffer):
            signature.append((key, f"*{value.element}", value.offset % 16 == 0))
        elif isinstance(value, float):
            signature.append((key, "fp32", False))
        else:
            assert -(2**31) <= value < 2**31, f"{key} of {name} is {value}"
            signature.append((key, "i32", key.endswith(_SPACINGS) and value % 16 == 0))
    kernel = Kernel(name, tuple(signature), tuple(constants), warps, stages, registers)
    return KernelLaunch(
        kernel, grid, arguments, label or name.partition(".")[2], weight_bytes, lane
    )
