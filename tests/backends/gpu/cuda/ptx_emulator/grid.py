"""Runs one launch, with its last blocks first: those are the ones that may have to wait."""

from math import prod

import numpy as np

from tests.backends.gpu.cuda.ptx_emulator import arithmetic, control  # noqa: F401
from tests.backends.gpu.cuda.ptx_emulator.blocks import Blocks
from tests.backends.gpu.cuda.ptx_emulator.memory import gather, scatter
from tests.backends.gpu.cuda.ptx_emulator.program import KernelError
from tests.backends.gpu.cuda.ptx_emulator.races import LINE, contested, find_races, lines_stored

THREADS_AT_ONCE = 4096


class Grid:
    def __init__(self, program, extent, shared_bytes, parameters, memory, unfinished=None):
        """`unfinished` has the stores of the launches that this one may overlap, if any."""
        self.program, self.extent, self.size = program, extent, prod(extent)
        self.shared_bytes, self.memory = shared_bytes, memory
        self.parameters = dict(zip(program.parameters, parameters, strict=True))
        self.early, self._unfinished = unfinished is not None, unfinished or []
        self.overlaps_both = False  # the next launch may start before the last one has ended
        self.spoiled = {}  # for the number of a load, the threads that get its bits inverted

    def run(self):
        """Returns the stores that the next launch may overlap."""
        stores = self._execute()
        self._check_stale_loads(stores)
        self._check_races(stores)
        return stores + self._unfinished if self.overlaps_both else stores

    def store(self, offsets, data):
        self._overwritten.append((offsets, gather(self.memory.bytes, offsets, data.shape[1])))
        scatter(self.memory.bytes, offsets, data)

    def _execute(self):
        self.accesses, self._overwritten = [], []
        self.released, self.counts, self.waiting = {}, 0, []
        step, numbers = THREADS_AT_ONCE // self.program.threads, np.arange(self.size)
        ready = [Blocks(self, numbers[first : first + step]) for first in numbers[::step]]
        with np.errstate(all="ignore"):
            while ready:
                ready.sort(key=lambda blocks: blocks.numbers[0])
                ready += self._advance(ready.pop())
        if self.waiting:
            raise KernelError(f"block {self.waiting[0].numbers[0]} waits for ever")
        return [each for each in self.accesses if each.stored is not None]

    def _advance(self, blocks):
        while True:
            if blocks.active is not None:
                control.resume(blocks)
            ins, blocks.enabled = self.program.code[blocks.next], blocks.active
            blocks.next += 1
            if ins.guard:
                guard = blocks.read(ins.guard, "pred")
                if not guard.all():
                    blocks.enabled = guard if blocks.active is None else guard & blocks.active
            try:
                if (successors := ins.run(blocks, ins)) is not None:
                    return successors
            except KernelError as error:
                raise KernelError(f"{error}, at `{ins.text}`") from None

    def _check_stale_loads(self, stores):
        """A non-coherent load may miss any store made while its launch runs, in order or not."""
        own, earlier = (lines_stored(each, self.memory.used) for each in (stores, self._unfinished))
        for each in self.accesses:
            lines = each.offsets // LINE
            if each.early and (earlier[lines] | (each.stored is not None)).any():
                raise KernelError(f"`{each.text}` does not wait for the launch before")
            if ".nc." in each.text and (own[lines] | earlier[lines]).any():
                raise KernelError(f"`{each.text}` is not coherent, and its memory changes")

    def _check_races(self, stores):
        """In `x += y` on a small tensor, Triton has many threads load a value that one stores.

        The others drop what they loaded. So such a race passes if the launch, run again with wrong
        bits in those loads, stores the same.
        """
        races = find_races(list(contested(self.accesses, self.memory.used)))
        for race in races:
            if race.between_blocks or race.first.stored is not None:
                raise KernelError(str(race))
            number = race.first.number
            self.spoiled[number] = np.append(race.threads, self.spoiled.get(number, race.threads))
        if not races:
            return
        for offsets, data in reversed(self._overwritten):
            scatter(self.memory.bytes, offsets, data)
        if _contents(self._execute()) != _contents(stores):
            raise KernelError(" or ".join(sorted(set(map(str, races)))))


def _contents(stores):
    return [(each.offsets.tobytes(), each.stored.tobytes()) for each in stores]
