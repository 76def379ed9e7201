"""Times the host's work for the expert cache in decode, and counts its calls to the driver.

    python -m benchmarks.gpu.bookkeeping

The cache's real code runs at Qwen3.6's sizes, as planned for an 8 GB card, with made-up routing.
It needs no GPU: each call to the driver is counted and does nothing, so the driver's own time is
left out.
"""

import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from benchmarks import report
from benchmarks.routing.small_card import plan_small_card
from pintpot.backends.gpu import CUDA
from pintpot.backends.gpu.device import Device
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.memory import DeviceMemory
from pintpot.backends.gpu.moe_offload.ram_experts import RamExperts
from pintpot.core.step import Span
from pintpot.plan.search.routing import SKEW

WARM_UP = 128  # tokens, in which the cache finds the favourites


class Cost(NamedTuple):
    """The mean for a token."""

    seconds: float
    driver_calls: float


class Bookkeeping(NamedTuple):
    on_path: Cost  # before the step is queued, with the GPU idle
    overlapped: Cost  # after the last layer's experts, while the GPU computes the head
    hit_rate: float


class _CountingDevice:
    def __init__(self) -> None:
        self.calls = 0

    def _count(self, *_: object) -> bool:
        self.calls += 1
        return True

    def _bind(self, *_: object) -> Callable[[], bool]:
        return self._count

    is_idle = synchronize = make_current = _count
    launch = copy = record_event = wait_event = _bind

    def allocate(self, size: int) -> int:
        return 0

    def allocate_host(self, size: int) -> NDArray[np.uint8]:
        return np.zeros(size, np.uint8)

    def load(self, kernels: object) -> None:
        pass

    def cost(self, work: Callable[..., None], *arguments: Any) -> Cost:
        calls, began = self.calls, time.perf_counter()
        work(*arguments)
        return Cost(time.perf_counter() - began, self.calls - calls)


def measure(depth: int = 8192, tokens: int = 1024) -> Bookkeeping:
    """Of so many tokens, after a context of `depth`."""
    with tempfile.TemporaryDirectory() as folder:
        model, fit = plan_small_card(Path(folder))
        (plan,) = plan_stages(model, fit.layout.capacity, fit.placement, CUDA)
        offload, device = plan.layout.offload, _CountingDevice()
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


def main() -> None:
    rows = []
    for depth in (8192, 32768, 261120):
        *costs, hit_rate = measure(depth)
        cells = [f"{1e3 * seconds:.3f} ms, {calls:.2f} calls" for seconds, calls in costs]
        rows.append([f"{depth:,}", *cells, f"{hit_rate:.1%}"])
    print(report.markdown(["Context", "On the step's path", "Beside the head", "Hits"], rows))


if __name__ == "__main__":
    main()
