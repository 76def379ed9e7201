"""One GPU's logical device. The process keeps it, so that a kernel is compiled only once."""

import ctypes
import threading
from ctypes import byref

from pintpot.backends.gpu.vulkan import structs as vk
from pintpot.backends.gpu.vulkan.memory import Allocator
from pintpot.backends.gpu.vulkan.physical import PhysicalDevice
from pintpot.backends.gpu.vulkan.pipelines import Pipelines

_GRAPHICS, _COMPUTE = 1, 2


class Context:
    def __init__(self, physical: PhysicalDevice) -> None:
        self.physical, self.vk = physical, physical.instance
        self.is_lost = False
        self.submitting = threading.Lock()  # every device that is open on it shares its queues
        families = self.vk.listed(
            "GetPhysicalDeviceQueueFamilyProperties", vk.QueueFamilyProperties, physical.handle
        )
        # A queue that draws nothing leaves the desktop smooth.
        _, self.family = min(
            (each.queueFlags & _GRAPHICS, index)
            for index, each in enumerate(families)
            if each.queueFlags & _COMPUTE
        )
        count = min(families[self.family].queueCount, 2)
        queues = vk.DeviceQueueCreateInfo(
            queueFamilyIndex=self.family,
            queueCount=count,
            pQueuePriorities=(ctypes.c_float * 2)(0.5, 0.5),
        )
        info = vk.DeviceCreateInfo(
            queueCreateInfoCount=1,
            pQueueCreateInfos=queues,
            enabledExtensionCount=len(physical.extensions),
            ppEnabledExtensionNames=vk.array("str", *sorted(physical.extensions)),
        )
        vk.chained(info, *(kind(**names) for kind, names in physical.features))
        self.device = self.vk.get("CreateDevice", physical.handle, byref(info), None)
        self.queues = {
            stream: self.vk.get("GetDeviceQueue", self.device, self.family, index % count)
            for index, stream in enumerate(("compute", "copy"))
        }
        self.allocator = Allocator(physical, self.device)
        self.pipelines = Pipelines(physical, self.device)


_contexts: dict[PhysicalDevice, Context] = {}
_opening = threading.Lock()


def context_of(physical: PhysicalDevice) -> Context:
    with _opening:
        if physical not in _contexts or _contexts[physical].is_lost:
            _contexts[physical] = Context(physical)
        return _contexts[physical]
