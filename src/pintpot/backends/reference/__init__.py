"""The plain numpy back end: slow, and short enough to check by eye."""

from pintpot.backends.reference.backend import ReferenceBackend, measure

__all__ = ["ReferenceBackend", "measure"]
