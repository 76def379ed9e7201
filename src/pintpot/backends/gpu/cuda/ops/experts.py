"""Records a mixture of experts, wherever its routed experts live."""

from collections.abc import Iterator
from dataclasses import dataclass

from pintpot.backends.gpu.commands import (
    Buffer,
    HostCall,
    RecordEvent,
    WaitEvent,
    WaitFlag,
    WriteFlag,
)
from pintpot.backends.gpu.cuda.ops import matmul
from pintpot.backends.gpu.cuda.ops.recording import MatmulInput, Recording, View
from pintpot.backends.gpu.cuda.weight_layout import FLOAT_TYPES, scale_block
from pintpot.backends.gpu.executor.batch import MATVEC_ROWS
from pintpot.backends.gpu.moe_offload.buffers import HOST_ROWS, OffloadBuffers
from pintpot.backends.gpu.sizes import cdiv, power_of_two
from pintpot.backends.gpu.weights import copy_matrices
from pintpot.core.ops import Experts
from pintpot.core.tensor import Tensor


@dataclass(frozen=True)
class _Routing:
    experts: Experts
    places: Buffer  # of each expert in the stacks
    stacks: tuple[Buffer, ...] | None  # gates, ups and downs; None if they are streamed
    scales: tuple[Buffer, ...]  # likewise, but always here
    place_bytes: tuple[int, ...]  # from one place to the next, in each stack
    source: MatmulInput
    chosen: Buffer
    numbers: Buffer  # of the chosen experts
    shares: Buffer
    shared_inner: View | None


def add_experts(rec: Recording, total: View, x: View, experts: Experts) -> None:
    offload = rec.layout.offload_of(experts)
    number = offload.numbers[experts] if offload else 0
    by_host = offload if x.rows.size <= HOST_ROWS else None
    places, stacks, any_here = rec.weights.identity, None, True
    place_bytes = tuple(map(rec.weights.stored_bytes, experts.routed.matrices))
    if by_host:
        pool = by_host.pool_of[number]
        places = by_host.places.at(number * by_host.experts)
        stacks, place_bytes, any_here = pool.stacks, pool.place_bytes, pool.size > 0
    elif not offload:
        stacks = tuple(rec.weights.tensors(stack) for stack in experts.routed.matrices)
    shared = experts.shared
    most = MATVEC_ROWS if x.rows.short else rec.capacity.step_tokens
    key = experts if x.rows.short else "chosen"
    chosen = rec.layout.indices(key, most * experts.used)
    routing = _Routing(
        experts,
        places,
        stacks,
        tuple(rec.weights.scales(stack) for stack in experts.routed.matrices),
        place_bytes,
        MatmulInput(rec, x),
        chosen,
        numbers=rec.layout.indices((key, "numbers"), most * experts.used) if offload else chosen,
        shares=rec.scratch.take("fp32", x.rows.room * experts.used),
        shared_inner=rec.operand(x.rows, shared.block.gate.shape[0]) if shared else None,
    )
    _route(rec, x, routing, offload, staged_inputs=by_host is not None)
    if not x.rows.size:
        return
    if by_host:
        rec.commands.append(WriteFlag(by_host.flag(number, answered=False)))

    if x.rows.short and any_here:
        _add_by_matvec(rec, total, x, routing)
    else:
        if shared and routing.shared_inner:
            inner = MatmulInput(rec, routing.shared_inner)
            matmul.multiply(rec, inner, [shared.block.down], total, add=True)
        if any_here:
            _add_by_gemm(rec, total, x, routing)

    if by_host:
        rec.commands += HostCall(number, x.rows.per_output), WaitFlag(by_host.flag(number, True))
        size = x.rows.size * x.width
        buffers = {"total": total.buffer, "results": by_host.results}
        rec.elementwise("operands.add_from_host", size, 512, count=size, **buffers)


