"""A dry run of the allocation, for the planner."""

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.cpu import FirstLayers
from pintpot.backends.cpu.host_experts import HostExperts
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.executor.memory_plan import draw
from pintpot.backends.gpu.executor.survey import LayerSurvey, survey, survey_drafter
from pintpot.core.ops import Model
from pintpot.core.placement import Placement, Usage
from pintpot.core.step import Capacity


def measure(
    model: Model, capacity: Capacity, placement: Placement, threads: int
) -> tuple[Usage, ...]:
    """What `GpuBackend` would hold in RAM, then on each GPU, by the allocator's own arithmetic."""
    tilings = [Tiling.of(share.gpu) for share in placement.shares]
    blueprints = draw(model, capacity, placement, tilings)
    first = FirstLayers.measure(model, capacity, threads, blueprints[0].layers.start)
    scratch = first.scratch_bytes + sum(each.host_bytes for each in blueprints)
    for offload in filter(None, (each.resources.offload for each in blueprints)):
        blocks = [experts.routed for experts in offload.layers]
        scratch += HostExperts.scratch_bytes(blocks, offload.used, offload.rows, threads)
    weights = sum(data.nbytes for data in _weights_in_ram(model, placement))
    ram = Usage(
        weights, capacity.pages * first.page_bytes, capacity.slots * first.slot_bytes, scratch
    )
    return ram, *(each.usage() for each in blueprints)


def _weights_in_ram(model: Model, placement: Placement) -> list[NDArray[np.uint8]]:
    embedding, layers = LayerSurvey(), survey(model)
    model.begin(embedding)
    first = len(layers) - sum(share.layers for share in placement.shares)
    tensors = [tensor for notes in (embedding, *layers[:first]) for tensor in notes.tensors]
    for notes in layers[first : placement.cpu_moe_layers]:
        tensors += notes.experts.routed.matrices if notes.experts else ()
    if model.mtp:
        tensors += [] if model.mtp.embedding.name == tensors[0].name else [model.mtp.embedding]
        if (experts := survey_drafter(model).experts) and placement.cpu_moe_layers >= len(layers):
            tensors += experts.routed.matrices
    return [tensor.data for tensor in tensors]
