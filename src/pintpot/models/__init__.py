"""Each family's forward pass, written once over `pintpot.ops`, and how its files are read."""

from pintpot.models.families import family_of
from pintpot.models.loading import gguf_order, has_mtp, load_model, open_checkpoint, open_headers

__all__ = ["family_of", "gguf_order", "has_mtp", "load_model", "open_checkpoint", "open_headers"]
