"""Describes a Triton kernel's launch, without importing Triton."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from itertools import accumulate
from typing import Any, NamedTuple

from pintpot.backends.gpu.commands import Buffer, KernelLaunch, Stream

# The compiler is told when these are multiples of 16, which lets it use wide loads.
_SPACINGS = ("stride", "width", "height")


class TritonKernel(NamedTuple):
    """One compilation of a function in `kernels/`, or of several: see `kernels/fused.py`."""

    name: str  # "module.function", or the parts' names with + between them
    signature: tuple[tuple[str, str, bool], ...]  # name, Triton's type, whether a multiple of 16
    constants: tuple[tuple[str, Any], ...]
    warps: int
    stages: int
    registers: int | None  # for each thread, at most; None leaves it to the assembler
    parts: tuple["TritonKernel", ...] = ()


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


def fuse(parts: Sequence[KernelLaunch], after: Sequence[int], counters: Buffer) -> KernelLaunch:
    """One launch, with the last part's warps. Part i waits for part after[i], unless that is -1."""
    ends = list(accumulate(part.grid[0] for part in parts))
    parameters: dict[str, Any] = {"counters": counters, "AFTER": tuple(after)}
    for index, part in enumerate(parts):
        parameters |= {f"{index}.{key}": value for key, value in part.arguments.items()}
        parameters[f"ends.{index}"] = ends[index]
    last: TritonKernel = parts[-1].kernel
    whole = launch(
        "+".join(part.kernel.name for part in parts),
        (ends[-1],),
        warps=last.warps,
        registers=last.registers,
        label=" + ".join(part.label for part in parts),
        weight_bytes=sum(part.weight_bytes for part in parts),
        **parameters,
    )
    return replace(whole, kernel=whole.kernel._replace(parts=tuple(part.kernel for part in parts)))


def resolve(kernel: TritonKernel, arch: int) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Its function, its constants, and the name in the signature of each other parameter.

    A parameter may be a tuple, and then has a tuple of names. This imports Triton.
    """
    constants = dict(kernel.constants) | {"ARCH": arch}
    if not kernel.parts:
        function = _function(kernel.name)
        constants = {key: constants[key] for key in function.arg_names if key.isupper()}
        return function, constants, {key: key for key in function.arg_names if key.islower()}
    functions = tuple(_function(part.name) for part in kernel.parts)
    own = [function.arg_names[2:-1] for function in functions]
    constants["FUNCTIONS"] = functions
    constants["CONSTANTS"] = tuple(
        tuple(dict(part.constants)[key] for key in keys if key.isupper())
        for part, keys in zip(kernel.parts, own, strict=True)
    )
    names = {
        "counters": "counters",
        "ends": tuple(f"ends.{index}" for index in range(len(own))),
        "arguments": tuple(
            tuple(f"{index}.{key}" for key in keys if key.islower())
            for index, keys in enumerate(own)
        ),
    }
    return _function("fused.run"), constants, names


def map_nested(function: Callable[[Any], Any], value: Any, join: Callable[..., Any] = tuple) -> Any:
    """`function` of each thing within nested tuples, which `join` builds anew from lists."""
    if isinstance(value, tuple):
        return join([map_nested(function, each, join) for each in value])
    return function(value)


def _function(name: str) -> Any:
    module, _, function = name.partition(".")
    return getattr(import_module(f"pintpot.backends.gpu.cuda.kernels.{module}"), function)
