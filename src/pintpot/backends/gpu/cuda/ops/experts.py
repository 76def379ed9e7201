"""Records a mixture of experts, wherever its routed experts live."""

from dataclasses import dataclass

from pintpot.backends.gpu.commands import (
    Buffer,
    HostCall,
    WaitFlag,
    WriteFlag,
)
from pintpot.backends.gpu.cuda.ops import matmul
from pintpot.backends.gpu.cuda.ops.recording import MatmulInput, Recording
from pintpot.backends.gpu.executor.batch import MATVEC_ROWS
from pintpot.backends.gpu.executor.recording import ExpertPlaces, View
from pintpot.backends.gpu.sizes import cdiv, power_of_two
from pintpot.backends.gpu.weight_layout import scale_block
from pintpot.core.ops import Experts


@dataclass(frozen=True)
class _Routing:
    experts: Experts
    where: ExpertPlaces
    scales: tuple[Buffer, ...]  # of each stack, and always here
    source: MatmulInput
    chosen: Buffer
    numbers: Buffer  # of the chosen experts
    shares: Buffer
    shared_inner: View | None


def add_experts(
    rec: Recording, total: View, x: View, experts: Experts, router_input: View | None
) -> None:
    where, shared = rec.expert_places(experts, x.rows), experts.shared
    offload, by_host, number, any_here = where.offload, where.by_host, where.number, where.any_here
    most = MATVEC_ROWS if x.rows.short else rec.capacity.step_tokens
    key = experts if x.rows.short else "chosen"
    chosen = rec.layout.indices(key, most * experts.used)
    routing = _Routing(
        experts,
        where,
        tuple(rec.weights.scales(stack) for stack in experts.routed.matrices),
        MatmulInput(rec, x),
        chosen,
        numbers=rec.layout.indices((key, "numbers"), most * experts.used) if offload else chosen,
        shares=rec.scratch.take("fp32", x.rows.room * experts.used),
        shared_inner=rec.operand(x.rows, shared.block.gate.shape[0]) if shared else None,
    )
    _route(rec, x, routing, router_input)
    if not x.rows.size:
        return
    if by_host:
        rec.commands.append(WriteFlag(by_host.flag(number, answered=False)))

    inner = routing.shared_inner and MatmulInput(rec, routing.shared_inner)
    results = None
    if x.rows.short and any_here:
        results = _by_matvec(rec, total, x, routing, inner)
    else:
        if shared and inner:
            matmul.multiply(rec, inner, [shared.block.down], total, add=True)
        if any_here:
            results = _by_gemm(rec, x, routing)

    if by_host:
        rec.commands += HostCall(number, x.rows.per_output), WaitFlag(by_host.flag(number, True))
    biases = rec.weights.biases(experts.routed.down)
    rec.elementwise(
        "experts.add_choices",
        x.rows,
        x.width,
        total=total.buffer,
        results=results or total.buffer,
        from_host=by_host.results if by_host else total.buffer,
        chosen=chosen,
        numbers=routing.numbers,
        shares=routing.shares,
        biases=biases or total.buffer,
        count=x.rows.actual,
        BIASED=biases is not None,
        HIDDEN=x.width,
        USED=experts.used if results else 0,
        FROM_HOST=by_host is not None,
    )


def _route(rec: Recording, x: View, routing: _Routing, router_input: View | None) -> None:
    experts, shared, offload = routing.experts, routing.experts.shared, routing.where.offload
    assert not (shared and router_input), "the shared expert's gate and up go with the router"
    matrices, scales = [experts.router], experts.scales
    source = MatmulInput(rec, router_input) if router_input else routing.source
    if shared:
        matrices = [shared.block.gate, shared.block.up, experts.router, shared.gate]
    projected, *_ = matmul.project(rec, source, matrices)
    unused, choices = routing.shares, routing.where.staged_choices or routing.chosen
    batch = rec.tiling.batch(4, x.rows.size, 256)  # a row for each warp
    jobs = 3 if routing.where.by_host else 2 if shared else 1
    rec.part(
        "experts.route",
        cdiv(x.rows.size, batch) * jobs,
        small=x.rows.short,
        projected=projected.buffer,
        places=routing.where.places,
        scales=unused if scales is None else rec.weights.floats(experts, scales),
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
        LANES=rec.tiling.batch(32, experts.router.shape[0]),
        JOBS=jobs,
        GLU=matmul.glu_constants(shared.block.glu) if shared else 0,
        SCALED=scales is not None,
        SHORT=x.rows.short,
        OFFLOADED=offload is not None,
    )


