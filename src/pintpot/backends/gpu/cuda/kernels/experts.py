"""Routing, and the experts' products for one to eight tokens.

A choice is one token's use of one expert. Its place is where the expert's matrices lie in their
stacks on this GPU, or -1 if the CPU is to compute it. Scales kept apart from the weights
are all on the GPU, by the expert's number. Where no expert is in RAM, the place is that number.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.matvec import dot_rows, store_rows
from pintpot.backends.gpu.cuda.kernels.operands import emit, operand_stride, sigmoid
from pintpot.backends.gpu.cuda.kernels.ptx import gdc_launch_dependents, gdc_wait

TAKEN = constexpr(-(2**31))


@triton.jit
def _best(logits: tensor, EXPERTS: constexpr, USED: constexpr) -> tuple[tensor, tensor]:
    """[rows, ranks] of experts and their logits. Even with NaN, a row's experts all differ."""
    each = tl.arange(0, logits.shape[1])[None, :]
    rank = tl.arange(0, triton.next_power_of_2(USED))[None, :]
    # As integers in the floats' order, since a warp finds the largest integer in one instruction.
    bits = logits.to(tl.int32, bitcast=True)
    keys = tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), TAKEN + 1)
    keys = tl.where(each < EXPERTS, keys, TAKEN)
    experts = tl.zeros((logits.shape[0], rank.shape[1]), tl.int32)
    best = experts
    for turn in tl.static_range(USED):
        key = tl.max(keys, 1, keep_dims=True)
        expert = tl.min(tl.where(keys == key, each, EXPERTS), 1, keep_dims=True)
        keys = tl.where(each == expert, TAKEN, keys)
        experts, best = tl.where(rank == turn, expert, experts), tl.where(rank == turn, key, best)
    return experts, (best ^ ((best >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def route(
    projected: tensor,
    places: tensor,
    count: tensor,
    chosen: tensor,
    numbers: tensor,
    shares: tensor,
    shared_inner: tensor,
    x: tensor,
    staged_choices: tensor,
    staged_shares: tensor,
    staged_inputs: tensor,
    staged_rows: tensor,
    STRIDE: constexpr,
    EXPERTS: constexpr,
    USED: constexpr,
    SHARED: constexpr,
    HIDDEN: constexpr,
    ROWS: constexpr,
    SHORT: constexpr,
    OFFLOADED: constexpr,
    ARCH: constexpr,
) -> None:
    """A row of `projected` is the shared expert's gates and ups, the logits, and the shared gate.
    With no shared expert, SHARED is 0 and it is only the logits.

    Grid: blocks of rows, then three jobs: choose experts, activate the shared one, and send the
    inputs to the CPU. If OFFLOADED, the last `staged_rows` rows' choices go to the CPU too.
    """
    gdc_launch_dependents(ARCH)
    gdc_wait(ARCH)
    rows = tl.load(count)
    if tl.program_id(1) == 0:
        row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
        each = tl.arange(0, triton.next_power_of_2(EXPERTS))[None, :]
        at = row * STRIDE + 2 * SHARED + each
        experts, best = _best(
            tl.load(projected + at, (row < rows) & (each < EXPERTS), 0.0), EXPERTS, USED
        )
        rank = tl.arange(0, experts.shape[1])[None, :]
        best = tl.where(rank < USED, best, float("-inf"))
        share = tl.exp(best - tl.max(best, 1, keep_dims=True))
        share = share / tl.sum(share, 1, keep_dims=True)
        choice, real = row * USED + rank, (row < rows) & (rank < USED)
        tl.store(shares + choice, share, real)
        if OFFLOADED:
            tl.store(chosen + choice, tl.load(places + experts), real)
            tl.store(numbers + choice, experts, real)
            choice -= tl.maximum(rows - staged_rows, 0) * USED
            tl.store(staged_choices + choice, experts, real & (choice >= 0))
            tl.store(staged_shares + choice, share, real & (choice >= 0))
        else:
            tl.store(chosen + choice, experts, real)
    elif tl.program_id(1) == 1:
        if SHARED:
            _activate_shared(projected, shared_inner, rows, STRIDE, EXPERTS, SHARED, ROWS, SHORT)
    elif OFFLOADED:
        _stage_inputs(x, staged_inputs, rows, HIDDEN, ROWS, SHORT)


@triton.jit
def _activate_shared(
    projected: tensor,
    out: tensor,
    rows: tensor,
    STRIDE: constexpr,
    EXPERTS: constexpr,
    SHARED: constexpr,
    ROWS: constexpr,
    SHORT: constexpr,
) -> None:
    index = tl.arange(0, ROWS * 16)[:, None]
    row = tl.program_id(0) * ROWS + index // 16
    share = sigmoid(tl.load(projected + (row * STRIDE + 2 * SHARED + EXPERTS), row < rows, 0.0))
    for first in range(0, SHARED // 32, 16):
        group = first + index % 16
        wanted = (row < rows) & (group < SHARED // 32)
        gates = projected + (row * STRIDE + 32 * group + tl.arange(0, 32)[None, :])
        gate, up = tl.load(gates, wanted, 0.0), tl.load(gates + SHARED, wanted, 0.0)
        emit(out, row, group, share * gate * sigmoid(gate) * up, wanted, SHARED, SHORT)


@triton.jit
def _stage_inputs(
    x: tensor, out: tensor, rows: tensor, HIDDEN: constexpr, ROWS: constexpr, SHORT: constexpr
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    x += row * (operand_stride(HIDDEN) if SHORT else HIDDEN)
    for first in range(0, HIDDEN, 2048):
        column = first + tl.arange(0, 2048)[None, :]
        wanted = (row < rows) & (column < HIDDEN)
        tl.store(out + (row * HIDDEN + column), tl.load(x + column, wanted).to(tl.float32), wanted)


@triton.jit
def gate_up_proj(
    gates: tensor,
    ups: tensor,
    shared_down: tensor,
    codebooks: tensor,
    gate_scales: tensor,
    up_scales: tensor,
    shared_scales: tensor,
    gate_x: tensor,
    up_x: tensor,
    shared_inner: tensor,
    chosen: tensor,
    numbers: tensor,
    out: tensor,
    total: tensor,
    GATE: constexpr,
    UP: constexpr,
    SHARED_DOWN: constexpr,
    USED: constexpr,
    ARCH: constexpr,
) -> None:
    """Each choice's gates and ups, while the shared expert adds its result to the total.

    Grid: row blocks; each choice's gates, then its ups, then any shared expert; tokens.
    """
    gdc_launch_dependents(ARCH)
    gdc_wait(ARCH)
    job, token = tl.program_id(1), tl.program_id(2)
    if job < 2 * USED:
        choice = token * USED + job // 2
        if tl.load(chosen + choice) >= 0:
            at, place, number = token * operand_stride(GATE[2]), chosen + choice, numbers + choice
            out += choice * (2 * GATE[1])
            if job % 2 == 0:
                _project(
                    gates, codebooks, gate_scales, gate_x + at, place, number, out,
                    GATE, 1, False, ARCH,
                )  # fmt: skip
            else:
                out += GATE[1]
                _project(
                    ups, codebooks, up_scales, up_x + at, place, number, out, UP, 1, False, ARCH
                )
    elif SHARED_DOWN is not None:
        shared_inner += token * operand_stride(SHARED_DOWN[2])
        total += token * SHARED_DOWN[1]
        _project(
            shared_down, codebooks, shared_scales, shared_inner, chosen, numbers, total,
            SHARED_DOWN, 0, True, ARCH,
        )  # fmt: skip


@triton.jit
def _project(
    weights: tensor,
    codebooks: tensor,
    scales: tensor,
    x: tensor,
    places: tensor,
    numbers: tensor,
    out: tensor,
    PART: constexpr,
    STACKED: constexpr,
    ADD: constexpr,
    ARCH: constexpr,
) -> None:
    first_row = tl.program_id(0) * PART[3]
    if first_row < PART[1]:
        rows = dot_rows(
            weights, codebooks, scales, x, places, numbers, first_row, PART, 1, STACKED, ARCH
        )
        store_rows(out, rows, first_row, PART, 0, ADD)


@triton.jit
def down_proj(
    downs: tensor,
    codebooks: tensor,
    scales: tensor,
    inner: tensor,
    chosen: tensor,
    numbers: tensor,
    total: tensor,
    DOWN: constexpr,
    USED: constexpr,
    ARCH: constexpr,
) -> None:
    """Adds all of a token's choices in one program, and so in one order. Grid: row blocks, tokens.

    The kernel before this one lets it start only once the choices are there to read.
    """
    gdc_launch_dependents(ARCH)
    token = tl.program_id(1)
    inner += token * (USED * operand_stride(DOWN[2]))
    total += token * DOWN[1]
    at = token * USED
    _project(
        downs, codebooks, scales, inner, chosen + at, numbers + at, total, DOWN, USED, True, ARCH
    )


@triton.jit
def group_by_expert(
    chosen: tensor,
    places: tensor,
    count: tensor,
    counts: tensor,
    members: tensor,
    max_members: tensor,
    USED: constexpr,
    BLOCK: constexpr,
) -> None:
    """Lists the choices of each expert that is on this GPU, in order. Grid: experts."""
    expert, choices = tl.program_id(0), tl.load(count) * USED
    place = tl.load(places + expert)
    found = 0
    for first in range(0, tl.where(place >= 0, choices, 0), BLOCK):
        choice = first + tl.arange(0, BLOCK)
        ours = tl.load(chosen + choice, choice < choices, -1) == place
        at = found + tl.cumsum(ours.to(tl.int32), 0) - 1
        tl.store(members + expert * max_members + at, choice, ours)
        found += tl.sum(ours.to(tl.int32))
    tl.store(counts + expert, found)


@triton.jit
def add_choices(
    total: tensor,
    results: tensor,
    chosen: tensor,
    count: tensor,
    HIDDEN: constexpr,
    USED: constexpr,
    BLOCK: constexpr,
) -> None:
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = at // HIDDEN
    real = row < tl.load(count)
    values = tl.load(total + at, real)
    for rank in tl.static_range(USED):
        choice = row * USED + rank
        here = tl.load(chosen + choice, real, -1) >= 0
        source = results + choice.to(tl.int64) * HIDDEN + at % HIDDEN
        values += tl.load(source, here, 0.0).to(tl.float32)
    tl.store(total + at, values, real)
