"""Records a mixture of experts, wherever its routed experts live."""

from typing import Any, NamedTuple

from pintpot.backends.gpu.commands import Buffer, HostCall, WaitFlag, WriteFlag
from pintpot.backends.gpu.executor.batch import MATVEC_ROWS
from pintpot.backends.gpu.executor.recording import ExpertPlaces, View
from pintpot.backends.gpu.sizes import cdiv
from pintpot.backends.gpu.vulkan.ops import matmul
from pintpot.backends.gpu.vulkan.ops.recording import GATED, Recording, Source, glu_constants
from pintpot.backends.gpu.vulkan.weights import matrix_constants
from pintpot.core.ops import Experts

_CHOICE_WORDS = 4  # see `route.comp`


class _Shared(NamedTuple):
    inner: Source
    share: View  # before its sigmoid


class _Routing(NamedTuple):
    experts: Experts
    where: ExpertPlaces
    source: Source
    logits: View
    choices: Buffer
    shared: _Shared | None

    def for_choosing(self, rec: Recording) -> dict[str, Any]:
        """What `routing.glsl` takes."""
        experts, scales = self.experts, self.experts.scales
        return {
            "logits": self.logits.buffer,
            "logits_stride": self.logits.stride,
            "choices": self.choices,
            "expert_scales": None if scales is None else rec.weights.floats(experts, scales),
            "x": self.source.x.buffer,
            "stride": self.source.x.stride,
            "count": self.logits.rows.actual,
            "gains": rec.gains(self.source),
            "EXPERTS": self.logits.width,
            "USED": experts.used,
            "SCALED": scales is not None,
            "WIDTH": self.source.x.width,
            **self.source.constants,
        }


def add_experts(
    rec: Recording, total: View, source: Source, experts: Experts, router_input: Source | None
) -> None:
    rows, shared, routed = total.rows, experts.shared, experts.routed
    where = rec.expert_places(experts, rows)
    dense = (
        [shared.block.gate, shared.block.up, experts.router, shared.gate]
        if shared
        else [experts.router]
    )
    operands = None
    if not rows.short:
        readers = [*dense, routed.gate, routed.up]
        operands = matmul.prepare(rec, source, readers, for_gemm=True)
    if router_input:
        assert not shared
        projected = matmul.project(rec, router_input, dense)
    else:
        projected = matmul.project(rec, source, dense, operands)
    key, most = (experts, MATVEC_ROWS) if rows.short else ("choices", rec.capacity.step_tokens)
    choices = rec.layout.indices(key, most * experts.used * _CHOICE_WORDS)
    own = None
    if shared:
        own = _Shared(Source(projected[0], GATED, projected[1], glu=shared.block.glu), projected[3])
    routing = _Routing(experts, where, source, projected[2 if shared else 0], choices, own)

    if where.offload or not rows.short:
        _route(rec, routing)
    by_host = where.by_host if rows.size else None
    if by_host:
        rec.commands.append(WriteFlag(by_host.flag(where.number, answered=False)))
    sums: dict[str, Any] = {}
    if operands:
        sums = _by_gemm(rec, routing, operands)
    else:
        _by_matvec(rec, total, routing)
    if by_host:
        answer = WaitFlag(by_host.flag(where.number, answered=True))
        rec.commands += HostCall(where.number, rows.per_output), answer
        sums |= {"from_host": True, "host_results": by_host.results}
    if sums:
        sizes = {"count": rows.actual, "width": total.width}
        rec.launch("add_choices", (rows.size,), total=total.buffer, **sizes, **sums)


def _route(rec: Recording, routing: _Routing) -> None:
    where, offload = routing.where, routing.where.offload
    rec.launch(
        "route",
        (routing.logits.rows.size,),
        places=where.places,
        staged_rows=offload and offload.rows,
        staged_choices=where.staged_choices,
        staged_shares=offload and offload.shares,
        staged_inputs=offload and offload.inputs,
        SENDS_INPUTS=where.by_host is not None,
        **routing.for_choosing(rec),
    )


