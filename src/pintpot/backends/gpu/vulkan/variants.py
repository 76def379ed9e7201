"""The few ways in which a device can run each family of shaders."""

from typing import Literal, NamedTuple

from pintpot.backends.gpu.vulkan import spirv
from pintpot.backends.gpu.vulkan.launch import ShaderKernel
from pintpot.backends.gpu.vulkan.physical import PhysicalDevice

Method = Literal["floats", "dot", "matrices"]

FAMILY_OF = {
    "matvec": "matvec",
    "experts_up": "matvec",
    "experts_down": "matvec",
    "gemm": "gemm",
    "attention": "attention",
}


class Variant(NamedTuple):
    method: Method
    subgroup: int  # at 1, threads exchange values only through shared memory


class Variants(NamedTuple):
    matvec: Variant
    gemm: Variant
    attention: Variant
    others: Variant

    def of(self, kernel: ShaderKernel) -> Variant:
        chosen: Variant = getattr(self, FAMILY_OF.get(kernel.name, "others"))
        return chosen


PLAIN = Variants(*[Variant("floats", 1)] * 4)


def candidates(device: PhysicalDevice, family: str) -> list[Variant]:
    methods: list[Method] = []
    if family in ("gemm", "attention") and device.matrix_shape:
        methods += ["matrices"] if spirv.is_built(f"{family}-matrices") else []
    if family in ("matvec", "gemm") and device.has_dot:
        methods.append("dot")
    methods.append("floats")
    # A matrix product gives each subgroup at least one matrix of the smallest tile.
    m, n, _ = device.matrix_shape or (0, 0, 0)
    return [
        Variant(method, width)
        for method in methods
        for width in device.subgroups
        if method != "matrices" or m * n <= 8 * width
    ]


def for_software(device: PhysicalDevice) -> Variants:
    """A driver for the CPU emulates matrices, and takes twice as long to compile them."""
    floats = Variant("floats", device.subgroups[0])
    return Variants(candidates(device, "matvec")[0], floats, floats, floats)
