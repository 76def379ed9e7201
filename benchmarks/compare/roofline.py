"""What a step has to read and multiply, counted from the model, under the CPU profile's names."""

import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from pintpot.backends.cpu.coarse_head import coarse_head_bytes
from pintpot.core.kv_codecs import CODECS
from pintpot.core.ops import Attention, DeltaNet, Experts
from pintpot.core.tensor import Tensor
from pintpot.loader import load_model, open_checkpoint
from pintpot.plan.search.routing import SKEW, touched_share
from tools.standin import routes_evenly


class Demands:
    """Stands in for `Ops`. An activation is only its number of rows."""

    def __init__(self, model: Path, tokens: int, depth: int, kv_type: str = "f16") -> None:
        self._tokens, self._depth, self._kv_type = tokens, depth, kv_type
        self.bytes, self.products = Counter[str](), Counter[str]()
        checkpoint = open_checkpoint(model)
        self._skew = 0 if routes_evenly(checkpoint.name) else SKEW
        load_model(checkpoint).forward(cast(Any, self))
        if copy := coarse_head_bytes(self._last):  # the head is the last matrix of a pass
            self.bytes["project"] -= self._last.data.nbytes - copy

    def embed(self, table: Tensor, scale: float = 1) -> int:
        return self._tokens

    def outputs(self, rows: int) -> int:
        return 1

    def norm(self, rows: int, _: object) -> int:
        return rows

    def zeros(self, rows: int, *_: object) -> int:
        return rows

    glu = add_norm = soft_cap = zeros

    def project(self, rows: int, *matrices: Tensor) -> Sequence[int]:
        self._multiply("project", matrices, read=1, rows=rows)
        self._last = matrices[0]
        return [rows] * len(matrices)

    def add_projection(self, total: int, rows: int, matrix: Tensor) -> None:
        self.project(rows, matrix)

    def attend(self, rows: int, keys: int, values: int, layer: Attention) -> int:
        stored = 2 * layer.kv_heads * CODECS[self._kv_type].head_bytes(layer.head_size)
        end = self._depth + rows
        most = layer.window or end
        self.bytes["attention"] += stored * min(end, most + rows - 1)
        seen = sum(min(length, most) for length in range(self._depth + 1, end + 1))
        self.products["attention"] += 2 * layer.heads * layer.head_size * seen
        return rows

    def delta_net(self, rows: int, gate: int, alpha: int, beta: int, layer: DeltaNet) -> int:
        """The state is written once and read twice for each token."""
        state = layer.value_heads * layer.head_size**2
        self.bytes["delta_net"] += 4 * state
        self.products["delta_net"] += 3 * state * rows
        return rows

    def add_experts(self, total: int, rows: int, experts: Experts, router_input: int = 0) -> None:
        self.project(rows, experts.router)
        share = experts.used / experts.router.shape[0]
        read = touched_share(rows, share, self._skew)
        self._multiply("experts", experts.routed.matrices, read, rows * share)
        if experts.shared:
            self.project(rows, experts.shared.gate)
            self._multiply("experts", experts.shared.block.matrices, read=1, rows=rows)

    def _multiply(self, name: str, matrices: Sequence[Tensor], read: float, rows: float) -> None:
        for matrix in matrices:
            self.bytes[name] += round(read * matrix.data.nbytes)
            self.products[name] += round(rows * math.prod(matrix.shape))
