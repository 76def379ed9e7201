"""Where llama.cpp's converter moves the rows and columns of a Hugging Face tensor."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pintpot.formats.checkpoint import Checkpoint

Indices = NDArray[np.intp]


class Order(NamedTuple):
    """For each place in GGUF, the row or column that goes there. None: they stay as they are."""

    rows: Indices | None = None
    columns: Indices | None = None


def gguf_order(checkpoint: Checkpoint, name: str) -> Order:
    if checkpoint.row_order == "gguf" or not name.startswith("blk."):
        return Order()
    role, shape = name.split(".")[2], checkpoint.tensors[name].shape
    sizes = checkpoint.hyperparameters
    if checkpoint.architecture == "llama":
        if role not in ("attn_q", "attn_k"):
            return Order()
        # In each head, rows i and i + half become rows 2i and 2i + 1.
        halves = np.arange(shape[0]).reshape(-1, 2, sizes["attention.key_length"] // 2)
        return Order(rows=halves.swapaxes(1, 2).ravel())

    def tiled(length: int, head_size: int) -> Indices:
        """The value heads, which end the axis, take their key heads in turn and not in groups."""
        first = length - sizes["ssm.time_step_rank"] * head_size
        grouped = np.arange(first, length).reshape(sizes["ssm.group_count"], -1, head_size)
        return np.concatenate([np.arange(first), grouped.swapaxes(0, 1).ravel()])

    match role:
        case "attn_qkv" | "attn_gate" | "ssm_conv1d":
            return Order(rows=tiled(shape[0], sizes["ssm.state_size"]))
        case "ssm_alpha" | "ssm_beta":
            return Order(rows=tiled(shape[0], 1))
        case "ssm_a" | "ssm_dt":
            return Order(columns=tiled(shape[-1], 1))
        case "ssm_out":
            return Order(columns=tiled(shape[-1], sizes["ssm.state_size"]))
    return Order()
