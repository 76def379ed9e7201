"""`ops.Ops` that compute nothing: each call appends a command to a native program."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from pintpot import _native
from pintpot._native import Value
from pintpot.backends.cpu.weights import native_feed_forward, native_weight
from pintpot.core.ops import Attention, DeltaNet, Experts, Fusion, Glu, Norm
from pintpot.core.tensor import Tensor

Part = tuple[int, int]
"""A run of a program's operations: the first, and one past the last."""


class Projection(NamedTuple):
    position: int
    x: Value
    matrix: Tensor


class CpuRecorder:
    def __init__(self, program: _native.Program) -> None:
        self._program = program
        self._fork: tuple[int, int, int] | None = None
        self._projections: dict[int, Projection] = {}  # by the position after each

    @property
    def position(self) -> int:
        return self._program.size()

    @property
    def last_projection(self) -> Projection | None:
        """The latest operation but for a soft cap, if it was a projection, as a head is."""
        return self._projections.get(self.position)

    def parts(self, every_row_is_output: bool) -> list[Part]:
        """What a step runs, of all that is recorded so far."""
        if not self._fork:
            return [(0, self.position)]
        fork, second, joint = self._fork
        return [
            (0, fork),
            (second, joint) if every_row_is_output else (fork, second),
            (joint, self.position),
        ]

    def new_input(self, width: int) -> Value:
        """Rows that the caller writes just before it runs the operations that follow."""
        return self._program.new_input(width)

    def keep(self, x: Value) -> Value:
        """For the caller to read after a run."""
        self._program.keep(x)
        return x

    def embed(self, table: Tensor, scale: float = 1) -> Value:
        return self._program.embed(self._weight(table), scale)

    def norm(self, x: Value, norm: Norm) -> Value:
        return self._program.norm(x, norm)

    def project(self, x: Value, *matrices: Tensor) -> Sequence[Value]:
        self._projections[self.position + 1] = Projection(self.position, x, matrices[0])
        return self._program.project(x, [self._weight(matrix) for matrix in matrices])

    def add_projection(self, total: Value, x: Value, matrix: Tensor) -> None:
        self._program.add_projection(total, x, self._weight(matrix))

    def zeros(self, like: Value) -> Value:
        return self._program.zeros(like)

    def add_norm(self, total: Value, x: Value, norm: Norm, scale: float = 1) -> None:
        self._program.add_norm(total, x, norm, scale)

    def glu(self, gate: Value, up: Value, glu: Glu) -> Value:
        return self._program.glu(gate, up, glu)

    def soft_cap(self, logits: Value, cap: float) -> None:
        if head := self.last_projection:
            self._projections[self.position + 1] = head
        self._program.soft_cap(logits, cap)

    def attend(self, queries: Value, keys: Value, values: Value, layer: Attention) -> Value:
        return self._program.attend(queries, keys, values, layer)

    def delta_net(
        self, qkv: Value, gate: Value, alpha: Value, beta: Value, layer: DeltaNet
    ) -> Value:
        return self._program.delta_net(qkv, gate, alpha, beta, layer)

    def add_experts(
        self, total: Value, x: Value, experts: Experts, router_input: Value | None = None
    ) -> None:
        program, shared = self._program, None
        router, routed = self._weight(experts.router), native_feed_forward(program, experts.routed)
        if expert := experts.shared:
            shared = self._weight(expert.gate), native_feed_forward(program, expert.block)
        scales = [] if experts.scales is None else experts.scales.tolist()
        program.add_experts(total, x, router, experts.used, routed, shared, router_input, scales)

    def outputs(self, x: Value) -> Value:
        return self._program.outputs(x)

    def top_logits(self, x: Value, head: Tensor, logits: Value) -> None:
        """An operation that can take the place of `project`, for spans that have a `top_k`."""
        self._program.top_logits(x, self._weight(head), logits)

    def outputs_after(self, x: Value, block: Callable[[Value], None]) -> Value:
        """Record the block twice, as outputs take the matvec. Decode runs only the first."""
        outputs = self.outputs(x)
        block(outputs)
        fork = self.position
        block(x)
        second = self.position
        self._program.scatter_outputs(x, outputs)
        self._fork = fork, second, self.position
        return outputs

    def previous_hidden(self, x: Value, norm: Norm) -> Value:
        return self._program.previous_hidden(x, norm)

    def fuse(self, first: Value, second: Value, fusion: Fusion) -> Value:
        both = self._program.concat_norms(first, fusion.first_norm, second, fusion.second_norm)
        return self.project(both, fusion.matrix)[0]

    def store(self, keys: Value, values: Value, layer: Attention) -> None:
        self._program.store(keys, values, layer)

    def expect_slots(self) -> None:
        """Have each step's slots checked, even if nothing recorded here keeps any."""
        self._program.expect_slots()

    def _weight(self, tensor: Tensor) -> _native.Weight:
        return native_weight(self._program, tensor)
