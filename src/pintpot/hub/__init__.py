"""From a model's name to its files: a path, the demo, or a repository on the Hugging Face hub."""

from pintpot.hub.locate import read_headers, resolve_model

__all__ = ["read_headers", "resolve_model"]
