"""Images for tests, and how far two results lie apart."""

import io

import numpy as np
from PIL import Image

from pintpot.vision import PreparedImage


def photo(width: int, height: int, seed: int = 0) -> Image.Image:
    """Smooth shapes under fine noise, so that both resizing and each pixel matter."""
    rng = np.random.default_rng(seed)
    shapes = Image.fromarray(rng.integers(200, size=(5, 6, 3), dtype=np.uint8))
    smooth = np.asarray(shapes.resize((width, height), Image.Resampling.BILINEAR))
    return Image.fromarray(smooth + rng.integers(56, size=smooth.shape, dtype=np.uint8))


def saved(image: Image.Image, format: str = "PNG", **options: object) -> bytes:
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def random_image(rows: int, columns: int, seed: int = 0) -> PreparedImage:
    return PreparedImage(
        b"", rows, columns, lambda: np.asarray(photo(32 * columns, 32 * rows, seed))
    )


def worst_error(found: np.ndarray, expected: np.ndarray) -> float:
    """Of any row, relative to its length."""
    assert found.shape == expected.shape
    lengths = np.linalg.norm(expected, axis=-1)
    return float((np.linalg.norm(found - expected, axis=-1) / lengths).max())
