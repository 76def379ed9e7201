"""A device whose calls are counted and do nothing, to time the host's own work without a GPU."""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.gpu.device import GRAPHS, MEMORY_OPERATIONS


class Cost(NamedTuple):
    seconds: float  # without the driver's own time
    driver_calls: float


class NullDevice:
    def __init__(self) -> None:
        self.calls, self.features = 0, {GRAPHS, MEMORY_OPERATIONS}

    def _count(self, *_: object) -> bool:
        self.calls += 1
        return True

    def _bind(self, *_: object, **__: object) -> Callable[[], bool]:
        return self._count

    is_idle = synchronize = make_current = synchronize_event = _count
    launch = copy = record_event = wait_event = _bind

    def allocate(self, size: int, boundaries: object = ()) -> int:
        return 0

    def allocate_host(self, size: int) -> NDArray[np.uint8]:
        return np.zeros(size, np.uint8)

    def capture(self, calls: object) -> SimpleNamespace:
        return SimpleNamespace(launch=self._count, close=self.close)

    def load(self, kernels: object) -> None:
        pass

    def close(self) -> None:
        pass

    def cost(self, work: Callable[..., object], *arguments: Any) -> Cost:
        calls, began = self.calls, time.perf_counter()
        work(*arguments)
        return Cost(time.perf_counter() - began, self.calls - calls)
