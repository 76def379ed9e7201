"""The CPU back end: the forward pass is recorded once, and native code replays it for each step."""

from pintpot._native import instruction_sets
from pintpot.backends.cpu.backend import CpuBackend, measure, read_bandwidth
from pintpot.backends.cpu.mlock import lock
from pintpot.backends.cpu.pipeline_stage import CpuStage

__all__ = ["CpuBackend", "CpuStage", "instruction_sets", "lock", "measure", "read_bandwidth"]
