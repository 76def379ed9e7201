"""Variables that each thread has to itself."""

from typing import NamedTuple

import numpy as np

from tests.backends.gpu.vulkan.spirv_emulator.arithmetic import stack
from tests.backends.gpu.vulkan.spirv_emulator.module import ShaderError


def merge(active, new, old):
    """`new` in the active threads, or in all if that is None."""
    if active is None:
        return new
    if isinstance(new, list):
        return [merge(active, *pair) for pair in zip(new, old, strict=True)]
    if new.ndim == 3:
        active = active[:: active.size // len(new), None, None]
    return np.where(active, new, old)


class Variable:
    def __init__(self, value, written=None):
        self.value, self.written = value, written  # the threads that have a value in it


class Reference(NamedTuple):
    variable: Variable
    path: tuple = ()

    def within(self, indices):
        return Reference(self.variable, (*self.path, *indices))

    def load(self, active):
        return _read(self.variable.value, self.path, active)

    def store(self, value, active):
        """Where no other thread has anything to lose, a value stays one for all threads."""
        variable, written = self.variable, self.variable.written
        is_shared = written is not None and written is not active and (written > active).any()
        variable.written = written | active if is_shared else active
        variable.value = _written(variable.value, self.path, value, active, is_shared)


def _choices(index, count, active):
    """Each value of an index, with the threads that have it."""
    values = index if index.size == 1 else np.unique(index[active])
    if values[0] < 0 or values[-1] >= count:
        raise ShaderError(f"an index of {values} into {count} elements")
    return [(at, active if values.size == 1 else active & (index == at)) for at in values]


def _read(value, path, active):
    if not path:
        return value
    found = None
    for at, threads in _choices(path[0], len(value), active):
        part = _read(value[at], path[1:], threads)
        found = part if found is None else merge(threads, part, found)
    return found


def _written(value, path, new, active, is_shared):
    if not path:
        return merge(active if is_shared else None, new, value)
    parts = list(value)
    for at, threads in _choices(path[0], len(value), active):
        parts[at] = _written(parts[at], path[1:], new, threads, is_shared or threads is not active)
    return parts if isinstance(value, list) else stack(parts)
