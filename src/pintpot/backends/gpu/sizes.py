"""Sizes on which the executor and every kernel set agree."""

from pintpot.core.ops import DeltaNet, Model
from pintpot.core.step import SHORT_SPAN

PARTIAL_ROWS = 2048
"""Rows times splits of the depth, at most: so scratch space does not grow with depth."""

MAX_SPLITS = 128

BLOCK_BITS = 30
"""An API that cannot allocate an arena whole takes blocks of up to 2 to this power bytes."""


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def cdiv(count: int, block: int) -> int:
    return -(-count // block)


def row_stride(width: int) -> int:
    """Floats between the rows of a product's results."""
    return cdiv(width, 32) * 32


def ring_length(layer: DeltaNet) -> int:
    """Of the ring buffer that holds the convolution's last inputs."""
    return len(layer.convolution) - 1 + SHORT_SPAN


def slot_ring_length(model: Model) -> int:
    """All of a slot's ring buffers share one cursor."""
    lengths = (ring_length(mixer) for mixer in model.mixers if isinstance(mixer, DeltaNet))
    return next(lengths, SHORT_SPAN + 1)


def partial_rows(rows: int) -> int:
    """Room for attention's results before its splits are merged."""
    return max(min(rows * MAX_SPLITS, PARTIAL_ROWS), rows)
