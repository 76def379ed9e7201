"""Describes a dispatch. Nothing here depends on the device, which picks each shader's variant."""

from typing import Any, NamedTuple

from pintpot.backends.gpu.commands import KernelLaunch, Stream

THREADS = 256
"""In every workgroup."""

# About a third of what a Radeon 780M reaches. Time on this GPU decides where work is cut.
SLOW_FLOPS, SLOW_BYTES = 0.6e12, 25e9

MAX_SECONDS = 0.4
"""Of one submission on that GPU. Linux and Windows reset a GPU whose submission takes 2 s."""

SECONDS = "seconds"
"""Among a launch's arguments: how long it takes on that GPU, at most. No shader reads it."""


class ShaderKernel(NamedTuple):
    name: str  # of a file in `shaders/`
    constants: tuple[tuple[str, float], ...]
    plain: bool = False  # it uses no optional feature, whatever the device has


def launch(
    name: str,
    grid: tuple[int, ...],
    *,
    label: str | None = None,
    weight_bytes: int = 0,
    other_bytes: int = 0,
    flops: float = 0,
    plain: bool = False,
    stream: Stream = "compute",
    **parameters: Any,
) -> KernelLaunch:
    """Upper-case parameters are compiled in; the others are passed. None leaves one out."""
    given = {key: value for key, value in parameters.items() if value is not None}
    constants = tuple(sorted((key, value) for key, value in given.items() if key.isupper()))
    arguments = {key: value for key, value in given.items() if not key.isupper()}
    arguments[SECONDS] = max(flops / SLOW_FLOPS, (weight_bytes + other_bytes) / SLOW_BYTES)
    kernel = ShaderKernel(name, constants, plain)
    return KernelLaunch(kernel, grid, arguments, label or name, weight_bytes, stream)