def _activate(rec: Recording, x: View, both: Buffer, routing: _Routing) -> View:
    """`both` has each choice's gates, then its ups. The result is in the downs' basis."""
    block, width = routing.experts.routed, routing.experts.routed.gate.shape[1]
    choices = matmul.Choices(routing.experts.used, routing.shares, routing.numbers, block)
    gate = View(both, x.rows, width, 2 * width, rec.block)
    up = gate._replace(buffer=both.at(width))
    inner = matmul.glu(rec, gate, up, block.glu, choices)
    return MatmulInput(rec, inner, choices.each).for_any(block.down)


def _by_matvec(
    rec: Recording, total: View, x: View, routing: _Routing, shared_inner: MatmulInput | None
) -> Buffer:
    """Each choice's result. The shared expert's is added to `total` meanwhile."""
    assert routing.where.stacks
    experts, tiling, stacks = routing.experts, rec.tiling, routing.where.stacks
    gate, up, _ = experts.routed.matrices
    choices, width, is_linked = x.rows.size * experts.used, gate.shape[1], x.rows.size > 1
    count = gate.shape[0]
    distinct = count * (1 - (1 - experts.used / count) ** x.rows.size)  # if routing is even
    room = MATVEC_ROWS * experts.used  # taken even for one row, whose step sizes the arenas
    heads, links = (rec.layout.indices((experts, each), room) for each in ("heads", "links"))
    if not is_linked:
        heads = links = routing.chosen
    else:
        batch = tiling.batch(8, choices)
        rec.part(
            "experts.link_choices",
            cdiv(choices, batch),
            small=True,
            chosen=routing.chosen,
            count=x.rows.actual,
            heads=heads,
            links=links,
            size=choices,
            USED=experts.used,
            OWN=batch,
            ALL=power_of_two(x.rows.room * experts.used),
        )

    def multiply(index: int, source: View, out: Buffer, stride: int, beside: bool) -> None:
        stack = experts.routed.matrices[index]
        warps = tiling.warps_across(source.width)
        part = tiling.part(stack, warps)
        rec.part(
            "experts.expert_matvec",
            choices * cdiv(part[1], part[3]),
            beside=beside,
            warps=warps,
            registers=128 if stack.type == "IQ2_S" else None,
            label=f"experts {stack.type} {stack.shape[1]} x {stack.shape[2]}",
            weight_bytes=round(distinct) * rec.weights.stored_bytes(stack),
            stack=stacks[index],
            codebooks=rec.weights.codebooks,
            scales=routing.scales[index],
            x=source.buffer,
            heads=heads,
            links=links,
            numbers=routing.numbers,
            out=out,
            place_stride=routing.where.place_bytes[index],
            PART=part,
            SCALES=stack.scales.values[0].size if stack.scales else 0,
            EACH=1 if index == 2 else experts.used,
            STRIDE=stride,
            LINKED=is_linked,
            ROUTED=index == 2,
        )

    # Any rotations come first, so that the three products can share a launch.
    sources = routing.source.for_any(gate), routing.source.for_any(up)
    if experts.shared and shared_inner:
        downs = [experts.shared.block.down]
        matmul.matvec(rec, shared_inner, downs, total, True, tiling.warps_across(x.width))
    both = rec.scratch.take("fp32", choices * 2 * width)
    multiply(0, sources[0], both, 2 * width, beside=shared_inner is not None)
    multiply(1, sources[1], both.at(width), 2 * width, beside=True)
    results = rec.scratch.take("fp32", choices * x.width)
    multiply(2, _activate(rec, x, both, routing), results, x.width, beside=False)
    return results


def _by_gemm(rec: Recording, x: View, routing: _Routing) -> Buffer:
    """Each choice's result."""
    stacks, used, rows = routing.experts.routed.matrices, routing.experts.used, x.rows.size
    count, width = stacks[0].shape[:2]
    counts = rec.layout.indices("counts", count)
    members = rec.layout.indices("members", count * rec.capacity.step_tokens)
    rec.launch(
        "experts.group_by_expert",
        (count,),
        chosen=routing.chosen,
        places=routing.where.places,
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
        resident = routing.where.stacks[part] if routing.where.stacks else None
        for first, taken, weights in rec.streamed(stack, resident):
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
                places=routing.where.places,
                counts=counts,
                members=members,
                first_expert=first,
                experts=taken,
                max_members=rows,
                choices_per_row=choices_per_row,
                height=height,
                width=stack.shape[2],
                stride=stride,
                place_stride=routing.where.place_bytes[part],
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
    return results