def _route(
    rec: Recording, x: View, routing: _Routing, offload: OffloadBuffers | None, staged_inputs: bool
) -> None:
    experts, shared = routing.experts, routing.experts.shared
    matrices = [experts.router]
    if shared:
        matrices = [shared.block.gate, shared.block.up, experts.router, shared.gate]
    projected, *_ = matmul.project(rec, routing.source, matrices)
    unused, choices = routing.shares, routing.chosen
    if offload:
        choices = offload.choices.at(offload.numbers[experts] * offload.rows * offload.used)
    batch = rec.tiling.batch(1, x.rows.size, 256)
    rec.launch(
        "experts.route",
        (cdiv(x.rows.size, batch), 3 if staged_inputs else 2 if shared else 1),
        warps=1,
        projected=projected.buffer,
        places=routing.places,
        count=x.rows.actual,
        chosen=routing.chosen,
        numbers=routing.numbers,
        shares=routing.shares,
        shared_inner=routing.shared_inner.buffer if routing.shared_inner else unused,
        x=x.buffer,
        staged_choices=choices,
        staged_shares=offload.shares if offload else unused,
        staged_inputs=offload.inputs if offload else unused,
        staged_rows=offload.rows if offload else 0,
        STRIDE=projected.stride,
        EXPERTS=experts.router.shape[0],
        USED=experts.used,
        SHARED=projected.width if shared else 0,
        HIDDEN=x.width,
        ROWS=batch,
        SHORT=x.rows.short,
        OFFLOADED=offload is not None,
    )


def _activate(rec: Recording, x: View, both: Buffer, routing: _Routing) -> View:
    """`both` has each choice's gates, then its ups. The result is in the downs' basis."""
    width = routing.experts.routed.gate.shape[1]
    gate = View(both, x.rows, width, 2 * width, rec.block)
    up = gate._replace(buffer=both.at(width))
    inner = matmul.swiglu(rec, gate, up, routing.experts.used, routing.shares)
    return MatmulInput(rec, inner, routing.experts.used).for_any(routing.experts.routed.down)


def _add_by_matvec(rec: Recording, total: View, x: View, routing: _Routing) -> None:
    assert routing.stacks
    experts, tiling, used, tokens = routing.experts, rec.tiling, routing.experts.used, x.rows.size
    gate, up, down = experts.routed.matrices
    shared = [experts.shared.block.down] if experts.shared else []
    both = rec.scratch.take("fp32", tokens * used * 2 * gate.shape[1])
    warps = tiling.warps_across(x.width)
    parts = [tiling.part(x, warps, 1, routing.place_bytes[i]) for i, x in enumerate((gate, up))]
    parts += [tiling.part(each, warps) for each in shared]
    light = all(
        kind not in FLOAT_TYPES and width <= 256 * tiles for kind, _, width, _, tiles, *_ in parts
    )
    shared_down = shared_scales = shared_inner = both  # not read
    if routing.shared_inner:
        shared_down, shared_scales = rec.weights.tensors(*shared), rec.weights.scales(*shared)
        shared_inner = MatmulInput(rec, routing.shared_inner).for_any(*shared).buffer
    routed_bytes = tokens * used * sum(map(rec.weights.stored_bytes, (gate, up)))
    rec.launch(
        "experts.gate_up_proj",
        (max(cdiv(part[1], part[3]) for part in parts), 2 * used + len(shared), tokens),
        warps=warps,
        registers=64 if light else 128,  # left alone, the assembler aims lower and spills
        label=f"gate up {gate.type}",
        weight_bytes=routed_bytes + sum(map(rec.weights.stored_bytes, shared)),
        gates=routing.stacks[0],
        ups=routing.stacks[1],
        shared_down=shared_down,
        codebooks=rec.weights.codebooks,
        gate_scales=routing.scales[0],
        up_scales=routing.scales[1],
        shared_scales=shared_scales,
        gate_x=routing.source.for_any(gate).buffer,
        up_x=routing.source.for_any(up).buffer,
        shared_inner=shared_inner,
        chosen=routing.chosen,
        numbers=routing.numbers,
        out=both,
        total=total.buffer,
        GATE=parts[0],
        UP=parts[1],
        SHARED_DOWN=parts[2] if shared else None,
        USED=used,
    )
    inner = _activate(rec, x, both, routing)
    warps = tiling.warps_across(inner.width, used)
    part = tiling.part(down, warps, used, routing.place_bytes[2])
    rec.launch(
        "experts.down_proj",
        (cdiv(x.width, part[3]), tokens),
        warps=warps,
        label=f"down {down.type}",
        weight_bytes=tokens * used * rec.weights.stored_bytes(down),
        downs=routing.stacks[2],
        codebooks=rec.weights.codebooks,
        scales=routing.scales[2],
        inner=inner.buffer,
        chosen=routing.chosen,
        numbers=routing.numbers,
        total=total.buffer,
        DOWN=part,
        USED=used,
    )


