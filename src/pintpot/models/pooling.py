"""Embedding models: which pooling one declares, and pooling its hidden states."""

import numpy as np
from gguf import PoolingType

from pintpot.core.ops import Floats, Pooling, PoolingKind
from pintpot.errors import IF_DAMAGED, ModelError
from pintpot.models.weights import Weights

_KINDS: dict[int, PoolingKind] = {
    PoolingType.MEAN: "mean",
    PoolingType.CLS: "cls",
    PoolingType.LAST: "last",
}


def load_pooling(weights: Weights) -> PoolingKind | None:
    declared = weights.size("pooling_type", 0, minimum=0)
    if declared == PoolingType.NONE:
        return None
    if declared not in _KINDS:
        raise weights.unsupported("a pooling other than mean, CLS or last, as a reranker does")
    if not weights.checkpoint.hyperparameters.get("attention.causal", True):
        raise weights.unsupported("attention that is not causal")
    if any(name.startswith("dense_") for name in weights.checkpoint.tensors):
        raise weights.unsupported("a dense layer after its pooling")
    return _KINDS[declared]


class Pooler:
    """Sums one text's normed hidden states. Implements `engine.request.Pooler`."""

    def __init__(self, pooling: Pooling) -> None:
        self.every_token = pooling.kind == "mean"
        self._norm = pooling.norm
        self._sum = np.zeros(len(pooling.norm.weight))
        self._end = 0

    def add(self, states: Floats, end: int) -> None:
        new = states[max(len(states) - (end - self._end), 0) :].astype(np.float64)
        self._end = max(self._end, end)
        if not np.isfinite(new).all():
            raise ModelError(f"The model's hidden states hold NaN or infinity. {IF_DAMAGED}")
        scales = np.sqrt(np.square(new).mean(axis=1, keepdims=True) + self._norm.epsilon)
        self._sum += (new / scales).sum(axis=0)

    def embedding(self, dimensions: int | None = None) -> Floats:
        """Its first `dimensions` numbers, at unit length."""
        pooled = (self._sum * self._norm.weight)[:dimensions]
        return np.asarray(pooled / (np.linalg.norm(pooled) or 1), np.float32)
