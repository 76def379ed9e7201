"""Some blocks of a launch, which have all taken the same branches and so run in step.

A value is an array of [blocks, threads], with length 1 on an axis along which it does not vary.
Values are never changed in place.
"""

import copy
from functools import cache

import numpy as np

_KINDS = {"b": "u", "u": "u", "s": "i", "f": "f"}
DTYPES = {
    f"{letter}{8 * size}": np.dtype(f"{kind}{size}")
    for letter, kind in _KINDS.items()
    for size in (1, 2, 4, 8)
    if (kind, size) != ("f", 1)
} | {"pred": np.dtype(bool), "bf16": np.dtype("u2"), "f16x2": np.dtype("u4")}
DTYPES["f32x2"] = np.dtype("u8")

UNSET = 0xFFFF_DEAD_FFFF_DEAD
"""What a register holds at first: as a float it is NaN, and as an address it is stray."""


@cache
def _constant(number, type_name):
    if isinstance(number, str):
        number = number.replace("global_smem+", "").replace("global_smem", "0")
        is_float = number[:2].lower() in ("0f", "0d")
        number = int(number[2:], 16) if is_float else int(number.rstrip("U"), 0)
    dtype = DTYPES[type_name]
    if type_name == "pred":
        return np.full((1, 1), bool(number))
    return np.full((1, 1), number % 256**dtype.itemsize, f"u{dtype.itemsize}").view(dtype)


class Blocks:
    def __init__(self, grid, numbers):
        self.grid, self.numbers, self.program = grid, numbers, grid.program
        self.registers = {"%tid.x": np.arange(self.program.threads, dtype=np.uint32)[None]}
        indices = np.unravel_index(numbers, grid.extent, order="F")
        for axis, index, count in zip("xyz", indices, grid.extent, strict=True):
            self.registers[f"%ctaid.{axis}"] = index.astype(np.uint32)[:, None]
            self.registers[f"%nctaid.{axis}"] = _constant(count, "u32")
        self.shared = np.full((len(numbers), -(-grid.shared_bytes // 16) * 16), 255, np.uint8)

        self.next = 0  # the instruction
        self.active = None  # [1, threads], or None for all
        self.parked = {}  # threads that went another way, by their next instruction
        self.enabled = None  # those that the current instruction applies to, or None for all
        self.copies = [[]]  # the groups of cp.async that are in flight; the last is still open

        self.barriers = self.warp_barriers = 0  # passed so far
        self.shared_accesses = []  # since the last barrier
        # See `races.Access`. What one thread acquires reaches the others at the next barrier.
        self.clock = self.acquired = np.zeros(grid.size, np.int32)
        self.last_poll = self.last_count = None
        self.early = grid.early  # the launch before may still be running

    @property
    def shape(self):
        return len(self.numbers), self.program.threads

    def spread(self, value):
        return value if value.shape == self.shape else np.broadcast_to(value, self.shape)

    @property
    def now(self):
        """The fields of a `races.Access` that say when it is made."""
        return self.barriers, self.warp_barriers, self.clock, self.early

    def mask(self):
        return np.ones(self.shape, bool) if self.enabled is None else self.spread(self.enabled)

    def read(self, operand, type_name):
        value = self.registers.get(operand)
        if value is None:
            if operand[0] == "!":
                return ~self.read(operand[1:], type_name)
            return _constant(UNSET if operand in self.program.widths else operand, type_name)
        dtype = DTYPES[type_name]
        if value.itemsize != dtype.itemsize:
            value = value.view(f"u{value.itemsize}").astype(f"u{dtype.itemsize}")
        return value.view(dtype)

    def write(self, register, value):
        if register == "_":
            return
        bits = self.program.widths[register]
        if bits > 1 and bits != 8 * value.itemsize:  # a signed value extends its sign
            value = value.astype(f"u{bits // 8}")
        if self.enabled is not None:
            old = self.read(register, f"b{bits}" if bits > 1 else "pred")
            value = np.where(self.enabled, value.view(old.dtype), old)
        self.registers[register] = value

    def split(self, chosen):
        """As two, the chosen blocks and the rest. Each takes the current instruction anew."""
        return [self._subset(chosen), self._subset(~chosen)]

    def _subset(self, chosen):
        part = copy.copy(self)
        part.numbers, part.shared = self.numbers[chosen], self.shared[chosen]
        part.registers = {
            name: value[chosen] if len(value) > 1 else value
            for name, value in self.registers.items()
        }
        part.next, part.parked = self.next - 1, dict(self.parked)
        part.copies = [
            [(each, *(array[chosen] for array in arrays)) for each, *arrays in group]
            for group in self.copies
        ]
        part.shared_accesses = list(self.shared_accesses)
        return part
