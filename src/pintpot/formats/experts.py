"""Bringing a layer's experts to one layout: a stack each for gate, up and down."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pintpot.formats.checkpoint import Tensor
from pintpot.formats.files import damaged, hollow, release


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


def stack_experts(path: Path, name: str, experts: Mapping[int, Tensor], copy: bool) -> Tensor:
    """One stack from a matrix for each expert. It is a copy: files sort expert 10 before 2."""
    layouts = {(tensor.type, tensor.shape) for tensor in experts.values()}
    if len(layouts) != 1 or sorted(experts) != list(range(len(experts))):
        raise damaged(path, f"the experts of {name} are incomplete, or differ in shape")
    kind, shape = layouts.pop()
    matrices = [experts[index].data for index in range(len(experts))]
    data = np.stack(matrices) if copy else hollow((len(matrices), *matrices[0].shape))
    for matrix in matrices if copy else ():
        release(matrix)
    return Tensor(name, kind, (len(experts), *shape), data)
