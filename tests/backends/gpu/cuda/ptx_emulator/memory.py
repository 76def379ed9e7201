"""Global memory. It is real RAM at its real address, so that the host can reach it too."""

import numpy as np

from tests.backends.gpu.cuda.ptx_emulator.program import KernelError

CAPACITY = 1 << 30  # only the pages that are touched cost anything
_GAP = 1 << 16  # at least, between allocations


class GlobalMemory:
    def __init__(self):
        raw = np.zeros(CAPACITY + _GAP, np.uint8)
        self.bytes = raw[-raw.ctypes.data % _GAP :][:CAPACITY]
        self.base, self.used = self.bytes.ctypes.data, 0
        self._starts, self._ends = np.zeros(1, np.int64), np.zeros(1, np.int64)

    def allocate(self, size):
        start = (self.used // _GAP + 2) * _GAP
        self.used = start + size
        assert self.used <= CAPACITY, "the emulated GPU is full"
        self._starts, self._ends = np.append(self._starts, start), np.append(self._ends, self.used)
        return self.bytes[start : self.used]

    def offsets(self, addresses, size):
        """Where those lie in `bytes`, if each is aligned and within an allocation."""
        offsets = addresses - self.base
        check_alignment(offsets, size)
        within = self._starts.searchsorted(offsets, "right") - 1
        if (stray := (offsets < 0) | (offsets > self._ends[within] - size)).any():
            raise KernelError(f"{addresses[stray][0]:#x} is outside every allocation")
        return offsets


def check_alignment(offsets, size):
    if (offsets & size - 1).any():
        raise KernelError(f"an access of {size} bytes is misaligned")


def gather(memory, offsets, size):
    """[offsets, size] bytes"""
    return memory.view(f"V{size}")[offsets // size].view(np.uint8).reshape(-1, size)


def scatter(memory, offsets, data):
    size = data.shape[1]
    memory.view(f"V{size}")[offsets // size] = data.view(f"V{size}")[:, 0]
