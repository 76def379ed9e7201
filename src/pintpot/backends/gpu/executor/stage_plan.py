"""Everything about one GPU's share of the model that can be known without the GPU."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import cast

from pintpot.backends.gpu.commands import Buffer, Command, Kernel, KernelLaunch
from pintpot.backends.gpu.executor.batch import (
    MATVEC_ROWS,
    StepShape,
    TableOffsets,
    largest_shapes,
    usual_shapes,
)
from pintpot.backends.gpu.executor.layout import MemoryLayout, MtpBuffers
from pintpot.backends.gpu.executor.mtp import MtpPass
from pintpot.backends.gpu.executor.platform import KernelSet, Platform, SamplingRecorder
from pintpot.backends.gpu.executor.sampling_pass import SamplingPass
from pintpot.backends.gpu.moe_offload.buffers import OffloadBuffers
from pintpot.backends.gpu.sizes import row_stride, slot_ring_length
from pintpot.backends.gpu.weights import UPLOAD_BYTES
from pintpot.core.ops import Attention, DeltaNet, Model, output_size
from pintpot.core.placement import Gpu, Placement, Usage
from pintpot.core.step import SHORT_SPAN, Capacity
from pintpot.core.trace import LayerTrace, trace_layers, trace_mtp
from pintpot.errors import ModelError, SettingsError


@dataclass(frozen=True)
class StagePlan:
    model: Model
    gpu: Gpu
    kernel_set: KernelSet
    layers: range
    distinct_layers: tuple[int, ...]  # one of each kind
    layout: MemoryLayout
    host_input: Buffer  # a step's tables, then its hidden states
    host_output: Buffer  # the logits, or the hidden states for the next GPU
    mtp: MtpPass | None  # on the last GPU, if the model has an MTP layer
    sampling: SamplingPass | None  # on the last GPU, if its kernels sample

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.model.mixers)

    @property
    def host_bytes(self) -> int:
        """Of pinned memory."""
        return self.layout.host.peak + UPLOAD_BYTES

    def record(self, shape: StepShape, layers: Iterable[int] | None = None) -> list[Command]:
        # Only a plan with `sampling` gets a shape that needs more than a `Recorder`.
        ops = cast(SamplingRecorder, self.kernel_set.recorder(self.layout, shape))
        sampling = self.sampling if shape.sampling and not shape.drafts else None
        if sampling:
            x = sampling.receive(ops, shape)
        else:
            x = ops.receive(self.host_input, self.model.hidden_size)
        if shape.drafts:
            assert self.mtp
            self.mtp.record(ops, shape, x)
            return ops.commands
        for layer in self.layers if layers is None else layers:
            x = self.model.advance(ops, x, layer)
        if sampling:
            sampling.send(ops, shape, self.model.finish(ops, x))
        else:
            ops.send(self.model.finish(ops, x) if self.is_last else x, self.host_output)
        return ops.commands

    def pass_shapes(self) -> list[StepShape]:
        return [shape for each in (self.mtp, self.sampling) if each for shape in each.shapes()]

    def kernels(self, shapes: Iterable[StepShape] | None = None) -> set[Kernel]:
        shapes = shapes or [*usual_shapes(self.layout.capacity), *self.pass_shapes()]
        commands: list[Command] = []
        for shape in shapes:  # in a short step, one launch can end a layer and begin the next
            is_short = shape.rows <= MATVEC_ROWS
            commands += self.record(shape, None if is_short else self.distinct_layers)
        launched = {command.kernel for command in commands if isinstance(command, KernelLaunch)}
        return launched | self.layout.weights.repack_kernels()

    def arena_bytes(self) -> dict[str, int]:
        """What is allocated on the GPU."""
        layout = self.layout
        return {
            "weights": layout.weights.arena.peak,
            "pages": layout.capacity.pages * layout.page_bytes,
            "slots": layout.capacity.slots * layout.slot_bytes,
            "scratch": max(layout.scratch.peak, UPLOAD_BYTES),
            "fixed": layout.fixed.peak,
            "cache": layout.offload.cache.peak if layout.offload else 0,
        }

    def boundaries(self) -> dict[str, list[int]]:
        """Offsets in an arena that nothing lies across. The cache's run on through the pages."""
        layout, offload = self.layout, self.layout.offload
        pages = [page * layout.page_bytes for page in range(layout.capacity.pages)]
        return {
            "weights": layout.weights.boundaries,
            "slots": [slot * layout.slot_bytes for slot in range(layout.capacity.slots)],
            "cache": offload.boundaries(pages) if offload else pages,
        }

    def usage(self) -> Usage:
        of = self.arena_bytes()
        scratch = of["scratch"] + of["fixed"]
        return Usage(of["weights"], of["pages"], of["slots"], scratch, of["cache"])


