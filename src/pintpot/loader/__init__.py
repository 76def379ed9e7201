"""From a model's name to a checked model. This is where hub/, formats/ and models/ meet."""

from pintpot.loader.find_mtp import with_mtp
from pintpot.loader.local import load_model, open_checkpoint, open_headers
from pintpot.loader.resolve import resolve_model

__all__ = ["load_model", "open_checkpoint", "open_headers", "resolve_model", "with_mtp"]
