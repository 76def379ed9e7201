"""Turns a forward pass into commands, for one shape of step."""

from pintpot.backends.gpu.cuda.record.recorder import CudaRecorder
from pintpot.backends.gpu.cuda.record.recording import Recording, Resources

__all__ = ["CudaRecorder", "Recording", "Resources"]
