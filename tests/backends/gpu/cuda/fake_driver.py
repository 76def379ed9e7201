"""A stand-in for libcuda, with C calling conventions: each stream is a thread, graphs are lists of
what was captured, and kernels run in the interpreter.

It can refuse a function, fail the call of a given number, hang, and keep WSL2's limits.
"""

import ctypes
import itertools
import math
import queue
import threading
import time
from ctypes import c_float, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from functools import partial

import numpy as np

from pintpot.backends.gpu import CUDA, INTERPRETER
from pintpot.backends.gpu.cuda import device, driver
from pintpot.backends.gpu.cuda.compiler import Binary
from pintpot.backends.gpu.cuda.interpreter import InterpreterDevice

UNSUPPORTED, LAUNCH_FAILED = 801, 719
_MEMORY_OPERATIONS = {"cuStreamWaitValue32_v2", "cuStreamWriteValue32_v2"}

COARSE_CUDA = replace(
    CUDA, kernel_set=INTERPRETER.kernel_set, plain_kernel_set=INTERPRETER.plain_kernel_set
)
"""The stand-in runs kernels in the interpreter, so it wants the interpreter's tiles."""


class Stream:
    def __init__(self, library):
        self.library, self.jobs, self.captured = library, queue.Queue(), None
        self.unsent = []  # WSL2 holds work back until it is asked about
        threading.Thread(target=self._work, daemon=True).start()

    def add(self, job):
        (self.unsent if self.captured is None else self.captured).append(job)
        if not self.library.wsl:
            self.send()

    def send(self):
        while self.unsent:
            self.jobs.put(self.unsent.pop(0))

    def _work(self):
        for job in iter(self.jobs.get, None):
            self.library.running.wait()
            try:
                if not self.library.fault:
                    job()
            except Exception as error:
                self.library.fault = error
            self.jobs.task_done()


