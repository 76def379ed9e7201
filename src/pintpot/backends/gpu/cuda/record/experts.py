"""Records a mixture of experts, wherever its routed experts live."""

from collections.abc import Iterator
from dataclasses import dataclass

from pintpot.backends.gpu.cuda.record import products
from pintpot.backends.gpu.cuda.record.inputs import Input
from pintpot.backends.gpu.cuda.record.recording import Recording, Value
from pintpot.backends.gpu.cuda.weight_layout import FLOAT_TYPES, scale_block
from pintpot.backends.gpu.executor.batch import MATVEC_ROWS
from pintpot.backends.gpu.executor.commands import (
    AwaitFlag,
    Buffer,
    Follow,
    HostTurn,
    Mark,
    RaiseFlag,
)
from pintpot.backends.gpu.executor.sizes import blocks_of, power_of_two
from pintpot.backends.gpu.executor.weights import copy_matrices, stored_bytes
from pintpot.backends.gpu.moe_offload.buffers import HOST_ROWS, Offload
from pintpot.core.ops import Experts
from pintpot.core.tensor import Tensor


@dataclass(frozen=True)
class _Routing:
    experts: Experts
    places: Buffer  # of each expert in the stacks
    stacks: tuple[Buffer, ...] | None  # gates, ups and downs; None if they are streamed
    scales: tuple[Buffer, ...]  # likewise, but always here
    source: Input
    chosen: Buffer
    numbers: Buffer  # of the chosen experts
    shares: Buffer
    shared_inner: Value | None


def add_experts(to: Recording, total: Value, x: Value, experts: Experts) -> None:
    offload = to.has.offload if to.has.offload and experts in to.has.offload.numbers else None
    number = offload.numbers[experts] if offload else 0
    by_host = offload if x.rows.size <= HOST_ROWS else None
    places, stacks, any_here = to.store.counting, None, True
    if by_host:
        pool = by_host.pool_of[number]
        places, stacks, any_here = (
            by_host.places.at(number * by_host.experts),
            pool.stacks,
            pool.size > 0,
        )
    elif not offload:
        stacks = tuple(to.store.tensors(stack) for stack in experts.routed.matrices)
    shared = experts.shared
    most = MATVEC_ROWS if x.rows.short else to.has.capacity.step_tokens
    key = experts if x.rows.short else "chosen"
    chosen = to.has.indices(key, most * experts.used)
    routing = _Routing(
        experts,
        places,
        stacks,
        tuple(to.store.scales(stack) for stack in experts.routed.matrices),
        Input(to, x),
        chosen,
        numbers=to.has.indices((key, "numbers"), most * experts.used) if offload else chosen,
        shares=to.scratch.take("fp32", x.rows.room * experts.used),
        shared_inner=to.operand(x.rows, shared.block.gate.shape[0]) if shared else None,
    )
    _route(to, x, routing, offload, staged_inputs=by_host is not None)
    if not x.rows.size:
        return
    if by_host:
        to.commands.append(RaiseFlag(by_host.flag(number, answered=False)))

    if x.rows.short and any_here:
        _add_by_matvec(to, total, x, routing)
    else:
        if shared and routing.shared_inner:
            products.multiply(to, routing.shared_inner, [shared.block.down], total, add=True)
        if any_here:
            _add_by_gemm(to, total, x, routing)

    if by_host:
        to.commands += HostTurn(number, x.rows.per_output), AwaitFlag(by_host.flag(number, True))
        size = x.rows.size * x.width
        batch = to.tiling.batch(512, size, 1 << 18)
        to.launch(
            "operands.add_from_host",
            (blocks_of(size, batch),),
            total=total.buffer,
            results=by_host.results,
            count=size,
            BLOCK=batch,
        )


