"""The Vulkan structures that the back end uses, under their own names less the "Vk"."""

import ctypes
from typing import Any

_TYPES: dict[str, Any] = {
    "u8": ctypes.c_uint8,
    "char": ctypes.c_char,
    "u32": ctypes.c_uint32,
    "u64": ctypes.c_uint64,
    "ptr": ctypes.c_void_p,
    "str": ctypes.c_char_p,
}


class Struct(ctypes.Structure):
    """A pointer field takes another structure or an array, and keeps it alive."""

    kind: int | None = None  # its sType

    def __init__(self, **fields: Any) -> None:
        self.kept = fields
        typed = {} if self.kind is None else {"sType": self.kind}
        pointers = {name for name, kind, *_ in self._fields_ if kind is ctypes.c_void_p}
        for name, value in (typed | fields).items():
            if name in pointers and isinstance(value, ctypes.Structure | ctypes.Array):
                value = ctypes.addressof(value)
            setattr(self, name, value)


def array(kind: str | type[Struct], *values: Any) -> ctypes.Array[Any]:
    made: ctypes.Array[Any] = (_TYPES.get(kind, kind) * len(values))(*values)  # type: ignore
    vars(made)["kept"] = values
    return made


def chained(first: Any, *rest: Any) -> Any:
    """Links structures through their `pNext`."""
    for before, after in zip((first, *rest), rest, strict=False):
        before.pNext, before.next = ctypes.addressof(after), after
    return first


def _struct(name: str, kind: int | None, fields: str) -> Any:
    """A field is `name`, `name:type` or `name:type*count`. The default type is u32.

    Those named `_` stand for members that are never used.
    """
    members = []
    for field in (("" if kind is None else "sType pNext:ptr ") + fields).split():
        member, _, described = field.partition(":")
        type_name, _, count = described.partition("*")
        ctype = _TYPES[type_name or "u32"]
        members.append((member, ctype * int(count) if count else ctype))
    _TYPES[name] = type(name, (Struct,), {"_fields_": members, "kind": kind})
    return _TYPES[name]


ApplicationInfo = _struct("ApplicationInfo", 0, "pApplicationName:str _ _:str _ apiVersion")
_NAMES = "_ _:ptr enabledExtensionCount ppEnabledExtensionNames:ptr"
InstanceCreateInfo = _struct("InstanceCreateInfo", 1, f"flags pApplicationInfo:ptr {_NAMES}")
ExtensionProperties = _struct("ExtensionProperties", None, "extensionName:char*256 _")
QueueFamilyProperties = _struct("QueueFamilyProperties", None, "queueFlags queueCount _:u32*4")

_struct(
    "PhysicalDeviceLimits",
    None,
    "_:u32*11 _:u64*2 _:u32*38 maxComputeSharedMemorySize _:u32*3 maxComputeWorkGroupInvocations "
    "_:u32*67",
)
_struct(
    "PhysicalDeviceProperties",
    None,
    "apiVersion driverVersion vendorID deviceID deviceType deviceName:char*256 "
    "pipelineCacheUUID:u8*16 limits:PhysicalDeviceLimits _:u32*5",
)
PhysicalDeviceProperties2 = _struct(
    "PhysicalDeviceProperties2", 1000059001, "properties:PhysicalDeviceProperties"
)
PhysicalDeviceIDProperties = _struct(
    "PhysicalDeviceIDProperties", 1000071004, "deviceUUID:u8*16 _:u8*24 _ _"
)
PhysicalDeviceDriverProperties = _struct(
    "PhysicalDeviceDriverProperties",
    1000196000,
    "driverID driverName:char*256 driverInfo:char*256 _",
)
PhysicalDeviceSubgroupProperties = _struct(
    "PhysicalDeviceSubgroupProperties", 1000094000, "subgroupSize _ supportedOperations _"
)
PhysicalDeviceMaintenance3Properties = _struct(
    "PhysicalDeviceMaintenance3Properties", 1000168000, "_ maxMemoryAllocationSize:u64"
)
PhysicalDeviceSubgroupSizeControlProperties = _struct(
    "PhysicalDeviceSubgroupSizeControlProperties",
    1000225000,
    "minSubgroupSize maxSubgroupSize maxComputeWorkgroupSubgroups requiredSubgroupSizeStages",
)
PhysicalDeviceShaderCoreProperties2AMD = _struct(
    "PhysicalDeviceShaderCoreProperties2AMD", 1000227000, "_ activeComputeUnitCount"
)
PhysicalDeviceShaderSMBuiltinsPropertiesNV = _struct(
    "PhysicalDeviceShaderSMBuiltinsPropertiesNV", 1000154001, "shaderSMCount _"
)
CooperativeMatrixPropertiesKHR = _struct(
    "CooperativeMatrixPropertiesKHR",
    1000506001,
    "MSize NSize KSize AType BType CType ResultType saturatingAccumulation scope",
)

