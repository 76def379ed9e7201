"""The CPU back end: the forward pass is recorded once, and native code replays it for each step."""

from pintpot._native import instruction_sets
from pintpot.backends.cpu.backend import CpuBackend, measure, read_bandwidth

__all__ = ["CpuBackend", "instruction_sets", "measure", "read_bandwidth"]
