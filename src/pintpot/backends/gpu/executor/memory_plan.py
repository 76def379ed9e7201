"""Everything about one GPU's share of the model that can be known without the GPU."""

from collections.abc import Iterable
from dataclasses import dataclass

from pintpot.backends.gpu.cuda.record import CudaRecorder, Recording, Resources
from pintpot.backends.gpu.cuda.record.recording import MtpCarry
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.executor import sizes
from pintpot.backends.gpu.executor.batch import StepShape, Tables, largest_shapes, usual_shapes
from pintpot.backends.gpu.executor.commands import Buffer, Command, Copy, Kernel, KernelLaunch
from pintpot.backends.gpu.executor.mtp import MtpPass
from pintpot.backends.gpu.executor.survey import slot_ring_length, survey, survey_drafter
from pintpot.backends.gpu.executor.weights import UPLOAD_BYTES
from pintpot.backends.gpu.moe_offload.buffers import Offload
from pintpot.core.ops import Attention, Model
from pintpot.core.placement import Placement, Usage
from pintpot.core.step import Capacity
from pintpot.errors import SettingsError


@dataclass(frozen=True)
class Blueprint:
    model: Model
    layers: range
    distinct_layers: tuple[int, ...]  # one of each kind
    resources: Resources
    inbox: Buffer  # on the host: a step's tables, then its rows of the residual stream
    outbox: Buffer  # on the host: the logits, or the stream for the next GPU
    drafts: MtpPass | None = None  # on the last GPU, if the model has an MTP layer

    @property
    def is_last(self) -> bool:
        return self.layers.stop == len(self.model.mixers)

    @property
    def host_bytes(self) -> int:
        """Of pinned memory."""
        return self.resources.host.peak + UPLOAD_BYTES

    def record(self, shape: StepShape, layers: Iterable[int] | None = None) -> list[Command]:
        recording = Recording(self.resources, shape)
        ops = CudaRecorder(recording)
        x = ops.receive(self.inbox, self.model.hidden_size)
        if shape.drafts:
            assert self.drafts
            self.drafts.record(recording, ops, x)
            return recording.commands
        for layer in self.layers if layers is None else layers:
            x = self.model.advance(ops, x, layer)
        if self.is_last:
            x = self.model.finish(ops, x)
        if x.rows.size:
            recording.commands.append(Copy(self.outbox, x.buffer, 4 * x.rows.size * x.stride))
        return recording.commands

    def kernels(self, shapes: Iterable[StepShape] | None = None) -> set[Kernel]:
        drafts = self.drafts.shapes() if self.drafts else []
        shapes = shapes or [*usual_shapes(self.resources.capacity), *drafts]
        commands = [each for shape in shapes for each in self.record(shape, self.distinct_layers)]
        commands.append(self.resources.store.any_repack())
        return {command.kernel for command in commands if isinstance(command, KernelLaunch)}

    def arena_bytes(self) -> dict[str, int]:
        """What is allocated on the GPU."""
        has = self.resources
        return {
            "weights": has.store.arena.peak,
            "pages": has.capacity.pages * has.page_bytes,
            "slots": has.capacity.slots * has.slot_bytes,
            "scratch": max(has.scratch.peak, UPLOAD_BYTES),
            "fixed": has.fixed.peak,
            "cache": has.offload.cache.peak if has.offload else 0,
        }

    def usage(self) -> Usage:
        of = self.arena_bytes()
        scratch = of["scratch"] + of["fixed"]
        return Usage(of["weights"], of["pages"], of["slots"], scratch, of["cache"])


def draw(
    model: Model, capacity: Capacity, placement: Placement, tilings: Iterable[Tiling]
) -> list[Blueprint]:
    """One for each share, with every arena at its final size."""
    surveys, drafter, depth = survey(model), survey_drafter(model), len(model.mixers)
    counts = [share.layers for share in placement.shares]
    if not counts or min(counts) < 1 or sum(counts) > depth:
        raise SettingsError(f"GPUs cannot take {counts} of the model's {depth} layers.")
    blueprints, first = [], depth - sum(counts)
    for share, tiling in zip(placement.shares, tilings, strict=True):
        layers = range(first, first + share.layers)
        first = layers.stop
        has = Resources(capacity, tiling)
        for mixer in (model.mixers[layer] for layer in layers):
            if isinstance(mixer, Attention):
                has.state[mixer] = Buffer("pages", has.page_bytes, "u8")
                has.page_bytes += sizes.page_bytes(mixer, capacity)
            else:
                has.state[mixer] = Buffer("slots", has.slot_bytes, "fp32")
                has.slot_bytes += sizes.slot_bytes(mixer)
        drafts = _add_mtp(model, has) if layers.stop == depth else None
        in_ram = {
            layer: experts
            for layer in layers
            if layer < placement.cpu_moe_layers and (experts := surveys[layer].experts)
        }
        if in_ram:
            arenas = has.store, has.fixed, has.host
            drafting = drafter.experts if depth - 1 in in_ram else None
            has.offload = Offload(
                in_ram, share.expert_cache, capacity.step_tokens, *arenas, drafting
            )

        shapes = largest_shapes(capacity)
        stream = capacity.step_tokens * model.hidden_size
        logits = capacity.step_outputs * sizes.row_stride(model.vocab_size)
        inbox = has.host.take("i32", max(Tables.of(s, capacity).end for s in shapes) + stream)
        outbox = has.host.take("fp32", logits if layers.stop == depth else stream)
        kinds = {(surveys[layer].kind, layer in in_ram): layer for layer in layers}
        distinct = tuple(sorted(kinds.values()))
        blueprint = Blueprint(model, layers, distinct, has, inbox, outbox, drafts)
        blueprint.record(StepShape(1, 1, 1, 2, 0))  # places every weight
        for shape in [*shapes, *(drafts.shapes() if drafts else [])]:
            blueprint.record(shape, blueprint.distinct_layers)
        blueprints.append(blueprint)
    return blueprints


def _add_mtp(model: Model, has: Resources) -> MtpPass | None:
    """Its parts of a page and of a slot come after the model's own."""
    if not model.mtp:
        return None
    has.state[model.mtp.attention] = Buffer("pages", has.page_bytes, "u8")
    has.page_bytes += sizes.page_bytes(model.mtp.attention, has.capacity)
    embedded = has.host.take("fp32", has.capacity.step_tokens * model.hidden_size)
    has.carry = MtpCarry(Buffer("slots", has.slot_bytes, "fp32"), slot_ring_length(model), embedded)
    has.slot_bytes += 4 * has.carry.length * model.hidden_size
    return MtpPass(model.mtp, has)