def _by_matvec(rec: Recording, total: View, routing: _Routing) -> None:
    experts, where, weights, tokens = routing.experts, routing.where, rec.weights, total.rows.size
    (gate, up, down), used = experts.routed.matrices, experts.used * where.any_here
    height, width = gate.shape[1:]
    assert where.stacks
    inner = rec.scratch.take("fp32", tokens * used * height)
    tiles, biases = rec.row_tiles(experts.used * height, 4), weights.biases(gate, up)
    rec.launch(
        "experts_up",
        (cdiv(height, 8 * tiles), used, tokens),
        label=f"gate up {gate.type}",
        weight_bytes=tokens * used * sum(map(weights.stored_bytes, (gate, up))),
        inner=inner,
        gates=where.stacks[0],
        ups=where.stacks[1],
        gate_bytes=where.place_bytes[0],
        up_bytes=where.place_bytes[1],
        gate_scales=weights.scales(gate),
        up_scales=weights.scales(up),
        biases=biases,
        codebooks=weights.codebooks,
        HEIGHT=height,
        ROUTES=where.offload is None,
        BIASED=biases is not None,
        ROW_TILES=tiles,
        **routing.for_choosing(rec),
        **glu_constants(experts.routed.glu),
        **matrix_constants(gate, "GATE_{}"),
        **matrix_constants(up, "UP_{}"),
        **matmul.matvec_constants(1, width // 32, gate, up),
    )

    own: dict[str, Any] = {}
    matrices, groups, read = [down], used * height // 32, used * weights.stored_bytes(down)
    if experts.shared and routing.shared:
        (gates, _, ups, _, glu), matrix = routing.shared.inner, experts.shared.block.down
        matrices, groups = [down, matrix], max(groups, gates.width // 32)
        read += weights.stored_bytes(matrix)
        own = glu_constants(glu) | matrix_constants(matrix, "SHARED_{}")
        own |= {
            "shared_gates": gates.buffer,
            "shared_ups": ups and ups.buffer,
            "shared_share": routing.shared.share.buffer,
            "stride": gates.stride,
            "shared_down": weights.tensors(matrix),
            "shared_scales": weights.scales(matrix),
            "SHARED_WIDTH": gates.width,
        }
    tiles, biases = rec.row_tiles(width, 4), weights.biases(down)
    rec.launch(
        "experts_down",
        (cdiv(width, 8 * tiles), tokens if groups else 0),
        label=f"down {down.type}",
        weight_bytes=tokens * read,
        inner=inner,
        total=total.buffer,
        count=total.rows.actual,
        choices=routing.choices,
        downs=where.stacks[2],
        down_bytes=where.place_bytes[2],
        down_scales=weights.scales(down),
        biases=biases,
        codebooks=weights.codebooks,
        WIDTH=height,
        HEIGHT=width,
        USED=used,
        BIASED=biases is not None,
        ROW_TILES=tiles,
        **own,
        **matrix_constants(down, "DOWN_{}"),
        **matmul.matvec_constants(1, groups, *matrices),
    )


def _by_gemm(rec: Recording, routing: _Routing, operands: dict[str, Buffer]) -> dict[str, Any]:
    """Returns what `add_choices.comp` is to add."""
    experts, where, rows = routing.experts, routing.where, routing.logits.rows
    stacks, used, sums = experts.routed.matrices, experts.used, dict[str, Any]()
    if experts.shared and routing.shared:
        (shared,) = matmul.project(rec, routing.shared.inner, [experts.shared.block.down])
        sums = {"has_shared": True, "shared_results": shared.buffer}
        sums |= {"shared_share": routing.shared.share.buffer, "stride": routing.shared.share.stride}
    if not where.any_here:
        return sums
    (count, height, width), length = stacks[0].shape, 1 + rec.capacity.step_tokens
    lists = {"lists": rec.layout.indices("lists", count * length), "list_length": length}
    rec.launch(
        "group_by_expert", (count,), count=rows.actual, used=used, choices=routing.choices, **lists
    )

    def multiply(part: int, operand: Buffer, out: Buffer, stride: int) -> None:
        stack, gate_and_up = stacks[part], rec.weights.biases(*stacks[:2])
        biases = gate_and_up and gate_and_up.at(part * count * height)
        resident = where.stacks[part] if where.stacks else None
        for first, taken, weights in rec.streamed(stack, resident):
            matmul.gemm(
                rec, stack, rows, operand, out, stride, taken, used,
                weights=weights,
                places=where.places,
                place_bytes=where.place_bytes[part],
                first_expert=first,
                choices_per_row=used if part < 2 else 1,
                scales=rec.weights.scales(stack),
                biases=biases if part < 2 else rec.weights.biases(stack),
                **lists,
            )  # fmt: skip

    # The downs' results can overwrite the gates and ups.
    results = rec.scratch.take("fp32", rows.size * used * max(2 * height, width))
    gates = View(results, rows, height, 2 * height, rec.block)
    ups = gates._replace(buffer=results.at(height))
    multiply(0, operands[matmul.form_of(stacks[0])], gates.buffer, gates.stride)
    multiply(1, operands[matmul.form_of(stacks[1])], ups.buffer, ups.stride)
    inner = Source(gates, GATED, ups, glu=experts.routed.glu)
    (operand,) = matmul.prepare(rec, inner, stacks[2:], for_gemm=True, each=used).values()
    multiply(2, operand, results, width)
    return sums | {"used": used, "results": results, "choices": routing.choices}
