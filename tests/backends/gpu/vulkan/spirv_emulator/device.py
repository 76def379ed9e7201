"""A Vulkan device whose dispatches the emulator runs. Memory and copies are still lavapipe's."""

import ctypes
import math
from copy import copy
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import numpy as np

from pintpot.backends.gpu.vulkan.device import VulkanDevice
from pintpot.backends.gpu.vulkan.physical import physical_devices
from pintpot.backends.gpu.vulkan.platform import VULKAN
from tests.backends.gpu.vulkan.spirv_emulator.memory import Memory
from tests.backends.gpu.vulkan.spirv_emulator.module import Module, ShaderError
from tests.backends.gpu.vulkan.spirv_emulator.workgroups import Workgroups

WORKGROUPS_AT_ONCE = 32


class EmulatedDevice(VulkanDevice):
    def __init__(self, physical, variants, matrix_shape):
        super().__init__(physical, variants)
        self.features, self.physical = set(), copy(physical)
        self.physical.matrix_shape = matrix_shape
        builds = {}  # each stands in for its pipeline
        pipelines = SimpleNamespace(
            handles=builds, load=lambda new: builds.update({each: each for each in new})
        )
        self._context = SimpleNamespace(pipelines=pipelines)
        self._memories, self._dispatches = {}, 0

    def launch(self, command, values, early):
        pieces = super().launch(command, values, early).pieces

        def call():
            self.synchronize(command.stream)
            for piece in pieces:
                piece.record(0)

        return call

    def _dispatch(self, build, packed, grid, buffer):
        self._dispatches += 1
        count = math.prod(grid)
        for first in reversed(range(0, count, WORKGROUPS_AT_ONCE)):
            numbers = np.arange(first, min(first + WORKGROUPS_AT_ONCE, count))
            facts = grid, numbers, build.subgroup, self._dispatches, self._find
            try:
                Workgroups(_module(build), packed, *facts).run()
            except ShaderError as error:
                raise ShaderError(f"{build.file}: {error}, with {dict(build.constants)}") from None

    def _find(self, addresses, size):
        """On lavapipe, a device address is the host's."""
        left = np.ones(addresses.size, bool)
        while left.any():
            address = addresses[left.argmax()]
            blocks = self._table, *self._space.blocks
            block = next((b for b in blocks if 0 <= address - b.address <= b.size - size), None)
            if not block:
                raise ShaderError("an access outside every allocation")
            if block not in self._memories:
                words = (ctypes.c_uint32 * (block.size // 4)).from_address(block.address)
                self._memories[block] = Memory("global memory", np.ctypeslib.as_array(words))
            own = (addresses >= block.address) & (addresses <= block.address + block.size - size)
            left &= ~own
            yield self._memories[block], block.address, own


@cache
def _module(build):
    return Module(build.code())


def emulated(variants, matrix_shape=None):
    """A platform."""
    return replace(
        VULKAN,
        open=lambda gpu: EmulatedDevice(physical_devices()[gpu.index], variants, matrix_shape),
    )
