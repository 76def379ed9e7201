"""The CPU back end: the forward pass is recorded once, and native code replays it for each step."""

from pintpot._native import instruction_sets
from pintpot.backends.cpu.backend import CpuBackend, measure, read_bandwidth
from pintpot.backends.cpu.first_layers import FirstLayers
from pintpot.backends.cpu.locking import lock

__all__ = ["CpuBackend", "FirstLayers", "instruction_sets", "lock", "measure", "read_bandwidth"]
