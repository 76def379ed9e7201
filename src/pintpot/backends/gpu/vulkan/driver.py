"""The Vulkan loader through ctypes, or on a Mac with no loader, MoltenVK itself."""

import ctypes
import os
import sys
from collections.abc import Callable
from ctypes import CFUNCTYPE, byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from pintpot.backends.gpu.vulkan import spirv
from pintpot.backends.gpu.vulkan import structs as vk
from pintpot.errors import DeviceError, SettingsError

VERSION = 1 << 22 | 2 << 12  # 1.2
OUT_OF_MEMORY = -1, -2

_ERRORS = {
    -1: "there is no free RAM",
    -2: "the GPU has no free memory",
    -3: "the driver cannot start",
    -4: "the device was lost",
    -9: "no driver supports Vulkan 1.2",
}

# Arguments: a Pointer or a Handle, a Long or an Unsigned. What it returns follows a colon, if that
# is not a VkResult.
_FUNCTIONS = {
    "EnumerateInstanceExtensionProperties": "PPP",
    "CreateInstance": "PPP",
    "EnumeratePhysicalDevices": "PPP",
    "EnumerateDeviceExtensionProperties": "PPPP",
    "GetPhysicalDeviceProperties2": "PP:",
    "GetPhysicalDeviceFeatures2": "PP:",
    "GetPhysicalDeviceMemoryProperties2": "PP:",
    "GetPhysicalDeviceQueueFamilyProperties": "PPP:",
    "GetPhysicalDeviceCooperativeMatrixPropertiesKHR": "PPP",
    "CreateDevice": "PPPP",
    "GetDeviceQueue": "PUUP:",
    "CreateBuffer": "PPPP",
    "DestroyBuffer": "PHP:",
    "GetBufferMemoryRequirements": "PHP:",
    "AllocateMemory": "PPPP",
    "FreeMemory": "PHP:",
    "BindBufferMemory": "PHHL",
    "MapMemory": "PHLLUP",
    "GetBufferDeviceAddress": "PP:L",
    "CreateShaderModule": "PPPP",
    "DestroyShaderModule": "PHP:",
    "CreatePipelineLayout": "PPPP",
    "CreatePipelineCache": "PPPP",
    "GetPipelineCacheData": "PHPP",
    "CreateComputePipelines": "PHUPPP",
    "CreateCommandPool": "PPPP",
    "DestroyCommandPool": "PHP:",
    "AllocateCommandBuffers": "PPP",
    "BeginCommandBuffer": "PP",
    "EndCommandBuffer": "P",
    "CmdBindPipeline": "PUH:",
    "CmdPushConstants": "PHUUUP:",
    "CmdDispatch": "PUUU:",
    "CmdCopyBuffer": "PHHUP:",
    "CmdFillBuffer": "PHLLU:",
    "CmdPipelineBarrier": "PUUUUPUPUP:",
    "CreateSemaphore": "PPPP",
    "DestroySemaphore": "PHP:",
    "WaitSemaphores": "PPL",
    "QueueSubmit": "PUPH",
}
_C_TYPES = {"P": c_void_p, "H": c_uint64, "L": c_uint64, "U": c_uint32}


class VulkanError(DeviceError):
    def __init__(self, function: str, code: int) -> None:
        super().__init__(f"{_ERRORS.get(code, f'error {code}')}, in vk{function}")
        self.function, self.code = function, code


class Instance:
    """Its attributes are Vulkan's functions less the "vk". They raise VulkanError."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._find = library.vkGetInstanceProcAddr
        self._find.argtypes, self._find.restype = (c_void_p, c_char_p), c_void_p
        self.handle: int | None = None
        # Without this, a loader hides MoltenVK.
        names = {b"VK_KHR_portability_enumeration"} & self.extensions(
            "EnumerateInstanceExtensionProperties"
        )
        info = vk.InstanceCreateInfo(
            flags=len(names),
            pApplicationInfo=vk.ApplicationInfo(pApplicationName=b"pintpot", apiVersion=VERSION),
            enabledExtensionCount=len(names),
            ppEnabledExtensionNames=vk.array("str", *names),
        )
        self.handle = self.get("CreateInstance", byref(info), None)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _FUNCTIONS:
            raise AttributeError(name)
        arguments, colon, returned = _FUNCTIONS[name].partition(":")
        kind = CFUNCTYPE(_C_TYPES.get(returned) if colon else c_int, *map(_C_TYPES.get, arguments))  # type: ignore[arg-type]
        if not (address := self._find(self.handle, b"vk" + name.encode())):
            raise VulkanError(name, -9)
        function = kind(address)

        def checked(*given: object) -> int:
            if (code := int(function(*given))) < 0:
                raise VulkanError(name, code)
            return code

        setattr(self, name, function if colon else checked)
        return getattr(self, name)  # type: ignore[no-any-return]

    def get(self, name: str, *arguments: object) -> int:
        """Calls a function whose last argument receives a handle."""
        handle = c_uint64()
        getattr(self, name)(*arguments, byref(handle))
        return handle.value

    def listed(self, name: str, kind: Any, *arguments: object) -> list[Any]:
        """Calls a function that first counts some things, and then fills an array of them."""
        count = c_uint32()
        getattr(self, name)(*arguments, byref(count), None)
        found = (kind * count.value)(*(kind() for _ in range(count.value)))
        getattr(self, name)(*arguments, byref(count), found)
        return list(found[: count.value])

    def extensions(self, name: str, *arguments: object) -> set[bytes]:
        listed = self.listed(name, vk.ExtensionProperties, *arguments, None)
        return {each.extensionName for each in listed}


def libraries() -> list[str]:
    """The names to try, in order."""
    if named := os.environ.get("PINTPOT_VULKAN_LIBRARY"):
        return [named]
    if sys.platform == "darwin":
        # The package's own, Homebrew's, the Vulkan SDK's, MacPorts', and the system's search path.
        folders = spirv.folder(), "/opt/homebrew/lib", "/usr/local/lib", "/opt/local/lib", ""
        names = "libMoltenVK.dylib", "libvulkan.1.dylib"
        return [str(Path(folder, name)) for name in names for folder in folders]
    return ["vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"]


def install_advice() -> str:
    if sys.platform == "darwin":
        return "Run `brew install molten-vk`."
    if sys.platform == "win32":
        return "Install the GPU's driver from its maker."
    return "Install the GPU's driver: for AMD and Intel, mesa-vulkan-drivers or your system's like."


@cache
def load() -> Instance:
    """Raises SettingsError if there is no driver."""
    cause = "its loader was not found"
    for name in libraries():
        try:
            return Instance(ctypes.CDLL(name))
        except OSError:
            continue
        except VulkanError as error:
            cause = error.cause
    raise SettingsError(f"Vulkan cannot start: {cause}. {install_advice()}")
