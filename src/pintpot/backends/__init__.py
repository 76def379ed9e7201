"""Where a model's operations run. Each back end implements `core.step.Backend`."""

from collections.abc import Callable

from pintpot.core.ops import Model
from pintpot.core.placement import ON_CPU, Placement, Usage
from pintpot.core.step import Backend, Capacity, Footprint
from pintpot.errors import SettingsError

_Create = Callable[[Model, Capacity, int], Backend]
_Measure = Callable[[Model, Capacity, int], Footprint]


def create_backend(
    model: Model,
    capacity: Capacity,
    device: str,
    threads: int,
    placement: Placement = ON_CPU,
    pin: bool = True,
) -> Backend:
    """With a placement, `device` says what drives the GPUs. `pin` page-locks the experts in RAM."""
    if placement:
        from pintpot.backends import gpu

        return gpu.create_backend(model, capacity, placement, device, threads, pin)
    create, _ = _find(device)
    return create(model, capacity, threads)


def measure(model: Model, capacity: Capacity, device: str, threads: int) -> Footprint:
    """What `create_backend` would allocate, by the allocator's own arithmetic."""
    _, footprint = _find(device)
    return footprint(model, capacity, threads)


def usage(
    model: Model, capacity: Capacity, device: str, threads: int, placement: Placement = ON_CPU
) -> tuple[Usage, ...]:
    """The same, with the weights, for each memory: RAM, then each share of the placement."""
    if placement:
        from pintpot.backends import gpu

        platform = gpu.platform_for(device, placement.shares[0].gpu)
        return gpu.measure(model, capacity, placement, platform, threads)
    return (measure(model, capacity, device, threads).usage(capacity, model.weight_bytes),)


def ram_bandwidth(threads: int, size: int) -> float | None:
    """Bytes a second, from a short read of `size` bytes. None if they cannot be allocated."""
    from pintpot import _native

    try:
        return _native.read_bandwidth(threads, size, 3) or None
    except (MemoryError, RuntimeError):
        return None


def _find(device: str) -> tuple[_Create, _Measure]:
    if device in ("auto", "cpu"):
        from pintpot.backends import cpu

        return cpu.CpuBackend, cpu.measure
    if device == "reference":
        from pintpot.backends import reference

        return reference.ReferenceBackend, reference.measure
    raise SettingsError(f"With no placement on GPUs, the device is cpu or reference, not {device}.")
