"""A stand-in for libcuda, with C calling conventions: each stream is a thread, graphs are lists of
what was captured, and kernels run in the interpreter."""

import ctypes
import itertools
import queue
import threading
import time
from ctypes import c_float, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from dataclasses import replace
from functools import partial

import numpy as np

from pintpot.backends.gpu import CUDA, INTERPRETER
from pintpot.backends.gpu.cuda import driver
from pintpot.backends.gpu.cuda.compiler import Binary
from pintpot.backends.gpu.cuda.interpreter import InterpreterDevice

UNSUPPORTED, LAUNCH_FAILED = 801, 719

COARSE_CUDA = replace(CUDA, kernel_set=INTERPRETER.kernel_set)
"""The stand-in runs kernels in the interpreter, so it wants the interpreter's tiles."""


class Stream:
    def __init__(self):
        self.jobs, self.captured, self.failure = queue.Queue(), None, None
        threading.Thread(target=self._work, daemon=True).start()

    def add(self, job):
        self.jobs.put(job) if self.captured is None else self.captured.append(job)

    def _work(self):
        while True:
            job = self.jobs.get()
            try:
                if not self.failure:
                    job()
            except Exception as error:
                self.failure = error
            self.jobs.task_done()


class FakeLibrary:
    def __init__(self, memory=1 << 30):
        self.free, self.can_capture, self.graph_launches = memory, True, 0
        self.alive = {}  # by handle
        self.refused = set()  # functions' names
        self.gpu = InterpreterDevice()
        self._kernels, self._handles = [], itertools.count(1)
        self._text = ctypes.create_string_buffer(b"it went wrong")
        for name, types in driver._FUNCTIONS.items():
            method = getattr(self, name.removeprefix("cu").removesuffix("_v2"), lambda *_: 0)
            plain = [c_void_p if kind is ctypes.c_char_p else kind for kind in types]
            function = ctypes.CFUNCTYPE(c_int, *plain)(partial(self._call, name, method))
            function.__name__ = name
            setattr(self, name, function)

    def _call(self, name, method, *arguments):
        return UNSUPPORTED if name in self.refused else method(*arguments) or 0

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

    MemFree = StreamDestroy = EventDestroy = ModuleUnload = GraphDestroy = GraphExecDestroy = _drop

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
        c_size_t.from_address(free).value = self.free
        self.DeviceTotalMem(total, 0)

    def MemAlloc(self, out, size):
        if size > self.free:
            return driver.OUT_OF_MEMORY
        self.free -= size
        return self._new(out, size, self.gpu.allocate(size))

    def MemHostAlloc(self, out, size, flags):
        c_void_p.from_address(out).value = self.gpu.allocate(size)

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
        self._new(out, Stream())

    def StreamQuery(self, stream):
        stream = self.alive[stream]
        return (
            LAUNCH_FAILED
            if stream.failure
            else driver.NOT_READY * bool(stream.jobs.unfinished_tasks)
        )

    def EventQuery(self, event):
        if any(isinstance(each, Stream) and each.failure for each in self.alive.values()):
            return LAUNCH_FAILED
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
            while c_uint32.from_address(address).value != value:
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
