"""Compiles kernels for one device, and keeps the driver's work on disk for the next start."""

import ctypes
import hashlib
import os
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from ctypes import byref, c_size_t
from pathlib import Path
from typing import NamedTuple

from pintpot.backends.gpu.sizes import BLOCK_BITS
from pintpot.backends.gpu.vulkan import spirv
from pintpot.backends.gpu.vulkan import structs as vk
from pintpot.backends.gpu.vulkan.launch import ShaderKernel
from pintpot.backends.gpu.vulkan.physical import PhysicalDevice
from pintpot.backends.gpu.vulkan.variants import Variants
from pintpot.core.cache_dir import cache_dir

COMPUTE_STAGE = 0x20
PUSH_BYTES = 128
"""Of a shader's arguments: the least that Vulkan promises."""

_FULL_SUBGROUPS = 2
_DIGEST_BYTES = 32


class Build(NamedTuple):
    """A kernel in the variant that a device runs."""

    file: str
    constants: tuple[tuple[str, float], ...]
    subgroup: int

    @classmethod
    def of(
        cls,
        kernel: ShaderKernel,
        variants: Variants,
        matrix_shape: tuple[int, int, int] | None,
        block_bits: int = BLOCK_BITS,
    ) -> "Build":
        method, subgroup = variants.of(kernel)
        file = kernel.name if method == "floats" else f"{kernel.name}-{method}"
        constants = dict(kernel.constants) | {"SUBGROUP": subgroup, "BLOCK_BITS": block_bits}
        constants |= dict(zip("MNK", matrix_shape or (), strict=False))
        constants["MATVEC_CODES"] = variants.matvec.method == "dot"
        constants["GEMM_CODES"] = variants.gemm.method == "dot"
        used = spirv.shader(file).constants
        return cls(file, tuple(each for each in constants.items() if each[0] in used), subgroup)

    def code(self) -> bytes:
        return spirv.shader(self.file).specialised(dict(self.constants))


def device_folder(device: PhysicalDevice) -> Path:
    """For whatever holds only for this GPU, this driver and these shaders."""
    digest = hashlib.sha256(repr(device.identity).encode())
    for path in sorted(spirv.folder().glob("*.spv")):
        digest.update(path.read_bytes())
    return cache_dir() / "kernels" / f"vulkan-{digest.hexdigest()[:24]}"


class Pipelines:
    def __init__(self, physical: PhysicalDevice, device: int) -> None:
        self._physical, self._vk, self._device = physical, physical.instance, device
        self.handles: dict[Build, int] = {}
        ranges = vk.PushConstantRange(stageFlags=COMPUTE_STAGE, size=PUSH_BYTES)
        info = vk.PipelineLayoutCreateInfo(pushConstantRangeCount=1, pPushConstantRanges=ranges)
        self.layout = self._vk.get("CreatePipelineLayout", device, byref(info), None)
        self._path, saved = device_folder(physical) / "pipelines", b""
        with suppress(OSError):
            saved = self._path.read_bytes()
        digest, saved = saved[:_DIGEST_BYTES], saved[_DIGEST_BYTES:]
        if digest != hashlib.sha256(saved).digest():  # a damaged cache can crash a driver
            saved = b""
        self._saved_bytes = len(saved)
        info = vk.PipelineCacheCreateInfo(initialDataSize=len(saved), pInitialData=saved)
        self._cache = self._vk.get("CreatePipelineCache", device, byref(info), None)

    def load(self, builds: Collection[Build]) -> None:
        if new := [build for build in builds if build not in self.handles]:
            with ThreadPoolExecutor(os.cpu_count(), "pintpot-compile") as compilers:
                self.handles |= zip(new, compilers.map(self.compile, new), strict=True)
            self._save()

    def compile(self, build: Build, flags: int = 0) -> int:
        code, physical = build.code(), self._physical
        info = vk.ShaderModuleCreateInfo(codeSize=len(code), pCode=code)
        module = self._vk.get("CreateShaderModule", self._device, byref(info), None)
        stage = vk.PipelineShaderStageCreateInfo(stage=COMPUTE_STAGE, module=module, pName=b"main")
        if build.subgroup > 1 and physical.has_full_subgroups:
            stage.flags = _FULL_SUBGROUPS
        if build.subgroup in physical.pinned:
            kind = vk.PipelineShaderStageRequiredSubgroupSizeCreateInfo
            vk.chained(stage, kind(requiredSubgroupSize=build.subgroup))
        info = vk.ComputePipelineCreateInfo(flags=flags, stage=stage, layout=self.layout)
        try:
            arguments = self._device, self._cache, 1, byref(info), None
            return self._vk.get("CreateComputePipelines", *arguments)
        finally:
            self._vk.DestroyShaderModule(self._device, module, None)

    def _save(self) -> None:
        size = c_size_t()
        self._vk.GetPipelineCacheData(self._device, self._cache, byref(size), None)
        if size.value == self._saved_bytes:
            return
        room = ctypes.create_string_buffer(size.value)
        self._vk.GetPipelineCacheData(self._device, self._cache, byref(size), room)
        data, self._saved_bytes = room.raw[: size.value], size.value
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(hashlib.sha256(data).digest() + data)