def _route(
    to: Recording, x: Value, routing: _Routing, offload: Offload | None, staged_inputs: bool
) -> None:
    experts, shared = routing.experts, routing.experts.shared
    matrices = [experts.router]
    if shared:
        matrices = [shared.block.gate, shared.block.up, experts.router, shared.gate]
    projected, *_ = products.project(to, x, matrices, routing.source)
    unused = routing.shares
    mail = {"staged_choices": routing.chosen, "staged_shares": unused, "staged_inputs": unused}
    if offload:
        choices = offload.choices.at(offload.numbers[experts] * offload.rows * offload.used)
        mail = {
            "staged_choices": choices,
            "staged_shares": offload.shares,
            "staged_inputs": offload.inputs,
        }
    batch = to.tiling.batch(1, x.rows.size, 256)
    to.launch(
        "experts.route",
        (blocks_of(x.rows.size, batch), 3 if staged_inputs else 2 if shared else 1),
        warps=1,
        projected=projected.buffer,
        places=routing.places,
        count=x.rows.actual,
        chosen=routing.chosen,
        numbers=routing.numbers,
        shares=routing.shares,
        shared_inner=routing.shared_inner.buffer if routing.shared_inner else unused,
        x=x.buffer,
        staged_rows=offload.rows if offload else 0,
        STRIDE=projected.stride,
        EXPERTS=experts.router.shape[0],
        USED=experts.used,
        SHARED=projected.width if shared else 0,
        HIDDEN=x.width,
        ROWS=batch,
        SHORT=x.rows.short,
        MAILED=offload is not None,
        **mail,
    )


def _activate(to: Recording, x: Value, both: Buffer, routing: _Routing) -> Value:
    """`both` has each choice's gates, then its ups. The result is in the downs' basis."""
    width = routing.experts.routed.gate.shape[1]
    gate = Value(both, x.rows, width, 2 * width, to.block)
    up = gate._replace(buffer=both.at(width))
    inner = products.swiglu(to, gate, up, routing.experts.used, routing.shares)
    return Input(to, inner, routing.experts.used).for_any(routing.experts.routed.down)


def _add_by_matvec(to: Recording, total: Value, x: Value, routing: _Routing) -> None:
    assert routing.stacks
    experts, tiling, used, tokens = routing.experts, to.tiling, routing.experts.used, x.rows.size
    gate, up, down = experts.routed.matrices
    shared = [experts.shared.block.down] if experts.shared else []
    both, warps = (
        to.scratch.take("fp32", tokens * used * 2 * gate.shape[1]),
        tiling.warps_across(x.width),
    )
    parts = [tiling.part(each, warps) for each in (gate, up, *shared)]
    light = all(
        kind not in FLOAT_TYPES and width <= 256 * tiles for kind, _, width, _, tiles, *_ in parts
    )
    of_shared = dict.fromkeys(("shared_down", "shared_scales", "shared_inner"), both)  # not read
    if routing.shared_inner:
        of_shared = {
            "shared_down": to.store.tensors(*shared),
            "shared_scales": to.store.scales(*shared),
            "shared_inner": Input(to, routing.shared_inner).for_any(*shared).buffer,
        }
    routed_bytes = tokens * used * (stored_bytes(gate) + stored_bytes(up))
    to.launch(
        "experts.expand",
        (max(blocks_of(part[1], part[3]) for part in parts), 2 * used + len(shared), tokens),
        warps=warps,
        registers=64 if light else 128,  # left alone, the assembler aims lower and spills
        label=f"expand {gate.type}",
        weight_bytes=routed_bytes + sum(map(stored_bytes, shared)),
        gates=routing.stacks[0],
        ups=routing.stacks[1],
        shared_down=of_shared["shared_down"],
        books=to.store.books,
        gate_scales=routing.scales[0],
        up_scales=routing.scales[1],
        shared_scales=of_shared["shared_scales"],
        gate_x=routing.source.for_any(gate).buffer,
        up_x=routing.source.for_any(up).buffer,
        shared_inner=of_shared["shared_inner"],
        chosen=routing.chosen,
        numbers=routing.numbers,
        out=both,
        total=total.buffer,
        GATE=parts[0],
        UP=parts[1],
        SHARED_DOWN=parts[2] if shared else None,
        USED=used,
    )
    inner = _activate(to, x, both, routing)
    warps = tiling.warps_across(inner.width, used)
    part = tiling.part(down, warps, used)
    to.launch(
        "experts.contract",
        (blocks_of(x.width, part[3]), tokens),
        warps=warps,
        label=f"contract {down.type}",
        weight_bytes=tokens * used * stored_bytes(down),
        downs=routing.stacks[2],
        books=to.store.books,
        scales=routing.scales[2],
        inner=inner.buffer,
        chosen=routing.chosen,
        numbers=routing.numbers,
        total=total.buffer,
        DOWN=part,
        USED=used,
    )


