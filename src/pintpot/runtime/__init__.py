"""Where the layers are put together: settings in, and a model that takes and gives text out."""

from pintpot.runtime.events import Answer, Done, GenerationError, Job, Piece, TextRequest
from pintpot.runtime.loading import Loaded, load_backend
from pintpot.runtime.runtime import SAMPLING_NAMES, Runtime, start

__all__ = [
    "SAMPLING_NAMES",
    "Answer",
    "Done",
    "GenerationError",
    "Job",
    "Loaded",
    "Piece",
    "Runtime",
    "TextRequest",
    "load_backend",
    "start",
]
