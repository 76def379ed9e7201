"""From a model's name to a checked model. This is where hub/, formats/ and models/ meet."""

from pintpot.loader.find_mtp import with_mtp
from pintpot.loader.local import has_mtp, load_model, open_checkpoint, open_headers
from pintpot.loader.resolve import read_headers, resolve_model

__all__ = [
    "has_mtp",
    "load_model",
    "open_checkpoint",
    "open_headers",
    "read_headers",
    "resolve_model",
    "with_mtp",
]
