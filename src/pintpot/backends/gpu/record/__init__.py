"""Turns a forward pass into commands, for one shape of step."""

from pintpot.backends.gpu.record.recorder import Recorder
from pintpot.backends.gpu.record.recording import Recording, Resources

__all__ = ["Recorder", "Recording", "Resources"]
