"""The GPUs that the Vulkan drivers show, and what each can do."""

import ctypes
from ctypes import byref
from functools import cache
from typing import Any, NamedTuple

from pintpot.backends.gpu.vulkan import driver
from pintpot.backends.gpu.vulkan import structs as vk
from pintpot.backends.gpu.vulkan.launch import THREADS

DEVICE_LOCAL, HOST_VISIBLE, HOST_COHERENT, HOST_CACHED = 1, 2, 4, 8
DOT, MATRICES = b"VK_KHR_shader_integer_dot_product", b"VK_KHR_cooperative_matrix"
SIZE_CONTROL = b"VK_EXT_subgroup_size_control"
_BUDGET, _PORTABILITY = b"VK_EXT_memory_budget", b"VK_KHR_portability_subset"

_INTEGRATED, _DISCRETE, _VIRTUAL, _SOFTWARE = 1, 2, 3, 4
_APPLE, _MOLTEN_VK = 0x106B, 14
_MAKERS_OWN = 1, 2, 5  # AMD's two drivers and Intel's, to which Mesa's are preferred
_TRANSLATED = 23, 24  # Mesa's over Direct3D, and its own for NVIDIA
_SHUFFLE, _COMPUTE_STAGE, _HALF, _FLOAT, _SUBGROUP_SCOPE = 0x10, 0x20, 0, 1, 3


class Heap(NamedTuple):
    size: int
    free: int
    is_local: bool


