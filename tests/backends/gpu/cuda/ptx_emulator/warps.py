"""Instructions that the 32 threads of a warp compute together."""

import numpy as np

from tests.backends.gpu.cuda.ptx_emulator.program import KernelError, instruction

LANES = np.arange(32)
_REDUCTIONS = {"add": np.add, "min": np.minimum, "max": np.maximum}


def by_warp(blocks, operand, type_name="b32"):
    """[warps of all the blocks, 32]"""
    if blocks.enabled is not None:
        enabled = blocks.mask().reshape(-1, 32)
        if (enabled != enabled[:, :1]).any():
            raise KernelError("only some threads of a warp take part")
    return blocks.spread(blocks.read(operand, type_name)).reshape(-1, 32)


def matrices(blocks, registers):
    """[warps, registers, 8, 8]: a register holds two neighbouring halves of a matrix of 8 x 8."""
    words = np.stack([by_warp(blocks, register) for register in registers], axis=1)
    return np.ascontiguousarray(words).view(np.float16).reshape(-1, len(registers), 8, 8)


@instruction("shfl.sync.(bfly|idx|up).b32")
def shuffle(blocks, ins):
    target, value, lane, clamp, members = ins.operands
    mode = ins.words[2]
    if (clamp, members) != ("0" if mode == "up" else "31", "-1"):
        raise NotImplementedError(f"the PTX emulator only shuffles whole warps: {ins.text}")
    lane = by_warp(blocks, lane, "s32") & 31
    if mode == "bfly":
        lane = LANES ^ lane
    elif mode == "up":
        lane = np.where(lane <= LANES, LANES - lane, LANES)
    moved = by_warp(blocks, value).ravel()[lane + 32 * np.arange(len(lane))[:, None]]
    blocks.write(target, moved.reshape(blocks.shape))


@instruction("redux.sync.(add|min|max).[su]32")
def reduce(blocks, ins):
    target, value, members = ins.operands
    if (blocks.read(members, "s32") != -1).any():
        raise NotImplementedError(f"the PTX emulator only reduces whole warps: {ins.text}")
    values = by_warp(blocks, value, ins.type)
    results = _REDUCTIONS[ins.words[2]].reduce(values, axis=1, dtype=values.dtype)
    blocks.write(target, results.repeat(32).reshape(blocks.shape))


@instruction("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32")
def multiply_matrices(blocks, ins):
    targets, a, b, addends = ins.operands
    # A's four matrices go down and then across. B's two are stored transposed.
    a = matrices(blocks, a).astype(np.float32).reshape(-1, 2, 16, 8)
    b = matrices(blocks, b).astype(np.float32).swapaxes(2, 3)
    product = (a @ b).sum(axis=1)
    totals = [blocks.read(register, "f32") for register in addends]
    for index, target in enumerate(targets):
        own = product[:, index // 2 * 8 :][:, :8, index % 2 :: 2]
        blocks.write(target, own.reshape(blocks.shape) + totals[index])
