"""Instructions that reach memory. Each access is checked, and noted for `races.py`."""

import numpy as np

from tests.backends.gpu.cuda.ptx_emulator.blocks import DTYPES
from tests.backends.gpu.cuda.ptx_emulator.memory import check_alignment, gather, scatter
from tests.backends.gpu.cuda.ptx_emulator.program import KernelError, instruction
from tests.backends.gpu.cuda.ptx_emulator.races import MAX_THREADS, Access
from tests.backends.gpu.cuda.ptx_emulator.warps import matrices

SPACE, VALUES = "(global|shared|shared::cta)", "(.v2|.v4)?.[bsuf](8|16|32|64)"


def addresses_of(blocks, operand, type_name):
    base, _, offset = operand[1:-1].partition("+")
    return blocks.spread(blocks.read(base, type_name).astype(np.int64) + int(offset or 0))


def _registers(operand):
    return operand if isinstance(operand, tuple) else (operand,)


def _shared(blocks, ins, addresses, mask, size, stored=None):
    """The memory, and the offsets in it. The first block stands for all in the search for races."""
    offsets, (rows, threads) = addresses[mask], mask.nonzero()
    check_alignment(offsets, size)
    if ((offsets < 0) | (offsets > blocks.grid.shared_bytes - size)).any():
        raise KernelError("an address is outside the block's shared memory")
    if count := np.count_nonzero(mask[0]):
        stored = None if stored is None else stored[:count]
        noted = Access(ins.text, size, offsets[:count], threads[:count], stored, *blocks.now)
        blocks.shared_accesses.append(noted)
    return blocks.shared.ravel(), offsets + rows * blocks.shared.shape[1]


def _note_global(blocks, ins, operand, mask, size, stored=None):
    grid, (rows, threads) = blocks.grid, mask.nonzero()
    offsets = grid.memory.offsets(addresses_of(blocks, operand, "s64")[mask], size)
    threads = threads + MAX_THREADS * blocks.numbers[rows]
    grid.accesses.append(
        Access(ins.text, size, offsets, threads, stored, *blocks.now, len(grid.accesses))
    )
    return grid.accesses[-1]


def _load_global(blocks, ins, operand, mask, size):
    access = _note_global(blocks, ins, operand, mask, size)
    data = gather(blocks.grid.memory.bytes, access.offsets, size)
    if access.number in blocks.grid.spoiled:
        data[np.isin(access.threads, blocks.grid.spoiled[access.number])] ^= 255
    return data


def _by_thread(data, mask):
    """[blocks, threads, size], with zeros for those outside the mask."""
    if len(data) == mask.size:
        return data.reshape(*mask.shape, -1)
    whole = np.zeros((*mask.shape, data.shape[1]), np.uint8)
    whole[mask] = data
    return whole


@instruction("ld.param.[bsuf](32|64)")
def load_parameter(blocks, ins):
    data = blocks.grid.parameters[ins.operands[1][1:-1]]
    blocks.write(ins.operands[0], np.frombuffer(data, DTYPES[ins.type], 1)[None])


@instruction(f"ld(.volatile)?.{SPACE}(.nc)?{VALUES}")
def load(blocks, ins):
    registers, address, mask = _registers(ins.operands[0]), ins.operands[1], blocks.mask()
    size = len(registers) * DTYPES[ins.type].itemsize
    if "global" in ins.words:
        data = _load_global(blocks, ins, address, mask, size)
    else:
        data = gather(*_shared(blocks, ins, addresses_of(blocks, address, "s32"), mask, size), size)
    values = _by_thread(data, mask).view(DTYPES[ins.type])
    for index, register in enumerate(registers):
        blocks.write(register, values[..., index].copy())


@instruction(f"st.{SPACE}{VALUES}")
def store(blocks, ins):
    address, registers, mask = ins.operands[0], _registers(ins.operands[1]), blocks.mask()
    values = [blocks.spread(blocks.read(register, ins.type))[mask] for register in registers]
    data = np.stack(values, axis=1).view(np.uint8)
    size = data.shape[1]
    if "global" in ins.words:
        blocks.grid.store(_note_global(blocks, ins, address, mask, size, data).offsets, data)
    else:
        addresses = addresses_of(blocks, address, "s32")
        scatter(*_shared(blocks, ins, addresses, mask, size, data), data)


@instruction("cp.async.c[ag].shared.global")
def start_copy(blocks, ins):
    """Until the copy is awaited, its target reads as NaN."""
    target, source, size, wanted = ins.operands
    size, wanted, mask = int(size, 0), blocks.read(wanted, "u32"), blocks.mask()
    if ((wanted != 0) & (wanted != size)).any():
        raise NotImplementedError(f"the PTX emulator copies all or nothing: {ins.text}")
    reads, addresses = mask & (wanted != 0), addresses_of(blocks, target, "s32")
    data = _by_thread(_load_global(blocks, ins, source, reads, size), reads)
    scatter(*_shared(blocks, ins, addresses, mask, size, data[mask]), data[mask] | 255)
    blocks.copies[-1].append((ins, addresses, mask, data))


@instruction("cp.async.commit_group")
def commit_copies(blocks, ins):
    blocks.copies.append([])


@instruction("cp.async.wait_group")
def await_copies(blocks, ins):
    while len(blocks.copies) - 1 > int(ins.operands[0]):
        for copy, addresses, mask, data in blocks.copies.pop(0):
            arrived = data[mask]
            scatter(*_shared(blocks, copy, addresses, mask, data.shape[2], arrived), arrived)


def _matrix_rows(blocks, ins, address, count, stored=None):
    """The first lanes of a warp each give the address of a row of eight halves."""
    if not blocks.mask().all():
        raise NotImplementedError(f"the PTX emulator needs every thread for {ins.text}")
    mask = blocks.spread(np.arange(blocks.program.threads)[None] % 32 < 8 * count)
    return _shared(blocks, ins, addresses_of(blocks, address, "s32"), mask, 16, stored)


def _oriented(halves, ins):
    return np.ascontiguousarray(halves.swapaxes(2, 3) if "trans" in ins.words else halves)


@instruction("ldmatrix.sync.aligned.m8n8.x[124](.trans)?.shared.b16")
def load_matrices(blocks, ins):
    registers, address = _registers(ins.operands[0]), ins.operands[1]
    rows = gather(*_matrix_rows(blocks, ins, address, len(registers)), 16)
    words = _oriented(rows.view(np.uint16).reshape(-1, len(registers), 8, 8), ins).view(np.uint32)
    for index, register in enumerate(registers):
        blocks.write(register, words[:, index].reshape(blocks.shape))


@instruction("stmatrix.sync.aligned.m8n8.x[124](.trans)?.shared.b16")
def store_matrices(blocks, ins):
    address, registers = ins.operands[0], _registers(ins.operands[1])
    rows = _oriented(matrices(blocks, registers), ins).view(np.uint8).reshape(-1, 16)
    scatter(*_matrix_rows(blocks, ins, address, len(registers), rows), rows)
