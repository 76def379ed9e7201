"""What a model is made of, layer by layer, from its header alone."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pintpot.core.ops import Attention, DeltaNet, Model
from pintpot.core.tensor import Tensor
from pintpot.core.trace import LayerTrace, trace_layers
from pintpot.formats.checkpoint import Checkpoint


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
    embedding, head = LayerTrace(), LayerTrace()
    model.begin(embedding)
    layers = list(map(_part, trace_layers(model), model.mixers))
    model.finish(head, None)
    draft = ModelPart()
    if model.mtp:
        trace = LayerTrace(dense=[model.mtp.head])
        model.mtp.advance(trace, None)
        draft = _part(trace, model.mtp.attention)
        # The last layer runs the start of it, and it may borrow the embedding and the head.
        layers[-1].dense = [each for each in layers[-1].dense if each not in draft.dense]
        draft.dense = [each for each in draft.dense if each not in embedding.dense + head.dense]
    entries = len(checkpoint.vocabulary.tokens) if checkpoint.vocabulary else 0
    calls_tools = "tools" in (checkpoint.chat_template or "")
    return Inventory(
        model.context_length,
        _part(embedding),
        layers,
        _part(head),
        entries,
        calls_tools,
        draft,
        checkpoint.mappable,
        checkpoint.path,
    )


def _part(trace: LayerTrace, mixer: Attention | DeltaNet | None = None) -> ModelPart:
    used_share = trace.experts.used / trace.experts.router.shape[0] if trace.experts else 0
    return ModelPart(trace.dense, trace.routed, used_share, mixer, trace.before_outputs)
