"""A real GPU: memory, streams and graphs from the driver, and kernels from Triton's compiler."""

import ctypes
import hashlib
import logging
import mmap
import os
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from contextlib import ExitStack, suppress
from ctypes import addressof, byref, c_float, c_int, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from pintpot.backends.gpu.commands import KernelLaunch, Stream
from pintpot.backends.gpu.cuda import driver
from pintpot.backends.gpu.cuda.compiler import Binary, CompileTarget, compile_kernels, kernel_folder
from pintpot.backends.gpu.cuda.driver import CudaError, Driver, LaunchAttribute, LaunchConfig
from pintpot.backends.gpu.cuda.launch import TritonKernel
from pintpot.backends.gpu.device import (
    GRAPHS,
    MEMORY_OPERATIONS,
    OVERLAPPED_LAUNCHES,
    Call,
    CaptureError,
)
from pintpot.backends.gpu.waiting import DeviceTimeoutError, wait_until
from pintpot.core.placement import Gpu
from pintpot.errors import DeviceError, GpuFullError, GpuStartError

log = logging.getLogger(__name__)

_NON_BLOCKING, _THREAD_LOCAL, _NO_TIMING, _EQUAL = 1, 1, 2, 1
_PORTABLE, _MAPPED, _READ_ONLY = 1, 2, 8
_MAX_SHARED_BYTES, _CAN_PIN_READ_ONLY = 8, 113
_DEPENDENT_LAUNCH = LaunchAttribute(id=6, value=(1,))

# Freeing pinned memory waits for the GPU, which in the middle of a step may be waiting for us.
_dropped: SimpleQueue[tuple[Driver, int, int, int]] = SimpleQueue()


@dataclass
class CudaGraph:
    cuda: Driver
    executable: int
    stream: int

    def launch(self) -> None:
        self.cuda.cuGraphLaunch(self.executable, self.stream)

    def close(self) -> None:
        with suppress(CudaError):
            self.cuda.cuGraphExecDestroy(self.executable)


