"""An image that is ready for the encoder, and the size that it is given."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""[height, width, 3]: red, green, blue."""

DEFAULT_MIN_TOKENS = 64  # as Qwen recommends

# Attention's time grows with the square of the tokens. These keep a screenshot at its own size:
# 1920 x 1080 on the CPU, and 2560 x 1600 on a GPU.
MAX_TOKENS_ON_CPU, MAX_TOKENS_ON_GPU = 2048, 4096


@dataclass(frozen=True)
class PreparedImage:
    """Its tokens run row by row. If the first has position p, the one in row y and column x has
    (p, p + y, p + x), and the text after them starts at p + max(rows, columns)."""

    digest: bytes  # SHA-256 of the resized pixels, and of which encoder reads them
    rows: int  # of tokens
    columns: int
    pixels: Callable[[], Pixels] = field(compare=False, repr=False)  # may decode the file again

    @property
    def tokens(self) -> int:
        return self.rows * self.columns


@dataclass(frozen=True)
class TokenRange:
    """The tokens that one image may take. An image is resized to come within the range."""

    minimum: int
    maximum: int

    def grid(self, height: int, width: int, side: int) -> tuple[int, int]:
        """Rows and columns of tokens, each `side` pixels square, as transformers chooses them."""
        rows, columns = round(height / side), round(width / side)
        if rows * columns > self.maximum:
            shrink = math.sqrt(height * width / (self.maximum * side**2))
            rows, columns = (max(1, math.floor(n / shrink / side)) for n in (height, width))
        elif rows * columns < self.minimum:
            grow = math.sqrt(self.minimum * side**2 / (height * width))
            rows, columns = (math.ceil(n * grow / side) for n in (height, width))
        # For a thin image or a tight range, rounding can exceed what memory is sized for.
        while rows * columns > self.maximum:
            if columns == 1 or (rows > 1 and rows * width > columns * height):
                rows -= 1
            else:
                columns -= 1
        return rows, columns


def token_range(minimum: int | None, maximum: int | None, on_gpu: bool = False) -> TokenRange:
    """From the validated --image-min-tokens and --image-max-tokens. A default yields to a flag."""
    maximum = maximum or max(MAX_TOKENS_ON_GPU if on_gpu else MAX_TOKENS_ON_CPU, minimum or 0)
    return TokenRange(minimum or min(DEFAULT_MIN_TOKENS, maximum), maximum)
