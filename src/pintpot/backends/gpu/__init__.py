"""The GPU back end: kernels recorded once for each shape of step, and replayed.

This module joins the executor to a platform. Importing it, and `measure`, need no driver or Triton.
"""

from dataclasses import replace
from functools import partial

from pintpot.backends.gpu.cuda.compiler import missing
from pintpot.backends.gpu.cuda.device import CudaDevice, check_stamp
from pintpot.backends.gpu.cuda.driver import find_gpus, gpu_uuid
from pintpot.backends.gpu.cuda.interpreter import InterpreterDevice
from pintpot.backends.gpu.cuda.kernel_set import TritonKernels
from pintpot.backends.gpu.executor.backend import GpuBackend
from pintpot.backends.gpu.executor.platform import Platform
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.executor.usage import measure
from pintpot.backends.gpu.selfcheck.run import check_first_start, check_gpu
from pintpot.backends.gpu.vulkan.platform import VULKAN
from pintpot.core.ops import Model
from pintpot.core.placement import Gpu, Placement
from pintpot.core.step import Capacity

__all__ = ["GpuBackend", "check_gpu", "find_gpus", "gpu_uuid", "measure", "missing"]

CUDA = Platform(
    CudaDevice,
    TritonKernels.for_gpu,
    check_stamp,
    "Update the NVIDIA driver",
    plain_kernel_set=partial(TritonKernels.for_gpu, fused=False),
)
INTERPRETER = replace(
    CUDA,
    open=lambda gpu: InterpreterDevice(),
    kernel_set=partial(TritonKernels.for_gpu, coarse=True),
    emulated=True,
    plain_kernel_set=partial(TritonKernels.for_gpu, coarse=True, fused=False),
)


def platform_for(device: str, gpu: Gpu | None = None) -> Platform:
    """What drives that GPU, or else the GPUs under that --device."""
    if (gpu.api if gpu else device) == "vulkan":
        return VULKAN
    return INTERPRETER if device == "interpret" else CUDA


def create_backend(
    model: Model, capacity: Capacity, placement: Placement, device: str, threads: int, pin: bool
) -> GpuBackend:
    platform = platform_for(device, placement.shares[0].gpu)
    plans = plan_stages(model, capacity, placement, platform)
    checked = () if platform.emulated else plans
    if without := {each for plan in checked for each in check_first_start(plan, platform, threads)}:
        platform = platform.without(without)
        plans = plan_stages(model, capacity, placement, platform)
    return GpuBackend(model, capacity, plans, platform, threads, pin)
