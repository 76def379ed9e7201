"""What a model is made of, layer by layer, from its header alone."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pintpot.core.ops import Attention, DeltaNet, Experts, Fusion, Model, Norm
from pintpot.core.tensor import Tensor
from pintpot.formats.checkpoint import Checkpoint


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.data.nbytes for tensor in tensors)


def weights_in(tensors: Iterable[Tensor]) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors)


@dataclass
class ModelPart:
    """The matrices of one layer, or of the embedding or the head."""

    dense: list[Tensor] = field(default_factory=list)
    routed: list[Tensor] = field(default_factory=list)  # stacks of experts
    used_share: float = 0  # of each stack, by one token
    mixer: Attention | DeltaNet | None = None
    before_outputs: int | None = None  # if only this many of `dense` see all of a prompt's tokens

    def prompt_products(self) -> Iterator[tuple[Tensor, float]]:
        """How many products each matrix makes for one token of a prompt."""
        yield from ((each, weights_in([each])) for each in self.dense[: self.before_outputs])
        if self.before_outputs is None:
            yield from ((each, weights_in([each]) * self.used_share) for each in self.routed)


@dataclass(frozen=True)
class Inventory:
    context_length: int
    embedding: ModelPart
    layers: Sequence[ModelPart]
    head: ModelPart
    vocabulary: int = 0  # the tokenizer's entries
    calls_tools: bool = False
    # The MTP layer, which goes where the last one does.
    draft: ModelPart = field(default_factory=ModelPart)
    mappable: bool = True  # whether its weights could be read from disk again
    path: Path | None = None

    @property
    def has_experts(self) -> bool:
        return any(layer.routed for layer in self.layers)

    @property
    def head_sizes(self) -> set[int]:
        mixers = (layer.mixer for layer in self.layers)
        return {mixer.head_size for mixer in mixers if isinstance(mixer, Attention)}

    def in_ram(self, first_on_gpu: int, cpu_moe: int) -> list[Tensor]:
        """The matrices that a placement leaves in RAM."""
        tensors = [*self.embedding.dense]
        for index, layer in (*enumerate(self.layers), (len(self.layers) - 1, self.draft)):
            tensors += layer.dense if index < first_on_gpu else []
            tensors += layer.routed if index < max(first_on_gpu, cpu_moe) else []
        tensors += self.head.dense if first_on_gpu == len(self.layers) else []
        return list(dict.fromkeys(tensors))  # a head may be the embedding


def take_inventory(checkpoint: Checkpoint, model: Model) -> Inventory:
    embedding, head = ModelPart(), ModelPart()
    layers = [ModelPart(mixer=mixer) for mixer in model.mixers]
    model.begin(_MatrixCollector(embedding))
    for index, layer in enumerate(layers):
        model.advance(_MatrixCollector(layer), None, index)
    model.finish(_MatrixCollector(head), None)
    draft = ModelPart()
    if model.mtp:
        draft = ModelPart([model.mtp.head], mixer=model.mtp.attention)
        model.mtp.advance(_MatrixCollector(draft), None)
        # The last layer runs the start of it, and it may borrow the embedding and the head.
        layers[-1].dense = [each for each in layers[-1].dense if each not in draft.dense]
        draft.dense = [each for each in draft.dense if each not in embedding.dense + head.dense]
    entries = len(checkpoint.vocabulary.tokens) if checkpoint.vocabulary else 0
    calls_tools = "tools" in (checkpoint.chat_template or "")
    return Inventory(
        model.context_length,
        embedding,
        layers,
        head,
        entries,
        calls_tools,
        draft,
        checkpoint.mappable,
        checkpoint.path,
    )


@dataclass(frozen=True)
class _MatrixCollector:
    """Implements `ops.Ops` by noting each matrix that the forward pass hands it."""

    part: ModelPart

    def embed(self, table: Tensor, scale: float = 1) -> None:
        self.part.dense.append(table)

    def project(self, x: None, *matrices: Tensor) -> Sequence[None]:
        self.part.dense += matrices
        return [None] * len(matrices)

    def add_projection(self, total: None, x: None, matrix: Tensor) -> None:
        self.part.dense.append(matrix)

    def add_experts(self, total: None, x: None, experts: Experts) -> None:
        self.part.dense += experts.dense
        self.part.routed += experts.routed.matrices
        self.part.used_share = experts.used / experts.router.shape[0]

    def fuse(self, first: None, second: None, fusion: Fusion) -> None:
        self.part.dense.append(fusion.matrix)

    def outputs_after(self, x: None, block: Callable[[None], None]) -> None:
        block(x)

    def outputs(self, x: None) -> None:
        self.part.before_outputs = len(self.part.dense)

    def previous_hidden(self, x: None, norm: Norm) -> None: ...

    def store(self, keys: None, values: None, layer: Attention) -> None: ...

    def norm(self, x: None, norm: Norm) -> None: ...

    def swiglu(self, gate: None, up: None) -> None: ...

    def attend(self, queries: None, keys: None, values: None, layer: Attention) -> None: ...

    def delta_net(
        self, qkv: None, gate: None, alpha: None, beta: None, layer: DeltaNet
    ) -> None: ...