def plan_stages(
    model: Model, capacity: Capacity, placement: Placement, platform: Platform
) -> list[StagePlan]:
    """One for each share, with every arena at its final size."""
    traces, mtp_trace, depth = trace_layers(model), trace_mtp(model), len(model.mixers)
    counts = [share.layers for share in placement.shares]
    if not counts or min(counts) < 1 or sum(counts) > depth:
        raise SettingsError(f"GPUs cannot take {counts} of the model's {depth} layers.")
    plans, first = [], depth - sum(counts)
    for share in placement.shares:
        layers, kernels = range(first, first + share.layers), platform.kernel_set(share.gpu)
        first, is_last = layers.stop, layers.stop == depth
        _check_supported(model, [*traces, mtp_trace], kernels)
        layout = MemoryLayout(capacity, kernels.weight_store())
        for mixer in (model.mixers[layer] for layer in layers):
            _add_state(layout, mixer, kernels)
        mtp = _add_mtp(model, layout, kernels) if is_last else None
        in_ram = {
            layer: experts
            for layer in layers
            if layer < placement.cpu_moe_layers and (experts := traces[layer].experts)
        }
        if in_ram:
            arenas = layout.weights, layout.fixed, layout.host
            drafting = mtp_trace.experts if depth - 1 in in_ram else None
            lent = capacity.pages * share.lends_pages, layout.page_bytes
            layout.offload = OffloadBuffers(
                in_ram, share.expert_cache, capacity.step_tokens, *arenas, drafting, lent
            )

        shapes = largest_shapes(capacity)
        hidden = capacity.step_tokens * model.hidden_size
        logits = capacity.step_outputs * row_stride(output_size(model))
        tables = max(TableOffsets.of(shape, capacity).end for shape in shapes)
        inputs = layout.host.take("i32", tables + hidden)
        outputs = layout.host.take("fp32", logits if is_last else hidden)
        kinds = {(traces[layer].kind, layer in in_ram): layer for layer in layers}
        distinct = tuple(sorted(kinds.values()))
        samples = is_last and kernels.samples and not model.pooling
        # Where RAM is the GPU's memory, a second copy of the embeddings would cost context.
        overlaps = share.layers == depth and not share.gpu.unified
        sampling = SamplingPass(model, layout, inputs, overlaps) if samples else None
        plan = StagePlan(
            model, share.gpu, kernels, layers, distinct, layout, inputs, outputs, mtp, sampling
        )
        plan.record(StepShape(1, 1, 1, 2, 0))  # places every weight
        for shape in [*shapes, *plan.pass_shapes()]:
            plan.record(shape, distinct)
        plans.append(plan)
    return plans


def _check_supported(model: Model, traces: list[LayerTrace], kernels: KernelSet) -> None:
    problems = [kernels.unsupported(part) for trace in traces for part in trace.parts]
    if model.mtp and slot_ring_length(model) <= SHORT_SPAN:
        problems.append("its convolution has only one tap")
    if problem := next(filter(None, problems), None):
        raise ModelError(f"The GPU kernels cannot run this model: {problem}. Use --device cpu.")


def _add_state(layout: MemoryLayout, mixer: Attention | DeltaNet, kernels: KernelSet) -> None:
    if isinstance(mixer, Attention) and mixer.window:
        layout.state[mixer] = Buffer("slots", layout.slot_bytes, "u8")
        layout.slot_bytes += mixer.ring_pages * kernels.page_bytes(mixer, layout.capacity)
    elif isinstance(mixer, Attention):
        layout.state[mixer] = Buffer("pages", layout.page_bytes, "u8")
        layout.page_bytes += kernels.page_bytes(mixer, layout.capacity)
    else:
        layout.state[mixer] = Buffer("slots", layout.slot_bytes, "fp32")
        layout.slot_bytes += kernels.slot_bytes(mixer)


def _add_mtp(model: Model, layout: MemoryLayout, kernels: KernelSet) -> MtpPass | None:
    """Its parts of a page and of a slot come after the model's own."""
    if not model.mtp:
        return None
    _add_state(layout, model.mtp.attention, kernels)
    embedded = layout.host.take("fp32", layout.capacity.step_tokens * model.hidden_size)
    rings = Buffer("slots", layout.slot_bytes, "fp32")
    layout.mtp = MtpBuffers(rings, slot_ring_length(model), embedded)
    layout.slot_bytes += 4 * layout.mtp.length * model.hidden_size
    return MtpPass(model.mtp, layout, kernels)
