"""What a step is recorded as. Nothing here holds an address, so a recording needs no GPU."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Element = Literal["u8", "fp16", "i32", "fp32", "i64"]
ELEMENT_BYTES = {"u8": 1, "fp16": 2, "i32": 4, "fp32": 4, "i64": 8}

Stream = Literal["compute", "copy"]
"""Commands of one stream run in order. The two streams run side by side."""

Kernel = Any
"""A kernel set's hashable description of one compiled kernel, which only its device reads."""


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


@dataclass(frozen=True, slots=True)
class KernelLaunch:
    kernel: Kernel
    grid: tuple[int, ...]
    arguments: dict[str, Buffer | int | float]
    label: str  # for profiles
    weight_bytes: int  # that it reads
    stream: Stream = "compute"


@dataclass(frozen=True, slots=True, eq=False)
class Copy:
    target: Buffer
    source: Buffer | NDArray[np.uint8]
    size: int
    stream: Stream = "compute"


@dataclass(frozen=True, slots=True)
class RecordEvent:
    name: str
    stream: Stream


@dataclass(frozen=True, slots=True)
class WaitEvent:
    name: str
    stream: Stream


@dataclass(frozen=True, slots=True)
class WriteFlag:
    flag: Buffer  # in pinned memory; it is set to 1


@dataclass(frozen=True, slots=True)
class WaitFlag:
    flag: Buffer


@dataclass(frozen=True, slots=True)
class HostCall:
    """The CPU computes its experts of one layer, between a WriteFlag and a WaitFlag."""

    layer: int  # among the layers whose experts are in RAM
    per_output: bool  # on the outputs' rows, not the tokens'


DeviceCommand = KernelLaunch | Copy | RecordEvent | WaitEvent | WriteFlag | WaitFlag
Command = DeviceCommand | HostCall
