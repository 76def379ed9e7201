"""`ops.Ops` in float32 numpy, on one span."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pintpot.backends.reference.codecs import round_trip
from pintpot.backends.reference.state import DeltaNetState, MtpStates, State
from pintpot.core.ops import (
    SWIGLU,
    Attention,
    DeltaNet,
    Experts,
    FeedForward,
    Fusion,
    Glu,
    Norm,
    Rope,
)
from pintpot.core.step import EMBEDDED, SHORT_SPAN, Span
from pintpot.core.tensor import Tensor
from pintpot.formats.quants import to_floats

# Always float32. numpy's stubs lose the type through most arithmetic.
Array = NDArray[Any]


@dataclass(frozen=True)
class ReferenceOps:
    state: State
    span: Span
    mtp_states: MtpStates | None = None

    def embed(self, table: Tensor, scale: float = 1) -> Array:
        tokens = self.span.tokens
        x = to_floats(table, np.maximum(tokens, 0)) * np.float32(scale)
        if self.span.embeddings is not None:
            x[tokens == EMBEDDED] = self.span.embeddings
        return x

    def norm(self, x: Array, norm: Norm) -> Array:
        scale: Array = norm.weight / np.sqrt((x * x).mean(-1, keepdims=True) + norm.epsilon)
        return x * scale

    def project(self, x: Array, *matrices: Tensor) -> Sequence[Array]:
        return [_matmul(x, matrix) for matrix in matrices]

    def add_projection(self, total: Array, x: Array, matrix: Tensor) -> None:
        total += _matmul(x, matrix)

    def zeros(self, like: Array) -> Array:
        return np.zeros_like(like)

    def add_norm(self, total: Array, x: Array, norm: Norm, scale: float = 1) -> None:
        total += self.norm(x, norm)
        total *= scale

    def glu(self, gate: Array, up: Array, glu: Glu) -> Array:
        gate, up = np.minimum(gate, glu.limit), up.clip(-glu.limit, glu.limit)
        opening = _sigmoid(gate * (glu.slope + glu.cubic * gate * gate))
        return np.asarray(gate * opening * (up + glu.offset))

    def soft_cap(self, logits: Array, cap: float) -> None:
        logits[...] = cap * np.tanh(logits / cap)

    def attend(self, queries: Array, keys: Array, values: Array, layer: Attention) -> Array:
        span, size, count = self.span, layer.head_size, len(queries)
        index = np.arange(span.start, span.start + count)
        positions = np.stack([index] * 3, axis=1) if span.positions is None else span.positions
        queries, gates = np.split(queries.reshape(count, layer.heads, -1), [size], axis=-1)
        keys, values = keys.reshape(count, -1, size), values.reshape(count, -1, size)
        if layer.query_norm:
            queries = self.norm(queries, layer.query_norm)
        if layer.key_norm:
            keys = self.norm(keys, layer.key_norm)
        if layer.value_norm:
            values = self.norm(values, layer.value_norm)
        queries, keys = (_apply_rope(x, positions, layer.rope) for x in (queries, keys))
        keys = round_trip(keys, self.state.capacity.key_codec)
        values = round_trip(values, self.state.capacity.value_codec)
        store = self.state.windows if layer.window else self.state
        keys, values = (  # [query head, token, size], up to the span's last token
            np.repeat(kept.swapaxes(0, 1), layer.heads // layer.kv_heads, axis=0)
            for kept in store.extend(layer, span, keys, values)
        )
        seen = np.arange(index[-1] + 1)[-keys.shape[1] :]
        scores = queries.swapaxes(0, 1) @ keys.swapaxes(1, 2) * layer.score_scale
        scores[:, seen > index[:, None]] = -np.inf
        if layer.window:
            scores[:, seen <= index[:, None] - layer.window] = -np.inf
        scores[..., seen < int(layer.skips_first)] = -np.inf
        if layer.sinks is not None:
            sinks = np.broadcast_to(layer.sinks[:, None, None], (layer.heads, count, 1))
            scores = np.concatenate([scores, sinks], axis=-1)
        out: Array = (_softmax(scores)[..., : len(seen)] @ values).swapaxes(0, 1)
        if layer.gated:
            out = out * _sigmoid(gates)
        return out.reshape(count, -1)

    def delta_net(
        self, qkv: Array, gate: Array, alpha: Array, beta: Array, layer: DeltaNet
    ) -> Array:
        size, slots = layer.head_size, self.state.delta_net[layer]
        history = [slots[self.span.slot][-1] if self.span.start else DeltaNetState.empty(layer)]
        decays = np.exp(layer.decay_rate * np.logaddexp(0, alpha + layer.decay_bias))
        out = np.empty((len(qkv), layer.value_heads, size), np.float32)

        def l2_norm(heads: Array) -> Array:
            length = np.sqrt((heads * heads).sum(-1, keepdims=True) + layer.norm.epsilon)
            return np.asarray(heads / length)[layer.key_head_of]

        for t, beta_t in enumerate(_sigmoid(beta)):
            conv_state = np.vstack([history[-1].conv_state, qkv[t]])
            convolved = (conv_state * layer.convolution).sum(axis=0)
            heads = (convolved * _sigmoid(convolved)).reshape(-1, size)
            query, key, value = np.split(heads, [layer.key_heads, 2 * layer.key_heads])
            query, key = l2_norm(query) * size**-0.5, l2_norm(key)
            state = history[-1].state * decays[t, :, None, None]
            delta = beta_t[:, None] * (value - np.einsum("hk,hkv->hv", key, state))
            state += key[:, :, None] * delta[:, None, :]
            out[t] = np.einsum("hk,hkv->hv", query, state)
            history = [*history[-SHORT_SPAN:], DeltaNetState(conv_state[1:], state)]
        slots[self.span.slot] = history
        return self.glu(gate, self.norm(out, layer.norm).reshape(gate.shape), SWIGLU)

    def add_experts(
        self, total: Array, x: Array, experts: Experts, router_input: Array | None = None
    ) -> None:
        logits = _matmul(x if router_input is None else router_input, experts.router)
        chosen = np.argsort(-logits, axis=1, kind="stable")[:, : experts.used]
        topk_weights = _softmax(np.take_along_axis(logits, chosen, axis=1))
        if experts.scales is not None:
            topk_weights *= experts.scales[chosen]
        for expert in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == expert)
            out = self._feed_forward(x[rows], experts.routed, expert)
            total[rows] += topk_weights[rows, ranks, None] * out
        if shared := experts.shared:
            total += _sigmoid(_matmul(x, shared.gate)) * self._feed_forward(x, shared.block)

    def outputs(self, x: Array) -> Array:
        return x[len(x) - self.span.outputs :].copy()

    def outputs_after(self, x: Array, block: Callable[[Array], None]) -> Array:
        outputs = self.outputs(x)
        block(outputs)
        block(x)
        return outputs

    def previous_hidden(self, x: Array, norm: Norm) -> Array:
        assert self.mtp_states
        return self.mtp_states.extend(self.span, self.norm(x, norm))

    def fuse(self, first: Array, second: Array, fusion: Fusion) -> Array:
        both = [self.norm(first, fusion.first_norm), self.norm(second, fusion.second_norm)]
        return _matmul(np.hstack(both), fusion.matrix)

    def store(self, keys: Array, values: Array, layer: Attention) -> None:
        width = layer.heads * layer.head_size * (2 if layer.gated else 1)
        with np.errstate(invalid="ignore"):  # a query that sees nothing; no result is kept
            self.attend(np.zeros((len(keys), width), np.float32), keys, values, layer)

    def _feed_forward(self, x: Array, block: FeedForward, *expert: int) -> Array:
        inner = self.glu(_matmul(x, block.gate, *expert), _matmul(x, block.up, *expert), block.glu)
        return _matmul(inner, block.down, *expert)


def _matmul(x: Array, matrix: Tensor, *expert: int) -> Array:
    product = np.asarray(x @ to_floats(matrix, *expert).T)
    return product if matrix.bias is None else product + matrix.bias[expert]


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -x)))


def _softmax(x: Array) -> Array:
    weights = np.exp(x - x.max(-1, keepdims=True))
    return np.asarray(weights / weights.sum(-1, keepdims=True))


def _apply_rope(heads: Array, positions: Array, rope: Rope) -> Array:
    pairs = np.arange(len(rope.frequencies))
    first, second = (2 * pairs, 2 * pairs + 1) if rope.adjacent else (pairs, pairs + len(pairs))
    angles = (positions[:, rope.axes] * rope.frequencies.astype(np.float64))[:, None]
    a, b, out = heads[..., first], heads[..., second], heads.copy()
    cos, sin = rope.magnitude * np.cos(angles), rope.magnitude * np.sin(angles)
    out[..., first] = a * cos - b * sin
    out[..., second] = b * cos + a * sin
    return out
