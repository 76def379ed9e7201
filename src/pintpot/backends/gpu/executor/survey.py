"""What each layer of a model is made of, and whether the kernels can run it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from pintpot.backends.gpu.executor.sizes import power_of_two, ring_length
from pintpot.backends.gpu.executor.weights import MOST_EXPERTS
from pintpot.core.ops import Attention, DeltaNet, Experts, Fusion, Model, Norm
from pintpot.core.step import SHORT_SPAN
from pintpot.core.tensor import Tensor
from pintpot.errors import ModelError


@dataclass
class LayerSurvey:
    """`ops.Ops` that only take notes."""

    tensors: list[Tensor] = field(default_factory=list)
    experts: Experts | None = None
    keeps_outputs: bool = False

    @property
    def kind(self) -> object:
        """Equal for layers that need the same kernels."""
        return self.keeps_outputs, *(
            (each.type, each.shape, each.scales and (each.scales.rows, each.scales.columns))
            for each in self.tensors
        )

    def embed(self, table: Tensor, scale: float = 1) -> None:
        self.tensors.append(table)

    def norm(self, x: None, norm: Norm) -> None:
        pass

    def project(self, x: None, *matrices: Tensor) -> Sequence[None]:
        for matrix in matrices:
            _require(matrix.shape[-1] % 32 == 0, f"{matrix.name} is not a multiple of 32 wide")
        self.tensors += matrices
        return [None] * len(matrices)

    def add_projection(self, total: None, x: None, matrix: Tensor) -> None:
        self.project(x, matrix)

    def swiglu(self, gate: None, up: None) -> None:
        pass

    def attend(self, queries: None, keys: None, values: None, layer: Attention) -> None:
        _require_head_size(layer.head_size, 256)
        _require(layer.heads <= 64 * layer.kv_heads, "over 64 query heads share a KV head")
        norms = layer.query_norm, layer.key_norm
        _require(len({n and n.epsilon for n in norms}) == 1, "its query and key norms differ")

    def delta_net(self, qkv: None, gate: None, alpha: None, beta: None, layer: DeltaNet) -> None:
        _require_head_size(layer.head_size, 128)
        _require(len(layer.convolution) <= 8, "its convolution has over 8 taps")

    def add_experts(self, total: None, x: None, experts: Experts) -> None:
        self.experts = experts
        self.project(x, *experts.dense, *experts.routed.matrices)
        _require(experts.router.shape[0] <= MOST_EXPERTS, f"it has over {MOST_EXPERTS:,} experts")
        _require(experts.used <= 16, "it uses over 16 experts for a token")

    def outputs(self, x: None) -> None:
        self.keeps_outputs = True

    def outputs_after(self, x: None, block: Callable[[None], None]) -> None:
        self.keeps_outputs = True
        block(x)

    def carry(self, x: None, norm: Norm) -> None:
        pass

    def fuse(self, first: None, second: None, fusion: Fusion) -> None:
        self.project(first, fusion.matrix)

    def store(self, keys: None, values: None, layer: Attention) -> None:
        self.attend(None, keys, values, layer)


def survey(model: Model) -> list[LayerSurvey]:
    """Raises ModelError if the kernels cannot run the model."""
    layers = [LayerSurvey() for _ in model.mixers]
    for index, notes in enumerate(layers):
        model.advance(notes, None, index)
    return layers


def survey_drafter(model: Model) -> LayerSurvey:
    """Empty if the model has no MTP layer."""
    notes = LayerSurvey()
    if model.mtp:
        model.mtp.advance(notes, None)
        _require(slot_ring_length(model) > SHORT_SPAN, "its convolution has only one tap")
    return notes


def slot_ring_length(model: Model) -> int:
    """All of a slot's rings turn together."""
    lengths = (ring_length(mixer) for mixer in model.mixers if isinstance(mixer, DeltaNet))
    return next(lengths, SHORT_SPAN + 1)


def _require_head_size(size: int, most: int) -> None:
    _require(size == power_of_two(size) and 32 <= size <= most, f"its heads are {size} wide")


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise ModelError(f"The GPU kernels cannot run this model: {problem}. Use --device cpu.")
