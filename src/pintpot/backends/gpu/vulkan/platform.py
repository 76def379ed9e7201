"""Vulkan as a `Platform`, and its GPUs as the planner sees them."""

import hashlib
from collections.abc import Set
from functools import partial
from pathlib import Path

from pintpot.backends.gpu.executor.platform import Platform
from pintpot.backends.gpu.sizes import BLOCK_BITS
from pintpot.backends.gpu.vulkan import spirv, tuning
from pintpot.backends.gpu.vulkan.device import VulkanDevice
from pintpot.backends.gpu.vulkan.kernel_set import ShaderKernels
from pintpot.backends.gpu.vulkan.launch import ShaderKernel
from pintpot.backends.gpu.vulkan.physical import PhysicalDevice, physical_devices
from pintpot.backends.gpu.vulkan.pipelines import device_folder
from pintpot.backends.gpu.vulkan.variants import Variants, for_software
from pintpot.core.placement import Gpu

_winners: dict[PhysicalDevice, Variants] = {}


def missing() -> str | None:
    return None if spirv.is_built() else spirv.NOT_BUILT


def find_gpus() -> list[Gpu]:
    """Those that can run the kernels, software included. Raises SettingsError with no driver."""
    return [
        _describe(index, device)
        for index, device in enumerate(physical_devices())
        if not device.obstacle
    ]


def _describe(index: int, device: PhysicalDevice) -> Gpu:
    heaps = device.usable_heaps()
    *lesser, most = sorted(heap.free for heap in heaps)
    # A block lies in one heap, so up to a block's size may be left over between two.
    free = most + sum(max(each - (1 << BLOCK_BITS), 0) for each in lesser)
    total = sum(heap.size for heap in heaps)
    return Gpu(
        index, device.name, total, free, 0, device.multiprocessors, device.is_unified, api="vulkan"
    )


def variants_of(gpu: Gpu) -> Variants:
    """Times on a software device would say nothing, and take minutes."""
    device = physical_devices()[gpu.index]
    if device.is_software:
        return for_software(device)
    if device not in _winners:  # even where they cannot be saved, they are timed only once
        _winners[device] = tuning.tuned(device, gpu, with_variants)
    return _winners[device]


def _check_stamp(gpu: Gpu, kernels: Set[ShaderKernel]) -> Path:
    digest = hashlib.sha256(repr(sorted(map(repr, kernels))).encode()).hexdigest()[:24]
    return device_folder(physical_devices()[gpu.index]) / f"checked-{digest}"


def with_variants(variants: Variants | None = None, block_bits: int = BLOCK_BITS) -> Platform:
    """By default, the variants are those that won on each GPU."""

    def open_device(gpu: Gpu) -> VulkanDevice:
        return VulkanDevice(physical_devices()[gpu.index], variants or variants_of(gpu), block_bits)

    return Platform(
        open_device,
        ShaderKernels,
        _check_stamp,
        "Update the GPU's driver",
        plain_kernel_set=partial(ShaderKernels, plain=True),
        loading_may_crash=True,
    )


VULKAN = with_variants()
