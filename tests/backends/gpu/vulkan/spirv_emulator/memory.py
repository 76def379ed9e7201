"""Memory that threads share, with the last load and the last store of each word.

Two accesses are in order if one thread makes both, or if their workgroup passes a barrier between
them. A store to global memory also needs a memory barrier before that one. A subgroup's threads
need not run in step. Stores of equal values do not race.
"""

from typing import NamedTuple

import numpy as np

from tests.backends.gpu.vulkan.spirv_emulator.module import ShaderError

# An access is noted as its dispatch, its workgroup, the barriers passed, and its thread.
DISPATCH, WORKGROUP, BARRIERS = 46, 26, 9
SEVERAL_THREADS, SEVERAL_WORKGROUPS = (1 << BARRIERS) - 1, (1 << DISPATCH) - 1


class Accessors(NamedTuple):
    """For each thread that takes part."""

    notes: np.ndarray
    visible: np.ndarray  # the lowest note of its workgroup whose store it may not see yet


def _unordered(earlier, notes, floor):
    is_apart = earlier >> WORKGROUP != notes >> WORKGROUP
    is_foreign = (earlier ^ notes) & SEVERAL_THREADS != 0
    return (earlier >> DISPATCH == notes >> DISPATCH) & (is_apart | is_foreign & (earlier >= floor))


class Memory:
    def __init__(self, name, words):
        self.name, self.words = name, words
        self._loads, self._stores, self._atomics = np.zeros((3, words.size), np.int64)
        self._has_atomics = False

    def _refuse(self, races, what):
        if races.any():
            raise ShaderError(f"a race in {self.name}: {what}")

    def _refuse_after_atomics(self, at, by):
        if self._has_atomics:
            self._refuse(_unordered(self._atomics[at], by.notes, by.visible), "after an atomic")

    def load(self, at, by):
        """`at` is [any count, threads] words."""
        notes = by.notes
        self._refuse_after_atomics(at, by)
        self._refuse(_unordered(self._stores[at], notes, by.visible), "a load after a store")
        earlier = self._loads[at]
        self._loads[at] = notes
        rivals = self._loads[at]
        self._loads[at[_unordered(rivals, notes, 0)]] |= SEVERAL_THREADS
        self._loads[at[_unordered(earlier, notes, notes & ~SEVERAL_THREADS)]] |= SEVERAL_THREADS
        for others in (earlier, rivals):
            self._loads[at[_unordered(others, notes, 1 << 62)]] |= SEVERAL_WORKGROUPS
        return self.words[at]

    def store(self, at, values, by):
        """`at` counts in the values' size. Two 16-bit stores race only if they run at once."""
        cells, words, notes = self.words.view(values.dtype), at * values.itemsize // 4, by.notes
        self._refuse_after_atomics(words, by)
        changes = cells[at] != values
        loaded = _unordered(self._loads[words], notes, notes & ~SEVERAL_THREADS)
        self._refuse(loaded & changes, "a store after a load")
        if values.itemsize == 4:
            stored = _unordered(self._stores[words], notes, by.visible)
            self._refuse(stored & changes, "a store after a store")
        cells[at], self._stores[words] = values, notes
        self._refuse(cells[at] != values, "two values stored at once")

    def add(self, at, values, by):
        """Atomically. The last thread goes first, since no order is promised."""
        for earlier in (self._loads, self._stores):
            self._refuse(
                _unordered(earlier[at], by.notes, by.visible), "an atomic and a plain access"
            )
        self._atomics[at], self._has_atomics = by.notes | SEVERAL_THREADS, True
        before = np.empty_like(values)
        for thread in reversed(range(at.size)):
            before[thread] = self.words[at[thread]]
            self.words[at[thread]] += values[thread]
        return before