def _add_by_gemm(to: Recording, total: Value, x: Value, routing: _Routing) -> None:
    stacks, used, rows = routing.experts.routed.matrices, routing.experts.used, x.rows.size
    count, width = stacks[0].shape[:2]
    counts = to.has.indices("counts", count)
    members = to.has.indices("members", count * to.has.capacity.step_tokens)
    to.launch(
        "experts.group_by_expert",
        (count,),
        chosen=routing.chosen,
        places=routing.places,
        count=x.rows.actual,
        counts=counts,
        members=members,
        most_members=rows,
        USED=used,
        BLOCK=2048,
    )

    def multiply(part: int, source: Value, choices_per_row: int, out: Buffer, stride: int) -> None:
        stack = stacks[part]
        # Half as many again as the mean, so that most experts need one block of members.
        tile = to.tiling.gemm_tile(
            stack.type, stack.shape[1], blocks_of(3 * rows * used, 2 * count), count
        )
        resident = routing.stacks[part] if routing.stacks else None
        for first, taken, weights in _arriving(to, stack, resident):
            blocks = min(rows * used // tile.first + taken, taken * blocks_of(rows, tile.first))
            to.launch(
                "gemm.grouped_gemm",
                (blocks_of(stack.shape[1], tile.second), blocks),
                warps=tile.warps,
                stages=tile.stages,
                label=f"grouped gemm {stack.type} {stack.shape[1]} x {stack.shape[2]}",
                weight_bytes=min(taken, rows * used) * stored_bytes(stack),
                weights=weights,
                books=to.store.books,
                scales=routing.scales[part],
                x=source.buffer,
                out=out,
                places=routing.places,
                counts=counts,
                members=members,
                first_expert=first,
                experts=taken,
                most_members=rows,
                choices_per_row=choices_per_row,
                height=stack.shape[1],
                width=stack.shape[2],
                stride=stride,
                TYPE=stack.type,
                BLOCK=scale_block(stack),
                EXPERTS=power_of_two(count),
                TOKENS=tile.first,
                ROWS=tile.second,
                STEP=to.tiling.gemm_step(stack.type, stack.shape[2], scale_block(stack)[1]),
            )

    # The downs' results can overwrite the gates and ups.
    results = to.scratch.take("fp16", rows * used * max(2 * width, x.width))
    multiply(0, routing.source.for_any(stacks[0]), used, results, 2 * width)
    multiply(1, routing.source.for_any(stacks[1]), used, results.at(width), 2 * width)
    multiply(2, _activate(to, x, results, routing), 1, results, x.width)
    batch = to.tiling.batch(1024, rows * x.width, 1 << 18)
    to.launch(
        "experts.add_choices",
        (blocks_of(rows * x.width, batch),),
        total=total.buffer,
        results=results,
        chosen=routing.chosen,
        count=x.rows.actual,
        HIDDEN=x.width,
        USED=used,
        BLOCK=batch,
    )


def _arriving(
    to: Recording, stack: Tensor, resident: Buffer | None
) -> Iterator[tuple[int, int, Buffer]]:
    """(first expert, how many, their matrices). Each run is on the GPU until the next is asked."""
    if resident:
        yield 0, stack.shape[0], resident
        return
    offload = to.has.offload
    assert offload
    most = blocks_of(stack.shape[0], blocks_of(stack.shape[0], offload.per_buffer(stack)))
    for first in range(0, stack.shape[0], most):
        run, turn = stack.data[first : first + most], to.streamed_pieces % len(offload.buffers)
        buffer = offload.buffers[turn]
        to.streamed_pieces += 1
        to.commands.append(Follow(f"read {turn}", "copy"))
        to.commands += copy_matrices(buffer, run, "copy")
        to.commands += Mark(f"filled {turn}", "copy"), Follow(f"filled {turn}", "compute")
        if stack.type in FLOAT_TYPES:
            yield first, len(run), buffer
            to.commands.append(Mark(f"read {turn}", "compute"))
        else:
            shape = len(run), *stack.shape[1:]
            to.commands.append(to.store.repack(stack.type, shape, buffer, offload.repacked))
            to.commands.append(Mark(f"read {turn}", "compute"))
            yield first, len(run), offload.repacked
