"""Images: from a file's bytes to pixels, and from pixels to embeddings."""

from pintpot.models.vision import VisionModel
from pintpot.vision.finding import Finding, find_tower
from pintpot.vision.picture import Picture, TokenRange, token_range
from pintpot.vision.reader import ImageReader
from pintpot.vision.tower import Tower, measure_tower, start_tower, tower_tensors

__all__ = [
    "Finding",
    "ImageReader",
    "Picture",
    "TokenRange",
    "Tower",
    "VisionModel",
    "find_tower",
    "measure_tower",
    "start_tower",
    "token_range",
    "tower_tensors",
]
