"""Where a model's operations run. Each back end implements `step.Backend`."""

from collections.abc import Callable

from pintpot.errors import SettingsError
from pintpot.ops import Model
from pintpot.step import Backend, Capacity, Footprint

_Create = Callable[[Model, Capacity, int], Backend]
_Measure = Callable[[Model, Capacity, int], Footprint]


def create_backend(model: Model, capacity: Capacity, device: str, threads: int) -> Backend:
    create, _ = _find(device)
    return create(model, capacity, threads)


def measure(model: Model, capacity: Capacity, device: str, threads: int) -> Footprint:
    """What `create_backend` would allocate, by the allocator's own arithmetic."""
    _, footprint = _find(device)
    return footprint(model, capacity, threads)


def _find(device: str) -> tuple[_Create, _Measure]:
    if device in ("auto", "cpu"):
        from pintpot.backends import cpu

        return cpu.CpuBackend, cpu.measure
    if device == "reference":
        from pintpot.backends import reference

        return reference.ReferenceBackend, reference.measure
    raise SettingsError(f"There is no device {device!r}. Use auto, cpu or reference.")
