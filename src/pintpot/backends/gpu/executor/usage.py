"""A dry run of the allocation, for the planner."""

from dataclasses import replace

from pintpot.backends.cpu import CpuStage
from pintpot.backends.cpu.host_experts import HostExperts
from pintpot.backends.gpu.executor.platform import Platform
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.core.ops import Model
from pintpot.core.placement import Placement, Usage
from pintpot.core.step import Capacity
from pintpot.core.tensor import Tensor, size_of
from pintpot.core.trace import LayerTrace, trace_layers, trace_mtp


def measure(
    model: Model, capacity: Capacity, placement: Placement, platform: Platform, threads: int
) -> tuple[Usage, ...]:
    """What `GpuBackend` would hold in RAM, then on each GPU, by the allocator's own arithmetic."""
    plans = plan_stages(model, capacity, placement, platform)
    first = CpuStage.measure(model, capacity, threads, plans[0].layers.start)
    scratch = first.scratch_bytes + sum(each.host_bytes for each in plans)
    scratch += plans[-1].sampling.table_bytes if plans[-1].sampling else 0
    for offload in filter(None, (each.layout.offload for each in plans)):
        blocks = [experts.routed for experts in offload.layers]
        scratch += HostExperts.scratch_bytes(blocks, offload.used, offload.rows, threads)
    weights = size_of(_weights_in_ram(model, placement))
    ram = replace(first.usage(capacity, weights), scratch=scratch)
    return ram, *(each.usage() for each in plans)


def _weights_in_ram(model: Model, placement: Placement) -> list[Tensor]:
    embedding, layers = LayerTrace(), trace_layers(model)
    model.begin(embedding)
    first = len(layers) - sum(share.layers for share in placement.shares)
    tensors = [tensor for trace in (embedding, *layers[:first]) for tensor in trace.tensors]
    for trace in layers[first : placement.cpu_moe_layers]:
        tensors += trace.routed
    if model.mtp:
        tensors += [] if model.mtp.embedding.name == tensors[0].name else [model.mtp.embedding]
        if placement.cpu_moe_layers >= len(layers):
            tensors += trace_mtp(model).routed
    return tensors
