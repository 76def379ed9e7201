"""From a model's name to its files: a path, the demo, or a repository on the Hugging Face hub."""

from pintpot.hub.locate import read_headers, resolve_model
from pintpot.hub.mtp import with_mtp

__all__ = ["read_headers", "resolve_model", "with_mtp"]
