"""Bringing a layer's experts to one layout: a stack each for gate, up and down."""

from pathlib import Path

from pintpot.formats.checkpoint import Tensor
from pintpot.formats.files import damaged


def split_gate_up(path: Path, fused: Tensor) -> list[Tensor]:
    """Views of the two halves of an `ffn_gate_up_exps`. Each expert's gate rows come first."""
    if len(fused.shape) != 3 or fused.shape[1] % 2:
        raise damaged(path, f"tensor {fused.name} has the shape {list(fused.shape)}")
    experts, rows, columns = fused.shape
    half = rows // 2
    return [
        Tensor(fused.name.replace("gate_up", part), fused.type, (experts, half, columns), data)
        for part, data in (("gate", fused.data[:, :half]), ("up", fused.data[:, half:]))
    ]
