"""The GPU back end: Triton kernels, recorded once for each shape of step and replayed.

Importing it, and `measure`, need neither Triton nor a driver.
"""

from pintpot.backends.gpu.backend import GpuBackend
from pintpot.backends.gpu.compiler import missing
from pintpot.backends.gpu.devices.driver import card_uuid, find_cards
from pintpot.backends.gpu.profile import KernelTime
from pintpot.backends.gpu.self_check import Check, check_card
from pintpot.backends.gpu.usage import measure

DRIVER_BYTES = 640 << 20
"""What a card's context, kernels and graphs take beside our arenas. An estimate."""

__all__ = [
    "DRIVER_BYTES",
    "Check",
    "GpuBackend",
    "KernelTime",
    "card_uuid",
    "check_card",
    "find_cards",
    "measure",
    "missing",
]
