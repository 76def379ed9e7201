"""Images: from a file's bytes to pixels, and from pixels to embeddings."""

from pintpot.models.families.qwen35_vision import VisionModel
from pintpot.vision.encoder import VisionEncoder, encoder_tensors, measure_encoder, start_encoder
from pintpot.vision.find_mmproj import FoundEncoder, find_encoder
from pintpot.vision.image import PreparedImage, TokenRange, token_range
from pintpot.vision.reader import ImageReader

__all__ = [
    "FoundEncoder",
    "ImageReader",
    "PreparedImage",
    "TokenRange",
    "VisionEncoder",
    "VisionModel",
    "encoder_tensors",
    "find_encoder",
    "measure_encoder",
    "start_encoder",
    "token_range",
]
