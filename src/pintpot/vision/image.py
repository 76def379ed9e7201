"""An image that is ready for the encoder, and the size that it is given."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from pintpot.errors import SettingsError

Pixels = NDArray[np.uint8]
"""[height, width, 3]: red, green, blue."""

FEWEST_TOKENS, MOST_TOKENS = 64, 16_384
"""The range that the model's makers give."""

# Attention's time grows with the square of the tokens. These keep a screenshot at its own size:
# 1920 x 1080 on the CPU, and 2560 x 1600 on a GPU.
MOST_TOKENS_ON_CPU, MOST_TOKENS_ON_GPU = 2048, 4096


@dataclass(frozen=True)
class PreparedImage:
    """Its tokens run row by row. If the first has position p, the one in row y and column x has
    (p, p + y, p + x), and the text after them starts at p + `extent`."""

    digest: bytes  # SHA-256 of the resized pixels, and of which encoder reads them
    rows: int  # of tokens
    columns: int
    pixels: Callable[[], Pixels] = field(compare=False, repr=False)  # may decode the file again

    @property
    def tokens(self) -> int:
        return self.rows * self.columns

    @property
    def extent(self) -> int:
        return max(self.rows, self.columns)


@dataclass(frozen=True)
class TokenRange:
    """How many tokens one image takes. Others are resized into the range."""

    fewest: int
    most: int

    def grid(self, height: int, width: int, side: int) -> tuple[int, int]:
        """Rows and columns of tokens, each `side` pixels square, as transformers chooses them."""
        rows, columns = round(height / side), round(width / side)
        if rows * columns > self.most:
            shrink = math.sqrt(height * width / (self.most * side**2))
            rows, columns = (max(1, math.floor(n / shrink / side)) for n in (height, width))
        elif rows * columns < self.fewest:
            grow = math.sqrt(self.fewest * side**2 / (height * width))
            rows, columns = (math.ceil(n * grow / side) for n in (height, width))
        # That rounding can pass `most`, which memory is sized for: for a sliver, or a tight range.
        while rows * columns > self.most:
            if columns == 1 or (rows > 1 and rows * width > columns * height):
                rows -= 1
            else:
                columns -= 1
        return rows, columns


def token_range(fewest: int | None, most: int | None, on_gpu: bool = False) -> TokenRange:
    """From --image-min-tokens and --image-max-tokens. A default gives way to the other flag."""
    for flag, value in (("--image-min-tokens", fewest), ("--image-max-tokens", most)):
        if value is not None and not 1 <= value <= MOST_TOKENS:
            raise SettingsError(f"{flag} is {value}. Give a number from 1 to {MOST_TOKENS}.")
    most = most or max(MOST_TOKENS_ON_GPU if on_gpu else MOST_TOKENS_ON_CPU, fewest or 0)
    fewest = fewest or min(FEWEST_TOKENS, most)
    if fewest > most:
        raise SettingsError(
            f"--image-min-tokens is {fewest}, above --image-max-tokens, which is {most}. "
            "Lower the first, or raise the second."
        )
    return TokenRange(fewest, most)
