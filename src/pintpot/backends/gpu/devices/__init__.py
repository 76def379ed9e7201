"""Where commands run: a CUDA card, or Triton's interpreter pretending to be one."""

from pintpot.backends.gpu.devices.protocol import Call, CaptureError, Device, Graph
from pintpot.placement import Card

__all__ = ["Call", "CaptureError", "Device", "Graph", "open_device"]


def open_device(kind: str, card: Card) -> Device:
    if kind == "interpret":
        from pintpot.backends.gpu.devices.interpreter import Interpreter

        return Interpreter()
    from pintpot.backends.gpu.devices.cuda import Cuda

    return Cuda(card)