PhysicalDeviceFeatures2 = _struct("PhysicalDeviceFeatures2", 1000059000, "features:u32*55")
PhysicalDeviceBufferDeviceAddressFeatures = _struct(
    "PhysicalDeviceBufferDeviceAddressFeatures", 1000257000, "bufferDeviceAddress _ _"
)
PhysicalDeviceTimelineSemaphoreFeatures = _struct(
    "PhysicalDeviceTimelineSemaphoreFeatures", 1000207000, "timelineSemaphore"
)
PhysicalDevice16BitStorageFeatures = _struct(
    "PhysicalDevice16BitStorageFeatures", 1000083000, "storageBuffer16BitAccess _ _ _"
)
PhysicalDeviceShaderFloat16Int8Features = _struct(
    "PhysicalDeviceShaderFloat16Int8Features", 1000082000, "shaderFloat16 _"
)
PhysicalDeviceVulkanMemoryModelFeatures = _struct(
    "PhysicalDeviceVulkanMemoryModelFeatures",
    1000211000,
    "vulkanMemoryModel vulkanMemoryModelDeviceScope _",
)
PhysicalDeviceShaderIntegerDotProductFeatures = _struct(
    "PhysicalDeviceShaderIntegerDotProductFeatures", 1000280000, "shaderIntegerDotProduct"
)
PhysicalDeviceSubgroupSizeControlFeatures = _struct(
    "PhysicalDeviceSubgroupSizeControlFeatures",
    1000225002,
    "subgroupSizeControl computeFullSubgroups",
)
PhysicalDeviceCooperativeMatrixFeaturesKHR = _struct(
    "PhysicalDeviceCooperativeMatrixFeaturesKHR", 1000506000, "cooperativeMatrix _"
)

_struct("MemoryType", None, "propertyFlags heapIndex")
_struct("MemoryHeap", None, "size:u64 flags")
_struct(
    "PhysicalDeviceMemoryProperties",
    None,
    "memoryTypeCount memoryTypes:MemoryType*32 memoryHeapCount memoryHeaps:MemoryHeap*16",
)
PhysicalDeviceMemoryProperties2 = _struct(
    "PhysicalDeviceMemoryProperties2", 1000059006, "memoryProperties:PhysicalDeviceMemoryProperties"
)
PhysicalDeviceMemoryBudgetPropertiesEXT = _struct(
    "PhysicalDeviceMemoryBudgetPropertiesEXT", 1000237000, "heapBudget:u64*16 heapUsage:u64*16"
)

DeviceQueueCreateInfo = _struct(
    "DeviceQueueCreateInfo", 2, "_ queueFamilyIndex queueCount pQueuePriorities:ptr"
)
DeviceCreateInfo = _struct(
    "DeviceCreateInfo", 3, f"_ queueCreateInfoCount pQueueCreateInfos:ptr {_NAMES} _:ptr"
)

BufferCreateInfo = _struct("BufferCreateInfo", 12, "_ size:u64 usage _ _ _:ptr")
MemoryRequirements = _struct("MemoryRequirements", None, "size:u64 _:u64 memoryTypeBits")
MemoryAllocateInfo = _struct("MemoryAllocateInfo", 5, "allocationSize:u64 memoryTypeIndex")
MemoryAllocateFlagsInfo = _struct("MemoryAllocateFlagsInfo", 1000060000, "flags _")
BufferDeviceAddressInfo = _struct("BufferDeviceAddressInfo", 1000244001, "buffer:u64")
BufferCopy = _struct("BufferCopy", None, "srcOffset:u64 dstOffset:u64 size:u64")

ShaderModuleCreateInfo = _struct("ShaderModuleCreateInfo", 16, "_ codeSize:u64 pCode:str")
PushConstantRange = _struct("PushConstantRange", None, "stageFlags _ size")
PipelineLayoutCreateInfo = _struct(
    "PipelineLayoutCreateInfo", 30, "_ _ _:ptr pushConstantRangeCount pPushConstantRanges:ptr"
)
PipelineCacheCreateInfo = _struct(
    "PipelineCacheCreateInfo", 17, "_ initialDataSize:u64 pInitialData:str"
)
PipelineShaderStageRequiredSubgroupSizeCreateInfo = _struct(
    "PipelineShaderStageRequiredSubgroupSizeCreateInfo", 1000225001, "requiredSubgroupSize"
)
PipelineShaderStageCreateInfo = _struct(
    "PipelineShaderStageCreateInfo", 18, "flags stage module:u64 pName:str _:ptr"
)
ComputePipelineCreateInfo = _struct(
    "ComputePipelineCreateInfo", 29, "flags stage:PipelineShaderStageCreateInfo layout:u64 _:u64 _"
)

CommandPoolCreateInfo = _struct("CommandPoolCreateInfo", 39, "flags queueFamilyIndex")
CommandBufferAllocateInfo = _struct(
    "CommandBufferAllocateInfo", 40, "commandPool:u64 _ commandBufferCount"
)
CommandBufferBeginInfo = _struct("CommandBufferBeginInfo", 42, "_ _:ptr")
MemoryBarrier = _struct("MemoryBarrier", 46, "srcAccessMask dstAccessMask")
SemaphoreCreateInfo = _struct("SemaphoreCreateInfo", 9, "_")
SemaphoreTypeCreateInfo = _struct("SemaphoreTypeCreateInfo", 1000207002, "semaphoreType _:u64")
SemaphoreWaitInfo = _struct(
    "SemaphoreWaitInfo", 1000207004, "_ semaphoreCount pSemaphores:ptr pValues:ptr"
)
TimelineSemaphoreSubmitInfo = _struct(
    "TimelineSemaphoreSubmitInfo",
    1000207003,
    "waitSemaphoreValueCount pWaitSemaphoreValues:ptr "
    "signalSemaphoreValueCount pSignalSemaphoreValues:ptr",
)
SubmitInfo = _struct(
    "SubmitInfo",
    4,
    "waitSemaphoreCount pWaitSemaphores:ptr pWaitDstStageMask:ptr commandBufferCount "
    "pCommandBuffers:ptr signalSemaphoreCount pSignalSemaphores:ptr",
)
