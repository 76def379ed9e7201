"""Routed experts that stay in RAM, computed by the CPU kernels on a GPU's behalf.

The two sides meet only in staging buffers, so the GPU's side can be part of a captured graph.
For each layer the GPU writes its inputs and routing, raises a flag, and waits for the answer's.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pintpot import _native
from pintpot.backends.cpu.errors import model_errors, resource_errors
from pintpot.backends.cpu.weights import native_feed_forward
from pintpot.core.ops import FeedForward, Floats


@dataclass(frozen=True)
class StagingBuffers:
    """C-contiguous views of memory that the GPU can reach. Its owner zeroes `flags` between steps.

    The GPU sets `flags[layer, 0, 0]` to 1 once the layer's inputs are there, and the CPU sets
    `flags[layer, 1, 0]` to 1 once its results are.
    """

    flags: NDArray[np.uint32]  # [layers, 2, 32]
    inputs: Floats  # [max rows, hidden]
    choices: NDArray[np.int32]  # [layers, max rows, used]; an id out of range is skipped
    shares: Floats  # [max rows, used]
    places: NDArray[np.int32]  # [layers, experts]; from 0 up, the GPU holds it and it is skipped
    results: Floats  # [max rows, hidden]: the sum of share * expert(input), over those not skipped


class HostExperts:
    """`blocks` has one stack of experts for each layer. Their types and widths may differ."""

    def __init__(
        self, blocks: Sequence[FeedForward], staging: StagingBuffers, threads: int
    ) -> None:
        max_rows, used = staging.shares.shape
        self._native = _describe(blocks, used, max_rows, threads)
        with resource_errors(self._native.scratch_bytes(), threads):
            self._native.start(staging)

    @staticmethod
    def scratch_bytes(blocks: Sequence[FeedForward], used: int, max_rows: int, threads: int) -> int:
        """What the constructor would allocate."""
        return _describe(blocks, used, max_rows, threads).scratch_bytes()

    def serve(self, first: int, rows: Sequence[int], timeout: float) -> int:
        """Wait for layer `first + i`, compute its first `rows[i]` rows and answer, for each i.

        Returns how many layers it answered: fewer than all if one wait took `timeout` seconds,
        and then it can be called again from there. Every thread spins meanwhile, without the GIL.
        """
        return self._native.serve(first, rows, timeout)

    def preload(self) -> None:
        """Start reading mapped weights in, and return. Call it only if they fit in memory."""
        self._native.preload()

    def close(self) -> None:
        vars(self).pop("_native", None)


def _describe(
    blocks: Sequence[FeedForward], used: int, max_rows: int, threads: int
) -> _native.HostExperts:
    experts = _native.HostExperts(_native.instruction_sets()[0], max_rows, used, threads)
    with model_errors():
        for block in blocks:
            experts.add_layer(native_feed_forward(experts, block))
    return experts
