"""A loaded model with its engine, tokenizer and chat template: text in, text out."""

from pintpot.engine import Progress
from pintpot.runtime.events import (
    Answer,
    Done,
    GenerationError,
    Piece,
    PreparedRequest,
    TextRequest,
)
from pintpot.runtime.loading import Loaded, load_backend
from pintpot.runtime.runtime import SAMPLING_NAMES, Runtime, start

__all__ = [
    "SAMPLING_NAMES",
    "Answer",
    "Done",
    "GenerationError",
    "Loaded",
    "Piece",
    "PreparedRequest",
    "Progress",
    "Runtime",
    "TextRequest",
    "load_backend",
    "start",
]
