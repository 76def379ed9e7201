"""Where commands run: a CUDA GPU, or Triton's interpreter pretending to be one."""

from pintpot.backends.gpu.executor.device import Call, CaptureError, Device, Graph
from pintpot.core.placement import Gpu

__all__ = ["Call", "CaptureError", "Device", "Graph", "open_device"]


def open_device(kind: str, gpu: Gpu) -> Device:
    if kind == "interpret":
        from pintpot.backends.gpu.cuda.interpreter import Interpreter

        return Interpreter()
    from pintpot.backends.gpu.cuda.device import Cuda

    return Cuda(gpu)
