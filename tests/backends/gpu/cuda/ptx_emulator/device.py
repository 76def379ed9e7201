"""The emulator as a `Device`. Commands run at once and in order, as under the interpreter."""

import ctypes
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

from pintpot.backends.gpu import CUDA
from pintpot.backends.gpu.cuda.compiler import CompileTarget, compile_kernels
from pintpot.backends.gpu.cuda.device import CudaDevice
from pintpot.backends.gpu.cuda.interpreter import InterpreterDevice
from pintpot.backends.gpu.device import OVERLAPPED_LAUNCHES
from tests.backends.gpu.cuda.ptx_emulator.grid import Grid
from tests.backends.gpu.cuda.ptx_emulator.memory import GlobalMemory
from tests.backends.gpu.cuda.ptx_emulator.program import KernelError, parse, ptx_in

MAX_GRID = 2**31 - 1, 65_535, 65_535


class PtxDevice(InterpreterDevice):
    launch = CudaDevice.launch  # so the emulator gets the very bytes that the driver would

    def __init__(self, arch):
        self.features = {OVERLAPPED_LAUNCHES} if arch >= 90 else set()
        self.launched = set()  # kernels
        self._target, self._memory = CompileTarget("cuda", arch), GlobalMemory()
        self._blocks, self._loaded, self._unfinished = [], {}, []
        self._cuda = SimpleNamespace(cuLaunchKernelEx=self._launch_kernel)
        self._streams = {"compute": 1, "copy": 2}

    def allocate_host(self, size):
        self._blocks.append(self._memory.allocate(size))
        return self._blocks[-1]

    def load(self, kernels):
        new = [kernel for kernel in kernels if kernel not in self._loaded]
        for kernel, binary in compile_kernels(new, self._target).items():
            self._loaded[kernel] = kernel, binary

    def _launch_kernel(self, reference, kernel, pointers, extra):
        config, program = reference._obj, _program(self._loaded[kernel][1].code)
        assert tuple(config.block) == (program.threads, 1, 1)
        assert all(0 < count <= most for count, most in zip(config.grid, MAX_GRID, strict=True))
        sizes = program.parameters.values()
        parameters = [ctypes.string_at(*each) for each in zip(pointers, sizes, strict=True)]
        unfinished = self._unfinished if config.attribute_count else None
        extent, shared_bytes = tuple(config.grid), config.shared_bytes
        grid = Grid(program, extent, shared_bytes, parameters, self._memory, unfinished)
        try:
            self._unfinished = grid.run()
        except KernelError as error:
            raise KernelError(f"{kernel.name}: {error}") from None
        self.launched.add(kernel)


@cache
def _program(cubin):
    return parse(ptx_in(cubin))


def platform_of(device):
    """With a real GPU's tiles."""
    return replace(CUDA, open=lambda _: device)
