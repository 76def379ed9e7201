"""Routing, and the experts' products for up to 32 tokens.

A choice is one token's use of one expert. Its place is where the expert's matrices lie in their
stacks on this GPU, or -1 if the CPU is to compute it. Scales kept apart from the weights
are all on the GPU, by the expert's number. Where no expert is in RAM, the place is that number.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from pintpot.backends.gpu.cuda.kernels.fused import After, wait
from pintpot.backends.gpu.cuda.kernels.matvec import dot_rows, fetch_rows, store_rows
from pintpot.backends.gpu.cuda.kernels.operands import activate, emit, operand_stride, sigmoid
from pintpot.backends.gpu.cuda.kernels.ptx import gdc_launch_dependents

TAKEN = constexpr(-(2**31))


@triton.jit
def _best(
    logits: tensor, real: tensor, EXPERTS: constexpr, USED: constexpr, LANES: constexpr
) -> tuple[tensor, tensor]:
    """[rows, ranks] of experts and their logits. Even with NaN, a row's experts all differ.

    `logits` points at each row. In runs of 32 LANES, a row stays in one warp, with no barriers.
    """
    RUNS: constexpr = (EXPERTS + LANES - 1) // LANES
    lane = tl.arange(0, LANES)[None, :]
    rank = tl.arange(0, triton.next_power_of_2(USED))[None, :]
    keys = ()
    for run in tl.static_range(RUNS):
        exists = run * LANES + lane < EXPERTS
        bits = tl.load(logits + run * LANES + lane, real & exists, 0.0).to(tl.int32, bitcast=True)
        # As integers in the floats' order: a warp finds the largest integer in one instruction.
        key = tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), TAKEN + 1)
        keys += (tl.where(exists, key, TAKEN),)
    experts = tl.zeros((logits.shape[0], rank.shape[1]), tl.int32)
    best = experts
    for turn in range(USED):
        own, number = keys[0], tl.broadcast_to(lane, keys[0].shape)
        for run in tl.static_range(1, RUNS):
            number = tl.where(keys[run] > own, run * LANES + lane, number)
            own = tl.maximum(keys[run], own)
        top = tl.max(own, 1, keep_dims=True)
        expert = tl.min(tl.where(own == top, number, EXPERTS), 1, keep_dims=True)
        left = ()
        for run in tl.static_range(RUNS):
            left += (tl.where(run * LANES + lane == expert, TAKEN, keys[run]),)
        keys = left
        experts, best = tl.where(rank == turn, expert, experts), tl.where(rank == turn, top, best)
    return experts, (best ^ ((best >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True)


@triton.jit
def route(
    program: tensor,
    after: "After",
    projected: tensor,
    places: tensor,
    scales: tensor,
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
    LANES: constexpr,
    JOBS: constexpr,
    GLU: constexpr,
    SCALED: constexpr,
    SHORT: constexpr,
    OFFLOADED: constexpr,
    ARCH: constexpr,
) -> None:
    """A row of `projected` is the shared expert's gates and ups, the logits, and the shared gate.
    With no shared expert, SHARED is 0 and it is only the logits.

    Each block of rows has up to three JOBS: choose experts, activate the shared one, and send the
    inputs to the CPU. If OFFLOADED, the last `staged_rows` rows' choices go to the CPU too.
    """
    gdc_launch_dependents(ARCH)
    first, job, rows = program // JOBS * ROWS, program % JOBS, tl.load(count)
    wait(after, ARCH)
    if job == 0:
        row = first + tl.arange(0, ROWS)[:, None]
        logits = projected + (row * STRIDE + 2 * SHARED)
        experts, best = _best(logits, row < rows, EXPERTS, USED, LANES)
        rank = tl.arange(0, experts.shape[1])[None, :]
        best = tl.where(rank < USED, best, float("-inf"))
        share = tl.exp(best - tl.max(best, 1, keep_dims=True))
        share = share / tl.sum(share, 1, keep_dims=True)
        if SCALED:
            share *= tl.load(scales + experts)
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
    elif job == 1:
        if SHARED:
            for each in range(first, tl.minimum(first + ROWS, rows)):
                _activate_shared(
                    projected + each * STRIDE, shared_inner, each, EXPERTS, SHARED, GLU, SHORT
                )
    elif OFFLOADED:
        for each in range(first, tl.minimum(first + ROWS, rows)):
            _stage_input(x, staged_inputs, each, HIDDEN, SHORT)


@triton.jit
def _activate_shared(
    projected: tensor,
    out: tensor,
    row: tensor,
    EXPERTS: constexpr,
    SHARED: constexpr,
    GLU: constexpr,
    SHORT: constexpr,
) -> None:
    share = sigmoid(tl.load(projected + (2 * SHARED + EXPERTS)))
    for first in range(0, SHARED // 32, 16):
        group = first + tl.arange(0, 16)[:, None]
        wanted = group < SHARED // 32
        gates = projected + (32 * group + tl.arange(0, 32)[None, :])
        gate, up = tl.load(gates, wanted, 0.0), tl.load(gates + SHARED, wanted, 0.0)
        emit(out, row, group, share * activate(gate, up, GLU), wanted, SHARED, SHORT)


@triton.jit
def _stage_input(x: tensor, out: tensor, row: tensor, HIDDEN: constexpr, SHORT: constexpr) -> None:
    x += row * (operand_stride(HIDDEN) if SHORT else HIDDEN)
    for first in range(0, HIDDEN, 2048):
        column = first + tl.arange(0, 2048)
        wanted = column < HIDDEN
        tl.store(out + (row * HIDDEN + column), tl.load(x + column, wanted).to(tl.float32), wanted)


@triton.jit
def link_choices(
    program: tensor,
    after: "After",
    chosen: tensor,
    count: tensor,
    heads: tensor,
    links: tensor,
    size: tensor,
    USED: constexpr,
    OWN: constexpr,
    ALL: constexpr,
    ARCH: constexpr,
) -> None:
    """Makes a linked list of each expert's choices, so that one program can take them all.

    `heads` has a choice's place if it is the first of its list, and otherwise -1. `links` has the
    next choice, or -1. Each program fills in OWN of their `size` entries, and ALL covers them.
    """
    gdc_launch_dependents(ARCH)
    own, other = program * OWN + tl.arange(0, OWN)[:, None], tl.arange(0, ALL)[None, :]
    choices = tl.load(count) * USED
    wait(after, ARCH)
    place = tl.load(chosen + own, own < choices, -1)
    alike = tl.load(chosen + other, other < choices, -2) == place
    first = tl.min(tl.where(alike, other, ALL), 1, keep_dims=True)
    later = tl.min(tl.where(alike & (other > own), other, ALL), 1, keep_dims=True)
    tl.store(heads + own, tl.where(first == own, place, -1), own < size)
    tl.store(links + own, tl.where(later < ALL, later, -1), own < size)


@triton.jit
def expert_matvec(
    program: tensor,
    after: "After",
    stack: tensor,
    codebooks: tensor,
    scales: tensor,
    x: tensor,
    heads: tensor,
    links: tensor,
    numbers: tensor,
    out: tensor,
    place_stride: tensor,
    PART: constexpr,
    SCALES: constexpr,
    EACH: constexpr,
    STRIDE: constexpr,
    LINKED: constexpr,
    ROUTED: constexpr,
    ARCH: constexpr,
) -> None:
    """A block of an expert's rows, times the input of each choice in its list.

    An expert has SCALES scales, and EACH choices share a row of x. Unless they are LINKED, every
    choice is a list by itself. If it is ROUTED by an earlier launch, the weights come first.
    """
    BLOCKS: constexpr = (PART[1] + PART[3] - 1) // PART[3]
    choice, first_row = program // BLOCKS, program % BLOCKS * PART[3]
    gdc_launch_dependents(ARCH)
    wait(() if ROUTED else after, ARCH)
    place = tl.load(heads + choice)
    if place >= 0:
        stack += place.to(tl.int64) * place_stride
        if SCALES:
            scales += tl.load(numbers + choice) * SCALES
        fetched = fetch_rows(stack, scales, first_row, PART, ARCH)
        if ROUTED:
            wait(after, ARCH)
        if LINKED:
            while choice >= 0:
                _apply(
                    fetched, stack, codebooks, scales, x, out, choice, first_row,
                    PART, EACH, STRIDE, ARCH,
                )  # fmt: skip
                choice = tl.load(links + choice)
        else:
            _apply(
                fetched, stack, codebooks, scales, x, out, choice, first_row,
                PART, EACH, STRIDE, ARCH,
            )  # fmt: skip


@triton.jit
def _apply(
    fetched: "tuple[tensor, ...]",
    matrix: tensor,
    codebooks: tensor,
    scales: tensor,
    x: tensor,
    out: tensor,
    choice: tensor,
    first_row: tensor,
    PART: constexpr,
    EACH: constexpr,
    STRIDE: constexpr,
    ARCH: constexpr,
) -> None:
    x += choice // EACH * operand_stride(PART[2])
    rows = dot_rows(fetched, matrix, codebooks, scales, x, first_row, PART, 1, ARCH)
    store_rows(out + choice * STRIDE, rows, first_row, PART, 0, False)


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
    program: tensor,
    after: "After",
    total: tensor,
    results: tensor,
    from_host: tensor,
    chosen: tensor,
    numbers: tensor,
    shares: tensor,
    biases: tensor,
    count: tensor,
    HIDDEN: constexpr,
    USED: constexpr,
    BIASED: constexpr,
    FROM_HOST: constexpr,
    BLOCK: constexpr,
    ARCH: constexpr,
) -> None:
    """Adds the results of the choices on this GPU, always in one order, and then the CPU's sum."""
    gdc_launch_dependents(ARCH)
    at = program * BLOCK + tl.arange(0, BLOCK)
    row = at // HIDDEN
    real = row < tl.load(count)
    wait(after, ARCH)
    values = tl.load(total + at, real)
    for rank in tl.static_range(USED):
        choice = row * USED + rank
        here = tl.load(chosen + choice, real, -1) >= 0
        source = results + choice.to(tl.int64) * HIDDEN + at % HIDDEN
        values += tl.load(source, here, 0.0).to(tl.float32)
        if BIASED:
            bias = biases + (tl.load(numbers + choice, here, 0) * HIDDEN + at % HIDDEN)
            values += tl.load(bias) * tl.load(shares + choice, here, 0.0)
    if FROM_HOST:
        values += tl.load(from_host + at, real, volatile=True)
    tl.store(total + at, values, real)