class PhysicalDevice:
    def __init__(self, instance: driver.Instance, handle: int) -> None:
        self.instance, self.handle = instance, handle
        self._offered = instance.extensions("EnumerateDeviceExtensionProperties", handle)
        basic = self._properties()
        self.name: str = basic.deviceName.decode(errors="replace")
        self.vendor, self.model = int(basic.vendorID), int(basic.deviceID)
        self.is_discrete = basic.deviceType in (_DISCRETE, _VIRTUAL)
        self.is_software = basic.deviceType == _SOFTWARE
        self.is_unified = basic.deviceType in (_INTEGRATED, _SOFTWARE)
        self.obstacle: str | None = None  # why the kernels cannot run on it
        self.driver_id, self.driver = 0, ""
        self.multiprocessors = 64 if self.is_discrete else 16  # unless its driver says
        if basic.apiVersion < driver.VERSION:
            self.obstacle = "its driver is older than Vulkan 1.2"
            return

        uuid = bytes(self._properties(vk.PhysicalDeviceIDProperties).deviceUUID)
        about = self._properties(vk.PhysicalDeviceDriverProperties)
        self.driver_id = about.driverID
        self.driver = (about.driverName + b" " + about.driverInfo).decode(errors="replace").strip()
        self.identity = uuid, basic.driverVersion, bytes(basic.pipelineCacheUUID)
        limit = self._properties(vk.PhysicalDeviceMaintenance3Properties)
        self.largest_allocation: int = limit.maxMemoryAllocationSize
        if b"VK_AMD_shader_core_properties2" in self._offered:
            cores = self._properties(vk.PhysicalDeviceShaderCoreProperties2AMD)
            self.multiprocessors = cores.activeComputeUnitCount or self.multiprocessors
        elif b"VK_NV_shader_sm_builtins" in self._offered:
            cores = self._properties(vk.PhysicalDeviceShaderSMBuiltinsPropertiesNV)
            self.multiprocessors = cores.shaderSMCount

        # What to enable when it is opened.
        self.extensions = {_BUDGET, _PORTABILITY} & self._offered
        self.features: list[tuple[Any, dict[str, bool]]] = []
        needs = {
            "bufferDeviceAddress": vk.PhysicalDeviceBufferDeviceAddressFeatures,
            "timelineSemaphore": vk.PhysicalDeviceTimelineSemaphoreFeatures,
            "storageBuffer16BitAccess": vk.PhysicalDevice16BitStorageFeatures,
        }
        subgroups, limits = self._properties(vk.PhysicalDeviceSubgroupProperties), basic.limits
        lacking = [name for name, kind in needs.items() if not self._enable(kind, name)]
        lacking += ["subgroup shuffles"] * (not subgroups.supportedOperations & _SHUFFLE)
        lacking += ["32 KiB of shared memory"] * (limits.maxComputeSharedMemorySize < 32768)
        lacking += [f"{THREADS} threads"] * (limits.maxComputeWorkGroupInvocations < THREADS)
        self.obstacle = f"its driver lacks {lacking[0]}" if lacking else None
        self.has_dot = self._enable(
            vk.PhysicalDeviceShaderIntegerDotProductFeatures, "shaderIntegerDotProduct", by=DOT
        )
        self._find_subgroups(subgroups.subgroupSize)
        self.matrix_shape = self._matrix_shape()

    @property
    def slowness(self) -> int:
        """A launch may take this many times its `SECONDS`, as on an old integrated GPU."""
        is_recent = self.is_software or self.vendor == _APPLE or self.matrix_shape
        return 4 if self.is_unified and not is_recent else 1

    def _properties(self, kind: Any = None) -> Any:
        found = vk.chained(vk.PhysicalDeviceProperties2(), *([kind()] if kind else []))
        self.instance.GetPhysicalDeviceProperties2(self.handle, byref(found))
        return found.next if kind else found.properties

    def _enable(self, kind: Any, *names: str, by: bytes | None = None) -> bool:
        """Whether it has these features, and the extension that they come `by`."""
        if by and by not in self._offered:
            return False
        found = vk.chained(vk.PhysicalDeviceFeatures2(), kind())
        self.instance.GetPhysicalDeviceFeatures2(self.handle, byref(found))
        if has_all := all(getattr(found.next, name) for name in names):
            self.features.append((kind, dict.fromkeys(names, True)))
            self.extensions |= {by} if by else set()
        return has_all

    def _find_subgroups(self, usual: int) -> None:
        """The first of `subgroups` is its usual width. Only those in `pinned` can be asked for."""
        names = "subgroupSizeControl", "computeFullSubgroups"
        kind = vk.PhysicalDeviceSubgroupSizeControlFeatures
        self.has_full_subgroups = self._enable(kind, *names, by=SIZE_CONTROL)
        self.pinned: list[int] = []
        if self.has_full_subgroups:
            sizes = self._properties(vk.PhysicalDeviceSubgroupSizeControlProperties)
            least = max(sizes.minSubgroupSize, THREADS // sizes.maxComputeWorkgroupSubgroups)
            if sizes.requiredSubgroupSizeStages & _COMPUTE_STAGE:
                self.pinned = [n for n in (8, 16, 32, 64) if least <= n <= sizes.maxSubgroupSize]
        # Metal chooses the width of other makers' GPUs for each kernel, and does not say which.
        if self.driver_id == _MOLTEN_VK and self.vendor != _APPLE:
            usual = 1
        self.subgroups = sorted(self.pinned, key=lambda size: size != usual) or [usual]

    def _matrix_shape(self) -> tuple[int, int, int] | None:
        """M, N and K of a product of float16 matrices that sums in float32."""
        if not (MATRICES in self._offered and self.has_full_subgroups):
            return None
        name = "GetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        shapes = [
            (each.MSize, each.NSize, each.KSize)
            for each in self.instance.listed(name, vk.CooperativeMatrixPropertiesKHR, self.handle)
            if (each.AType, each.BType, each.CType, each.ResultType, each.scope)
            == (_HALF, _HALF, _FLOAT, _FLOAT, _SUBGROUP_SCOPE)
            and {each.MSize, each.NSize, each.KSize} <= {8, 16}
        ]
        memory_model = "vulkanMemoryModel", "vulkanMemoryModelDeviceScope"
        is_usable = (
            shapes
            and self._enable(vk.PhysicalDeviceShaderFloat16Int8Features, "shaderFloat16")
            and self._enable(vk.PhysicalDeviceVulkanMemoryModelFeatures, *memory_model)
            and self._enable(
                vk.PhysicalDeviceCooperativeMatrixFeaturesKHR, "cooperativeMatrix", by=MATRICES
            )
        )
        return max(shapes) if is_usable else None

    def memory(self) -> tuple[list[tuple[int, int]], list[Heap]]:
        """Each type's flags and heap, and the heaps as they are now."""
        budget = vk.PhysicalDeviceMemoryBudgetPropertiesEXT()
        has_budget = _BUDGET in self._offered
        found = vk.chained(vk.PhysicalDeviceMemoryProperties2(), *[budget] * has_budget)
        self.instance.GetPhysicalDeviceMemoryProperties2(self.handle, byref(found))
        memory, heaps = found.memoryProperties, []
        for index, heap in enumerate(memory.memoryHeaps[: memory.memoryHeapCount]):
            free = min(budget.heapBudget[index], heap.size) - budget.heapUsage[index]
            # If it does not say what is in use, a tenth is left for a desktop.
            free = max(free, 0) if has_budget else heap.size * 9 // 10
            heaps.append(Heap(heap.size, free, bool(heap.flags & DEVICE_LOCAL)))
        types = memory.memoryTypes[: memory.memoryTypeCount]
        return [(each.propertyFlags, each.heapIndex) for each in types], heaps

    def usable_heaps(self) -> list[Heap]:
        """A card's own memory, or all of what an integrated GPU can reach."""
        _, heaps = self.memory()
        return heaps if self.is_unified else [max(heap for heap in heaps if heap.is_local)]


@cache
def physical_devices() -> tuple[PhysicalDevice, ...]:
    """Cards first, then integrated GPUs, then software. Raises SettingsError with no driver.

    A card that two drivers list comes once, under the better one.
    """
    instance = driver.load()
    try:
        handles = instance.listed("EnumeratePhysicalDevices", ctypes.c_void_p, instance.handle)
    except driver.VulkanError:  # a loader whose drivers all find nothing
        return ()
    found = sorted(
        (PhysicalDevice(instance, handle) for handle in handles),
        key=lambda each: (
            bool(each.obstacle),
            each.is_software,
            not each.is_discrete,
            each.driver_id in _TRANSLATED,
            each.driver_id in _MAKERS_OWN,
        ),
    )
    drivers = {(each.vendor, each.model): each.driver_id for each in reversed(found)}
    return tuple(each for each in found if drivers[each.vendor, each.model] == each.driver_id)
