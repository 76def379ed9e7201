"""Times the host's work for the expert cache in decode, and counts its calls to the driver.

The cache's real code runs at Qwen3.6's sizes, as planned for an 8 GB card, with made-up routing.
"""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu.null_device import Cost, NullDevice
from benchmarks.routing.small_card import plan_card
from pintpot.backends.gpu import CUDA
from pintpot.backends.gpu.device import Device
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.moe_offload.ram_experts import RamExperts
from pintpot.core.step import Span
from pintpot.plan.search.routing import SKEW

WARM_UP = 128  # tokens, in which the cache finds the favourites


class Bookkeeping(NamedTuple):
    on_path: Cost  # before the step is queued, with the GPU idle
    overlapped: Cost  # after the last layer's experts, while the GPU computes the head
    hit_rate: float


def measure(depth: int = 8192, tokens: int = 1024) -> Bookkeeping:
    """Of so many tokens, after a context of `depth`."""
    with tempfile.TemporaryDirectory() as folder:
        model, fit = plan_card(Path(folder))
        (plan,) = plan_stages(model, fit.layout.capacity, fit.placement, CUDA)
        offload, device = plan.layout.offload, NullDevice()
        assert offload
        memory = DeviceMemory(cast(Device, device), plan.arena_bytes(), plan.host_bytes, 1)
        experts = RamExperts(offload, memory, 1)
        shape = len(offload.layers), offload.rows, offload.used
        staged = memory.view(offload.choices, *shape)
        pages = np.arange(offload.lent_pages, dtype=np.int32)
        routing = _choices(len(staged), offload.experts, offload.used)
        costs: list[tuple[Cost, Cost]] = []
        with closing(memory), closing(experts.cpu):
            experts.fill()
            for start in range(depth - WARM_UP, depth + tokens):
                if start == depth:
                    costs.clear()
                    for cache in experts.caches:
                        cache.hits = cache.misses = 0
                span = Span(np.zeros(1, np.int32), start, pages, 0)
                before = device.cost(experts.begin_step, [span])
                staged[:, 0] = next(routing)
                costs.append((before, device.cost(experts.end_step, 1, 1)))
    on_path, overlapped = (Cost(*each) for each in np.mean(costs, axis=0).tolist())
    hits, misses = np.sum([(cache.hits, cache.misses) for cache in experts.caches], axis=0)
    return Bookkeeping(on_path, overlapped, float(hits / (hits + misses)))


def _choices(layers: int, experts: int, used: int) -> Iterator[NDArray[np.intp]]:
    """Each token's, as the planner imagines a trained router."""
    random = np.random.default_rng(0)
    standing = SKEW * random.standard_normal((layers, experts))
    while True:
        logits = standing + (1 - SKEW**2) ** 0.5 * random.standard_normal(standing.shape)
        yield np.argpartition(-logits, used)[:, :used]