def _add_by_gemm(rec: Recording, total: View, x: View, routing: _Routing) -> None:
    stacks, used, rows = routing.experts.routed.matrices, routing.experts.used, x.rows.size
    count, width = stacks[0].shape[:2]
    counts = rec.layout.indices("counts", count)
    members = rec.layout.indices("members", count * rec.capacity.step_tokens)
    rec.launch(
        "experts.group_by_expert",
        (count,),
        chosen=routing.chosen,
        places=routing.places,
        count=x.rows.actual,
        counts=counts,
        members=members,
        max_members=rows,
        USED=used,
        BLOCK=2048,
    )

    def multiply(part: int, source: View, choices_per_row: int, out: Buffer, stride: int) -> None:
        stack, height = stacks[part], stacks[part].shape[1]
        # Half as many again as the mean, so that most experts need one block of members.
        tile = rec.tiling.gemm_tile(stack.type, height, cdiv(3 * rows * used, 2 * count), count)
        resident = routing.stacks[part] if routing.stacks else None
        for first, taken, weights in _streamed(rec, stack, resident):
            blocks = min(rows * used // tile.m + taken, taken * cdiv(rows, tile.m))
            rec.launch(
                "gemm.grouped_gemm",
                (cdiv(height, tile.n), blocks),
                warps=tile.warps,
                stages=tile.stages,
                label=f"grouped gemm {stack.type} {height} x {stack.shape[2]}",
                weight_bytes=min(taken, rows * used) * rec.weights.stored_bytes(stack),
                weights=weights,
                codebooks=rec.weights.codebooks,
                scales=routing.scales[part],
                x=source.buffer,
                out=out,
                places=routing.places,
                counts=counts,
                members=members,
                first_expert=first,
                experts=taken,
                max_members=rows,
                choices_per_row=choices_per_row,
                height=height,
                width=stack.shape[2],
                stride=stride,
                place_stride=routing.place_bytes[part],
                TYPE=stack.type,
                BLOCK=scale_block(stack),
                EXPERTS=power_of_two(count),
                TOKENS=tile.m,
                ROWS=tile.n,
                STEP=rec.tiling.gemm_step(stack.type, stack.shape[2], scale_block(stack)[1]),
            )

    # The downs' results can overwrite the gates and ups.
    results = rec.scratch.take("fp16", rows * used * max(2 * width, x.width))
    multiply(0, routing.source.for_any(stacks[0]), used, results, 2 * width)
    multiply(1, routing.source.for_any(stacks[1]), used, results.at(width), 2 * width)
    multiply(2, _activate(rec, x, results, routing), 1, results, x.width)
    rec.elementwise(
        "experts.add_choices",
        rows * x.width,
        1024,
        total=total.buffer,
        results=results,
        chosen=routing.chosen,
        count=x.rows.actual,
        HIDDEN=x.width,
        USED=used,
    )


def _streamed(
    rec: Recording, stack: Tensor, resident: Buffer | None
) -> Iterator[tuple[int, int, Buffer]]:
    """(first expert, how many, their matrices). Each run stays until the next is asked for."""
    if resident:
        yield 0, stack.shape[0], resident
        return
    offload = rec.layout.offload
    assert offload
    most = cdiv(stack.shape[0], cdiv(stack.shape[0], offload.per_buffer(stack)))
    for first in range(0, stack.shape[0], most):
        run, index = stack.data[first : first + most], rec.streamed_pieces % len(offload.buffers)
        buffer, read, filled = offload.buffers[index], f"read {index}", f"filled {index}"
        rec.streamed_pieces += 1
        rec.commands.append(WaitEvent(read, "copy"))
        rec.commands += copy_matrices(buffer, run, "copy")
        rec.commands += RecordEvent(filled, "copy"), WaitEvent(filled, "compute")
        if stack.type in FLOAT_TYPES:
            yield first, len(run), buffer
            rec.commands.append(RecordEvent(read, "compute"))
        else:
            shape = len(run), *stack.shape[1:]
            rec.commands.append(rec.weights.repack(stack.type, shape, buffer, offload.repacked))
            rec.commands.append(RecordEvent(read, "compute"))
            yield first, len(run), offload.repacked