class FakeLibrary:
    def __init__(self, memory=1 << 30):
        self.free, self.can_capture, self.graph_launches = memory, True, 0
        self.alive = {}  # by handle
        self.refused = set()  # functions' names
        self.ignored = set()  # those that succeed, and do nothing
        self.calls, self.failing_call = [], None  # their names, and the number of one that fails
        self.fault = None  # once there is one, every call fails
        self.sticky = False  # whether the failing call causes one
        self.running = threading.Event()  # cleared, the GPU hangs
        self.running.set()
        self.wsl, self.pinnable, self.pinned, self.contexts = False, math.inf, {}, 0
        self.gpu = InterpreterDevice()
        self._kernels, self._handles = [], itertools.count(1)
        self._text = ctypes.create_string_buffer(b"it went wrong")
        for name, types in driver._FUNCTIONS.items():
            method = getattr(self, name.removeprefix("cu").removesuffix("_v2"), lambda *_: 0)
            plain = [c_void_p if kind is ctypes.c_char_p else kind for kind in types]
            function = ctypes.CFUNCTYPE(c_int, *plain)(partial(self._call, name, method))
            function.__name__ = name
            setattr(self, name, function)

    def as_wsl2(self, pinnable):
        """Little can be pinned, there are no memory operations, and VRAM runs out late."""
        self.wsl, self.pinnable = True, pinnable
        self.refused |= _MEMORY_OPERATIONS

    def _call(self, name, method, *arguments):
        if name == "cuGetErrorString":
            return method(*arguments) or 0
        self.calls.append(name)
        if len(self.calls) - 1 == self.failing_call:
            self.fault = name if self.sticky else None
            if name == "cuStreamEndCapture":  # it ends the capture even so
                self.alive[arguments[0]].captured = None
            return LAUNCH_FAILED
        if self.fault:
            return LAUNCH_FAILED
        if name in self.ignored:
            return 0
        return UNSUPPORTED if name in self.refused else method(*arguments) or 0

    def install(self, patch):
        """`patch` is as `setattr`."""
        loaded = driver.Driver(self)
        patch(driver, "load", lambda: loaded)
        patch(device, "compile_kernels", self.compile_kernels)

    def compile_kernels(self, kernels, target):
        binaries = {}
        for kernel in kernels:
            names = tuple(sorted(name for name, _, _ in kernel.signature))
            binaries[kernel] = Binary(str(len(self._kernels)), names, 0, False, b"")
            self._kernels.append((kernel, names))
        return binaries

    def _new(self, out, thing, handle=None):
        handle = c_void_p.from_address(out).value = handle or next(self._handles)
        self.alive[handle] = thing

    def _drop(self, handle):
        del self.alive[handle]

    EventDestroy = ModuleUnload = GraphDestroy = GraphExecDestroy = _drop

    def StreamDestroy(self, stream):
        self.alive.pop(stream).jobs.put(None)

    def MemFree(self, address):
        self.free += self.alive.pop(address)

    def DevicePrimaryCtxRetain(self, out, device):
        self.contexts += 1

    def DevicePrimaryCtxRelease(self, device):
        self.contexts -= 1

    def DriverGetVersion(self, out):
        c_int.from_address(out).value = 13000

    def GetErrorString(self, code, out):
        c_void_p.from_address(out).value = ctypes.addressof(self._text)

    def DeviceGetCount(self, out):
        c_int.from_address(out).value = 1

    def DeviceGetName(self, out, size, device):
        ctypes.memmove(out, b"Fake\0", 5)

    def DeviceGetAttribute(self, out, attribute, device):
        c_int.from_address(out).value = {75: 8, 76: 6, 16: 4, 18: 0, 113: 1}[attribute]

    def DeviceTotalMem(self, out, device):
        c_size_t.from_address(out).value = 1 << 30

    def MemGetInfo(self, free, total):
        c_size_t.from_address(free).value = max(self.free, 0)
        self.DeviceTotalMem(total, 0)

    def MemAlloc(self, out, size):
        if size > self.free and not self.wsl:
            return driver.OUT_OF_MEMORY
        self.free -= size
        return self._new(out, size, self.gpu.allocate(size))

    def MemsetD8Async(self, address, value, size, stream):
        return driver.NOT_READY * (self.free < 0)

    def MemHostAlloc(self, out, size, flags):
        if sum(self.pinned.values()) + size > self.pinnable:
            return driver.OUT_OF_MEMORY
        c_void_p.from_address(out).value = address = self.gpu.allocate(size)
        return self.MemHostRegister(address, size, flags)

    def MemHostRegister(self, address, size, flags):
        if sum(self.pinned.values()) + size > self.pinnable:
            return driver.OUT_OF_MEMORY
        self.pinned[address] = size
        return 0

    def MemHostUnregister(self, address):
        del self.pinned[address]

    MemFreeHost = MemHostUnregister

    def MemcpyAsync(self, target, source, size, stream):
        if any(0 <= source - block.ctypes.data < block.size for block in self.gpu._blocks):
            self.alive[stream].add(partial(ctypes.memmove, target, source, size))
        else:  # the driver has read unpinned memory by the time it returns
            held = ctypes.string_at(source, size)
            self.alive[stream].add(partial(ctypes.memmove, target, held, size))

    def ModuleLoadData(self, out, code):
        self._new(out, "module")

    def ModuleGetFunction(self, out, module, entry):
        c_void_p.from_address(out).value = int(ctypes.string_at(entry)) + 1

    def LaunchKernelEx(self, config, function, pointers, extra):
        config = driver.LaunchConfig.from_address(config)
        kernel, names = self._kernels[function - 1]
        types = {name: kind for name, kind, _ in kernel.signature}
        values = {
            name: {"fp32": c_float, "i32": c_int}.get(types[name], c_uint64).from_address(at).value
            for name, at in zip(names, (c_void_p * len(names)).from_address(pointers), strict=True)
        }
        call = partial(self.gpu.run, kernel, tuple(config.grid), values)
        self.alive[config.stream].add(call)

    def StreamCreate(self, out, flags):
        self._new(out, Stream(self))

    def _ask(self):
        for each in self.alive.values():
            if isinstance(each, Stream):
                each.send()
        time.sleep(0.0002)  # or a caller that polls would keep the GIL from the streams

    def StreamQuery(self, stream):
        self._ask()
        busy = self.alive[stream].jobs.unfinished_tasks
        return LAUNCH_FAILED if self.fault else driver.NOT_READY * bool(busy)

    def EventQuery(self, event):
        self._ask()
        return driver.NOT_READY * bool(self.alive[event] and not self.alive[event].is_set())

    def EventCreate(self, out, flags):
        self._new(out, None)

    def EventRecord(self, event, stream):
        self.alive[event] = threading.Event()
        self.alive[stream].add(self.alive[event].set)

    def StreamWaitEvent(self, stream, event, flags):
        if self.alive[event]:
            self.alive[stream].add(self.alive[event].wait)

    def StreamWriteValue32(self, stream, address, value, flags):
        self.alive[stream].add(partial(setattr, c_uint32.from_address(address), "value", value))

    def StreamWaitValue32(self, stream, address, value, flags):
        def wait():
            while c_uint32.from_address(address).value != value and not self.fault:
                time.sleep(0.001)

        self.alive[stream].add(wait)

    def StreamBeginCapture(self, stream, mode):
        self.alive[stream].captured = []

    def StreamEndCapture(self, stream, out):
        jobs, self.alive[stream].captured = self.alive[stream].captured, None
        return self._new(out, jobs) if self.can_capture else UNSUPPORTED

    def GraphInstantiateWithFlags(self, out, graph, flags):
        self._new(out, list(self.alive[graph]))

    def GraphLaunch(self, graph, stream):
        self.graph_launches += 1
        for job in self.alive[graph]:
            self.alive[stream].add(job)

    def EventElapsedTime(self, out, began, ended):
        c_float.from_address(out).value = np.float32(1)
