"""Each family's forward pass, written once over `pintpot.core.ops`, and how its files are read."""

from pintpot.models.attaching import attach_mtp_file, is_mtp_only
from pintpot.models.families import family_of
from pintpot.models.loading import (
    gguf_order,
    has_mtp,
    load_model,
    open_checkpoint,
    open_headers,
)

__all__ = [
    "attach_mtp_file",
    "family_of",
    "gguf_order",
    "has_mtp",
    "is_mtp_only",
    "load_model",
    "open_checkpoint",
    "open_headers",
]
