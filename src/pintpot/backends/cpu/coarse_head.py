"""Which output heads are worth a small copy. native/ops/top_logits.h says how decoding uses it."""

import math

from pintpot.core.tensor import Tensor

BYTES_A_WEIGHT = 3.5 / 8
TILE_ROWS, GROUP = 16, 32  # as in native/kernels/coarse_head.h
LEAST_VOCABULARY = 8192  # in a smaller one, the best tokens' rows are too much of the head
LEAST_SAVING = 0.2  # of the head's bytes, to pay for scoring the best tokens again


def coarse_head_bytes(head: Tensor) -> int:
    """The size of the copy, or 0 if this head cannot have one or would gain nothing by it."""
    rows, columns = head.shape
    size = int(math.ceil(rows / TILE_ROWS) * TILE_ROWS * columns * BYTES_A_WEIGHT)
    is_possible = columns % GROUP == 0 and head.type != "FP8"
    is_faster = rows >= LEAST_VOCABULARY and size <= (1 - LEAST_SAVING) * head.data.nbytes
    return size if is_possible and is_faster else 0
