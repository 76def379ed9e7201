"""Converting a layer's experts to one layout: three stacks, for gate, up and down."""

import os
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pintpot.core.tensor import Scales, Tensor
from pintpot.formats.files import damaged
from pintpot.formats.stored_tensor import StoredTensor


def split_gate_up(path: Path, fused: Tensor) -> list[Tensor]:
    """Views of the two halves of an `ffn_gate_up_exps`. Each expert's gate rows come first."""
    if len(fused.shape) != 3 or fused.shape[1] % 2:
        raise damaged(path, f"tensor {fused.name} has the shape {list(fused.shape)}")
    half = fused.shape[1] // 2
    return [
        replace(fused.rows(first, first + half), name=fused.name.replace("gate_up", part))
        for part, first in (("gate", 0), ("up", half))
    ]


def stack_experts(path: Path, name: str, experts: Mapping[int, StoredTensor]) -> Tensor:
    """Stacks one matrix for each expert. This needs a copy, as files put expert 10 before 2."""
    layouts = {
        (each.type, each.shape, each.scales and (each.scales.rows, each.scales.columns))
        for each in experts.values()
    }
    if len(layouts) != 1 or sorted(experts) != list(range(len(experts))):
        raise damaged(path, f"the experts of {name} are incomplete, or differ in type or shape")
    kind, shape, block = layouts.pop()
    sources = [experts[index] for index in range(len(experts))]

    def write(out: NDArray[np.uint8]) -> None:
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
            list(pool.map(lambda source, matrix: source.write(matrix), sources, out))

    values = [each.scales.values for each in sources if each.scales]
    scales = Scales(np.stack(values), *block) if block else None
    return StoredTensor(name, kind, (len(sources), *shape), write, scales).tensor()
