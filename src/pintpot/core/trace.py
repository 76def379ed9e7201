"""What each layer of a model is made of, found by a dry run of its forward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pintpot.core.ops import Attention, DeltaNet, Experts, Fusion, Glu, Model, Norm
from pintpot.core.tensor import Tensor

LayerPart = Tensor | Attention | DeltaNet | Experts | Glu | Norm
"""A `Norm` is that of an `add_norm`."""


@dataclass
class LayerTrace:
    """`ops.Ops` that only note what they are given."""

    parts: list[LayerPart] = field(default_factory=list)  # that kernels compute with, in order
    dense: list[Tensor] = field(default_factory=list)  # with any embedding table
    routed: list[Tensor] = field(default_factory=list)  # stacks of experts
    experts: Experts | None = None
    keeps_outputs: bool = False
    before_outputs: int | None = None  # if only this many of `dense` see all of a step's tokens

    @property
    def tensors(self) -> list[Tensor]:
        return self.dense + self.routed

    @property
    def kind(self) -> object:
        """Equal for layers that need the same kernels."""
        windows = [part.window for part in self.parts if isinstance(part, Attention)]
        matrices = [
            (each.type, each.shape, each.scales and (each.scales.rows, each.scales.columns))
            for each in self.tensors
        ]
        return self.keeps_outputs, *windows, *matrices

    def embed(self, table: Tensor, scale: float = 1) -> None:
        self.dense.append(table)

    def norm(self, x: None, norm: Norm) -> None:
        pass

    def project(self, x: None, *matrices: Tensor) -> Sequence[None]:
        self.parts += matrices
        self.dense += matrices
        return [None] * len(matrices)

    def add_projection(self, total: None, x: None, matrix: Tensor) -> None:
        self.project(x, matrix)

    def zeros(self, like: None) -> None:
        pass

    def add_norm(self, total: None, x: None, norm: Norm, scale: float = 1) -> None:
        self.parts.append(norm)

    def glu(self, gate: None, up: None, glu: Glu) -> None:
        self.parts.append(glu)

    def soft_cap(self, logits: None, cap: float) -> None:
        pass

    def attend(self, queries: None, keys: None, values: None, layer: Attention) -> None:
        self.parts.append(layer)

    def delta_net(self, qkv: None, gate: None, alpha: None, beta: None, layer: DeltaNet) -> None:
        self.parts.append(layer)

    def add_experts(
        self, total: None, x: None, experts: Experts, router_input: None = None
    ) -> None:
        self.experts = experts
        self.project(x, *experts.dense)
        self.routed += experts.routed.matrices
        self.parts += *experts.routed.matrices, experts.routed.glu, experts

    def outputs(self, x: None) -> None:
        self.keeps_outputs = True
        self.before_outputs = len(self.dense)

    def outputs_after(self, x: None, block: Callable[[None], None]) -> None:
        self.keeps_outputs = True
        block(x)

    def previous_hidden(self, x: None, norm: Norm) -> None:
        pass

    def fuse(self, first: None, second: None, fusion: Fusion) -> None:
        self.project(first, fusion.matrix)

    def store(self, keys: None, values: None, layer: Attention) -> None:
        self.attend(None, keys, values, layer)


def trace_layers(model: Model) -> list[LayerTrace]:
    traces = [LayerTrace() for _ in model.mixers]
    for layer, trace in enumerate(traces):
        model.advance(trace, None, layer)
    return traces


def trace_mtp(model: Model) -> LayerTrace:
    """Empty if the model has no MTP layer."""
    trace = LayerTrace()
    if model.mtp:
        model.mtp.advance(trace, None)
    return trace
