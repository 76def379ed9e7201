"""How many blocks of a compiled kernel fit on one SM, from what the assembler gave it."""

import re
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from pintpot.backends.gpu.cuda.compiler import Binary

# Of one SM of an RTX 30, 40 or 50 card.
REGISTERS, WARPS, BLOCKS, SHARED_BYTES = 65_536, 48, 16, 102_400
SHARED_BYTES_RESERVED = 1024  # for each block


class Resources(NamedTuple):
    registers: int  # for each thread
    shared_bytes: int
    spilled_bytes: int
    warps: int

    @property
    def blocks_per_sm(self) -> int:
        """Each quarter of an SM gives whole warps their registers, in units of 256."""
        warps = 4 * (REGISTERS // 4 // (-(-self.registers // 8) * 256))
        by_shared = SHARED_BYTES // (self.shared_bytes + SHARED_BYTES_RESERVED)
        return min(min(warps, WARPS) // self.warps, by_shared, BLOCKS)


def inspect(binary: Binary, tool: str, flag: str) -> str:
    """What one of the CUDA tools that come with Triton prints for it."""
    spec = find_spec("triton")
    assert spec and spec.origin
    program = Path(spec.origin).parent / "backends/nvidia/bin" / tool
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.code)
        file.flush()
        return subprocess.check_output([program, flag, file.name], text=True)


def resources(binary: Binary, warps: int) -> Resources:
    usage = dict(re.findall(r"(\w+):(\d+)", inspect(binary, "cuobjdump", "-res-usage")))
    return Resources(int(usage["REG"]), binary.shared_bytes, int(usage["STACK"]), warps)