class CudaDevice:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._cuda = gpu, driver.load()
        self._handle = self._cuda.get("cuDeviceGet", gpu.index, kind=c_int)
        self._held, self._hung, self._host_bytes = ExitStack(), False, 0
        self._events: dict[str, int] = {}
        self._loaded: dict[TritonKernel, tuple[int, Binary]] = {}
        self.features = {GRAPHS, MEMORY_OPERATIONS}
        # Graphs keep programmatic dependent launch only from CUDA 12.3 on.
        if gpu.capability >= 90 and driver.version(self._cuda) >= 12030:
            self.features.add(OVERLAPPED_LAUNCHES)
        # A launch that blocks would wait for the CPU, which only starts once it returns.
        if os.environ.get("CUDA_LAUNCH_BLOCKING", "0") != "0":
            self.features.remove(GRAPHS)
        try:
            self._context = self._cuda.get("cuDevicePrimaryCtxRetain", self._handle)
            self._release("cuDevicePrimaryCtxRelease_v2", self._handle)
            self.make_current()
            self._streams = {
                stream: self._create("cuStreamCreate", "cuStreamDestroy_v2", _NON_BLOCKING)
                for stream in ("compute", "copy")
            }
        except CudaError as error:
            self._held.close()
            raise GpuStartError(
                f"{gpu.name} cannot be opened ({error.cause})",
                "Close other programs that use it, or use --device cpu.",
            ) from None

    def _release(self, function: str, handle: int) -> None:
        self._held.callback(self._try, function, handle)

    def _try(self, function: str, handle: int) -> None:
        with suppress(CudaError):  # after a kernel's fault, every call fails
            getattr(self._cuda, function)(handle)

    def _create(self, create: str, destroy: str, *arguments: object) -> int:
        handle: int = self._cuda.get(create, *arguments)
        self._release(destroy, handle)
        return handle

    def make_current(self) -> None:
        self._cuda.cuCtxSetCurrent(self._context)

    def allocate(self, size: int, boundaries: Sequence[int] = ()) -> int:
        try:
            address = self._create("cuMemAlloc_v2", "cuMemFree_v2", max(size, 256))
            self._cuda.cuMemsetD8Async(address, 0, size, self._streams["compute"])
        except CudaError as error:
            # WSL2 grants more than it has, and is "not ready" once that is used.
            if error.code not in (driver.OUT_OF_MEMORY, driver.NOT_READY):
                raise
            raise GpuFullError(
                f"{self._gpu.name} has no room for another {size / 2**30:.1f} GiB, with "
                f"{self._memory()[0] / 2**30:.1f} GiB free",
                "Close other programs that use it, lower -c, or raise --n-cpu-moe.",
            ) from None
        return address

    def allocate_host(self, size: int) -> NDArray[np.uint8]:
        cuda, handle = self._cuda, self._handle
        _free_dropped()
        # Logits that a caller still holds keep this memory, and so the context, alive.
        context = cuda.get("cuDevicePrimaryCtxRetain", handle)
        try:
            address = cuda.get("cuMemHostAlloc", size, _PORTABLE | _MAPPED)
        except CudaError as error:
            cuda.cuDevicePrimaryCtxRelease_v2(handle)
            if error.code != driver.OUT_OF_MEMORY:
                raise
            raise GpuFullError(
                f"{size / 2**20:.0f} MiB of RAM cannot be page-locked ({error.cause})",
                "Lower -ub or -np.",
            ) from None
        self._host_bytes += size
        block = (ctypes.c_ubyte * size).from_address(address)
        weakref.finalize(block, _dropped.put, (cuda, handle, context, address))
        array: NDArray[np.uint8] = np.ctypeslib.as_array(block)
        array[:] = 0
        return array

    def pin(self, arrays: Sequence[NDArray[np.uint8]]) -> bool:
        ranges: list[list[int]] = []
        for low, high in sorted(map(byte_bounds, arrays)):
            low, high = low - low % mmap.PAGESIZE, high + -high % mmap.PAGESIZE
            if ranges and low <= ranges[-1][1]:
                ranges[-1][1] = max(ranges[-1][1], high)
            else:
                ranges.append([low, high])
        if not self._gpu.can_pin(self._host_bytes + sum(high - low for low, high in ranges)):
            return False  # the plan has said so. Trying can make the driver's later calls fail
        # Without this ability, only weights that --no-mmap has copied can be pinned.
        can_read_only = self._cuda.get(
            "cuDeviceGetAttribute", _CAN_PIN_READ_ONLY, self._handle, kind=c_int
        )
        flags = _PORTABLE | (_READ_ONLY if can_read_only else 0)
        try:
            with ExitStack() as pinned:
                for low, high in ranges:
                    self._cuda.cuMemHostRegister_v2(low, high - low, flags)
                    pinned.callback(self._try, "cuMemHostUnregister", low)
                self._held.enter_context(pinned.pop_all())
        except CudaError as error:
            log.warning(
                "The experts in RAM cannot be page-locked (%s), so long prompts will be slower. "
                "--no-mmap may help.",
                error.cause,
            )
            return False
        return True

    def load(self, kernels: Collection[TritonKernel]) -> None:
        new = [kernel for kernel in kernels if kernel not in self._loaded]
        target = CompileTarget("cuda", self._gpu.capability)
        for kernel, binary in compile_kernels(new, target).items():
            module = self._create("cuModuleLoadData", "cuModuleUnload", binary.code)
            function = self._cuda.get("cuModuleGetFunction", module, binary.entry.encode())
            self._cuda.cuFuncSetAttribute(function, _MAX_SHARED_BYTES, binary.shared_bytes)
            self._loaded[kernel] = function, binary

    def launch(self, command: KernelLaunch, values: Mapping[str, int | float], early: bool) -> Call:
        function, binary = self._loaded[command.kernel]
        # Eight bytes for each, read from the low end. Triton adds two pointers that stay null.
        words = (c_uint64 * (len(values) + 2))(*(_bits(values[n]) for n in binary.parameters))
        first = addressof(words)
        pointers = (c_void_p * len(words))(*range(first, first + 8 * len(words), 8))
        config = LaunchConfig(
            (*command.grid, 1, 1)[:3],
            (32 * command.kernel.warps, 1, 1),
            binary.shared_bytes,
            self._streams[command.stream],
            ctypes.pointer(_DEPENDENT_LAUNCH),
            early and binary.awaits,
        )
        call = partial(self._cuda.cuLaunchKernelEx, byref(config), function, pointers, None)
        vars(call)["words"] = words  # `pointers` does not keep it alive
        return call

    def copy(self, target: int, source: int, size: int, stream: Stream) -> Call:
        return partial(self._cuda.cuMemcpyAsync, target, source, size, self._streams[stream])

    def _event(self, name: str, flags: int = _NO_TIMING) -> int:
        if name not in self._events:
            self._events[name] = self._create("cuEventCreate", "cuEventDestroy_v2", flags)
        return self._events[name]

    def record_event(self, name: str, stream: Stream) -> Call:
        return partial(self._cuda.cuEventRecord, self._event(name), self._streams[stream])

    def wait_event(self, name: str, stream: Stream) -> Call:
        return partial(self._cuda.cuStreamWaitEvent, self._streams[stream], self._event(name), 0)

    def write_flag(self, address: int) -> Call:
        return partial(self._cuda.cuStreamWriteValue32_v2, self._streams["compute"], address, 1, 0)

    def wait_flag(self, address: int) -> Call:
        stream = self._streams["compute"]
        return partial(self._cuda.cuStreamWaitValue32_v2, stream, address, 1, _EQUAL)

    def capture(self, calls: Sequence[Call]) -> CudaGraph:
        cuda, stream, graph = self._cuda, self._streams["compute"], c_void_p()
        try:
            cuda.cuStreamBeginCapture_v2(stream, _THREAD_LOCAL)
            try:
                for call in calls:
                    call()
            finally:
                cuda.cuStreamEndCapture(stream, byref(graph))
            return CudaGraph(cuda, cuda.get("cuGraphInstantiateWithFlags", graph, 0), stream)
        except CudaError as error:
            raise CaptureError(f"CUDA graphs cannot be captured ({error.cause})") from None
        finally:
            if graph.value:
                self._try("cuGraphDestroy", graph.value)

    def is_idle(self, stream: Stream) -> bool:
        return bool(self._cuda.cuStreamQuery(self._streams[stream]) == 0)

    def synchronize(self, stream: Stream) -> None:
        self._wait(self._cuda.cuStreamQuery, self._streams[stream])

    def synchronize_event(self, event: str) -> None:
        self._wait(self._cuda.cuEventQuery, self._event(event))

    def _wait(self, query: Callable[[int], int], handle: int) -> None:
        if self._hung:
            raise DeviceTimeoutError
        try:
            wait_until(lambda: query(handle) == 0)
        except DeviceTimeoutError:
            self._hung = True
            raise

    def time(self, calls: Sequence[Call]) -> float:
        graph, times = self.capture(calls), []
        began, ended = self._event("began", 0), self._event("ended", 0)
        for _ in range(3):
            graph.launch()  # keeps the GPU busy until the timed one is queued
            self._cuda.cuEventRecord(began, graph.stream)
            graph.launch()
            self._cuda.cuEventRecord(ended, graph.stream)
            self.synchronize("compute")
            times.append(self._cuda.get("cuEventElapsedTime", began, ended, kind=c_float) / 1000)
        graph.close()
        return float(min(times))

    def _memory(self) -> tuple[int, int]:
        free, total = c_size_t(), c_size_t()
        self._cuda.cuMemGetInfo_v2(byref(free), byref(total))
        return free.value, total.value

    def memory_used(self) -> int:
        self.make_current()
        free, total = self._memory()
        return total - free

    def close(self) -> None:
        with suppress(DeviceError):
            self.make_current()
            self.synchronize("compute")
            self.synchronize("copy")
        if not self._hung:  # freeing would wait for it
            self._held.close()
            _free_dropped()


def check_stamp(gpu: Gpu, kernels: Set[TritonKernel]) -> Path:
    facts = driver.gpu_uuid(gpu.index), driver.version(driver.load()), sorted(map(repr, kernels))
    return kernel_folder() / f"checked-{hashlib.sha256(repr(facts).encode()).hexdigest()[:24]}"


def _bits(value: int | float) -> int:
    return int(np.float32(value).view(np.uint32)) if isinstance(value, float) else value % 2**64


def _free_dropped() -> None:
    with suppress(Empty):
        while True:
            cuda, handle, context, address = _dropped.get_nowait()
            with suppress(CudaError):
                cuda.cuCtxPushCurrent_v2(context)
                try:
                    cuda.cuMemFreeHost(address)
                finally:
                    cuda.get("cuCtxPopCurrent_v2")
                    cuda.cuDevicePrimaryCtxRelease_v2(handle)
