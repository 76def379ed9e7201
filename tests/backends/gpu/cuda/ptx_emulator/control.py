"""Branches, barriers and counters.

An instruction that stops its blocks returns what goes on in their place: nothing, they themselves,
or two parts of them.
"""

import numpy as np

from tests.backends.gpu.cuda.ptx_emulator.memory import gather
from tests.backends.gpu.cuda.ptx_emulator.program import KernelError, instruction
from tests.backends.gpu.cuda.ptx_emulator.races import find_races
from tests.backends.gpu.cuda.ptx_emulator.transfers import addresses_of


def _park(blocks, place, threads):
    if threads.any():
        blocks.parked[place] = blocks.parked.get(place, False) | threads


def resume(blocks):
    """Goes on with the threads that are furthest behind, and are not waiting at a barrier."""
    if blocks.active is not None:
        _park(blocks, blocks.next, blocks.active)
    code = blocks.program.code
    blocks.next = min(blocks.parked, key=lambda place: (code[place].run is barrier, place))
    threads = blocks.parked.pop(blocks.next)
    blocks.active = None if threads.all() else threads


@instruction("bra(.uni)?|ret")
def branch(blocks, ins):
    target = blocks.program.labels[ins.operands[0]] if ins.operands else None
    taken = blocks.mask()
    if not (alike := (taken == taken[0]).all(axis=1)).all():
        return blocks.split(alike)
    taken = taken[:1]
    if not taken.any():
        return None
    if blocks.active is None and taken.all() and target is not None:
        blocks.next = target
        return None
    blocks.active = ~taken if blocks.active is None else blocks.active & ~taken
    if target is not None:
        _park(blocks, target, taken)
    elif not blocks.parked and not blocks.active.any():
        _check_shared(blocks)
        return []
    return None


@instruction("bar.sync")
def barrier(blocks, ins):
    if not blocks.mask().all():
        raise KernelError("only some of a block's threads reach a barrier")
    _check_shared(blocks)
    blocks.barriers, blocks.clock = blocks.barriers + 1, blocks.acquired


@instruction("bar.warp.sync")
def warp_barrier(blocks, ins):
    if ins.operands != ("-1",) or not blocks.mask().all():
        raise NotImplementedError(f"the PTX emulator needs every thread for {ins.text}")
    blocks.warp_barriers += 1


def _check_shared(blocks):
    if races := find_races(blocks.shared_accesses):
        raise KernelError(f"in shared memory, {races[0]}")
    blocks.shared_accesses = []


@instruction("trap")
def trap(blocks, ins):
    if blocks.mask().any():
        raise KernelError("it traps")


def _counter(blocks, ins):
    """Its offset, as an array of one, and its value."""
    mask, memory = blocks.mask(), blocks.grid.memory
    offsets = np.unique(memory.offsets(addresses_of(blocks, ins.operands[1], "s64")[mask], 4))
    if len(offsets) != 1 or (mask.sum(axis=1) != 1).any():
        raise NotImplementedError(f"the PTX emulator needs one thread of each block: {ins.text}")
    if blocks.early:
        raise KernelError("it does not wait for the launch before")
    return offsets, gather(memory.bytes, offsets, 4).view(np.uint32)


@instruction("ld.global.gpu.(acquire|relaxed).b32")
def poll(blocks, ins):
    grid = blocks.grid
    if blocks.last_poll == (blocks.next, grid.counts):  # it would read the same again
        blocks.next -= 1
        grid.waiting.append(blocks)
        return []
    blocks.last_poll = blocks.next, grid.counts
    offsets, value = _counter(blocks, ins)
    blocks.write(ins.operands[0], value)
    if "acquire" in ins.words and (released := grid.released.get(offsets[0])) is not None:
        if released[blocks.numbers[0] :].any():
            raise KernelError("a block waits for a later one, which may have no room to start")
        blocks.acquired = np.maximum(blocks.acquired, released)
    return None


@instruction("atom.global.gpu.(release|relaxed).add.u32")
def count(blocks, ins):
    """The first block counts by itself and last, to expose a wait for too few."""
    grid, is_first = blocks.grid, blocks.numbers == blocks.numbers[0]
    if len(is_first) > 1 and blocks.last_count != blocks.next:
        blocks.last_count = blocks.next
        return blocks.split(is_first)
    offsets, value = _counter(blocks, ins)
    steps = blocks.spread(blocks.read(ins.operands[2], "u32"))[blocks.mask()]
    totals = value.T + steps.cumsum(dtype=np.uint32)[:, None]
    blocks.write(ins.operands[0], totals - steps[:, None])
    grid.store(offsets, totals[-1:].view(np.uint8))
    if "release" in ins.words:
        clock = np.maximum(grid.released.get(offsets[0], 0), blocks.clock)
        clock[blocks.numbers] = blocks.barriers
        grid.released[offsets[0]] = clock
    grid.counts += 1
    woken, grid.waiting = grid.waiting, []
    return [blocks, *woken]


@instruction("griddepcontrol.wait")
def await_launch(blocks, ins):
    blocks.early = blocks.early and not blocks.mask().all()


@instruction("griddepcontrol.launch_dependents")
def allow_next_launch(blocks, ins):
    blocks.grid.overlaps_both |= blocks.early
