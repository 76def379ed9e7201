"""The GPU back end: Triton kernels, recorded once for each shape of step and replayed.

Importing it, and `measure`, need neither Triton nor a driver.
"""

from pintpot.backends.gpu.cuda.compiler import missing
from pintpot.backends.gpu.cuda.driver import find_gpus, gpu_uuid
from pintpot.backends.gpu.executor.backend import GpuBackend
from pintpot.backends.gpu.executor.profile import KernelTime
from pintpot.backends.gpu.executor.usage import measure
from pintpot.backends.gpu.selfcheck.run import Check, check_gpu

DRIVER_BYTES = 640 << 20
"""What a GPU's context, kernels and graphs take beside our arenas. An estimate."""

__all__ = [
    "DRIVER_BYTES",
    "Check",
    "GpuBackend",
    "KernelTime",
    "check_gpu",
    "find_gpus",
    "gpu_uuid",
    "measure",
    "missing",
]
