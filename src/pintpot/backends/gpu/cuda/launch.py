"""Describes a Triton kernel's launch, without importing Triton."""

from typing import Any, NamedTuple

from pintpot.backends.gpu.commands import Buffer, KernelLaunch, Stream

# The compiler is told when these are multiples of 16, which lets it use wide loads.
_SPACINGS = ("stride", "width", "height")


class TritonKernel(NamedTuple):
    """One compilation of a function in `kernels/`."""

    name: str  # "module.function"
    signature: tuple[tuple[str, str, bool], ...]  # name, Triton's type, whether a multiple of 16
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int
    registers: int | None  # for each thread, at most; None leaves it to the assembler


def launch(
    name: str,
    grid: tuple[int, ...],
    *,
    warps: int = 4,
    stages: int = 1,
    registers: int | None = None,
    label: str | None = None,
    weight_bytes: int = 0,
    stream: Stream = "compute",
    **parameters: Any,
) -> KernelLaunch:
    """Upper-case parameters are compiled in; the others are passed."""
    signature, constants, arguments = [], [], {}
    for key, value in parameters.items():
        if key.isupper():
            constants.append((key, value))
            continue
        arguments[key] = value
        if isinstance(value, Buffer):
            signature.append((key, f"*{value.element}", value.offset % 16 == 0))
        elif isinstance(value, float):
            signature.append((key, "fp32", False))
        else:
            assert -(2**31) <= value < 2**31, f"{key} of {name} is {value}"
            signature.append((key, "i32", key.endswith(_SPACINGS) and value % 16 == 0))
    kernel = TritonKernel(name, tuple(signature), tuple(constants), warps, stages, registers)
    label = label or name.partition(".")[2]
    return KernelLaunch(kernel, grid, arguments, label, weight_bytes, stream)
