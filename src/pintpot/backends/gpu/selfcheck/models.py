"""One-layer models for checking kernels: tiny random ones, and single layers of a real one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np

from pintpot.backends.gpu.sizes import cdiv
from pintpot.core.ops import (
    GEGLU,
    Attention,
    DeltaNet,
    Drafter,
    Experts,
    FeedForward,
    Glu,
    Model,
    Norm,
    Ops,
    Pooling,
    Rope,
    Rows,
    SharedExpert,
)
from pintpot.core.tensor import Scales, Tensor
from pintpot.formats import dequantize
from pintpot.formats.quants import QUANT_TYPES

WIDTH = 256

# The bytes at which a block has its float16 scales, unless it has just one, at its start.
_SCALES_AT = {"Q2_K": [80, 82], "Q3_K": [108], "Q6_K": [208]}
_SCALES_AT |= {name: [0, 2] for name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K", "TQ3_1S", "TQ4_1S")}


class OneLayer:
    """The parts of `ops.Model` that every such model shares."""

    vocab_size = hidden_size = WIDTH
    context_length = 1 << 20
    weight_bytes = decode_bytes = 0
    mixers: Sequence[Attention | DeltaNet]
    mtp: Drafter | None = None
    pooling: Pooling | None = None

    def forward(self: Model, ops: Ops[Rows]) -> Rows:
        return self.finish(ops, self.advance(ops, self.begin(ops), 0))


class LayerSlice(OneLayer):
    """A model's embedding, one of its layers, and its head."""

    def __init__(self, model: Model, layer: int) -> None:
        self._model, self._layer = model, layer
        self.vocab_size, self.hidden_size = model.vocab_size, model.hidden_size
        self.mixers, self.pooling = [model.mixers[layer]], model.pooling
        self.mtp = model.mtp if layer == len(model.mixers) - 1 else None

    def begin(self, ops: Ops[Rows]) -> Rows:
        return self._model.begin(ops)

    def advance(self, ops: Ops[Rows], x: Rows, layer: int) -> Rows:
        x = self._model.advance(ops, x, self._layer)
        return x if self._layer == len(self._model.mixers) - 1 else ops.outputs(x)

    def finish(self, ops: Ops[Rows], x: Rows) -> Rows:
        return self._model.finish(ops, x)


@dataclass
class RandomModel(OneLayer):
    """Its embedding is small, so that its blocks' own results dominate the hidden states."""

    mixer: Attention | DeltaNet
    inputs: Sequence[Tensor]
    output: Tensor
    feed_forward: Experts | FeedForward
    head: Tensor
    embedding: Tensor
    norm: Norm

    def __post_init__(self) -> None:
        self.mixers = [self.mixer]
        self.vocab_size, self.hidden_size = self.head.shape

    def begin(self, ops: Ops[Rows]) -> Rows:
        return ops.embed(self.embedding)

    def advance(self, ops: Ops[Rows], x: Rows, layer: int) -> Rows:
        a, b, c, *d = ops.project(ops.norm(x, self.norm), *self.inputs)
        if isinstance(self.mixer, Attention):
            ops.add_projection(x, ops.attend(a, b, c, self.mixer), self.output)
        else:
            ops.add_projection(x, ops.delta_net(a, b, c, d[0], self.mixer), self.output)
        u, block = ops.norm(x, self.norm), self.feed_forward
        if isinstance(block, Experts):
            ops.add_experts(x, u, block)
        else:
            gate, up = ops.project(u, block.gate, block.up)
            ops.add_projection(x, ops.glu(gate, up, block.glu), block.down)
        return ops.outputs(x)

    def finish(self, ops: Ops[Rows], x: Rows) -> Rows:
        return ops.project(ops.norm(x, self.norm), self.head)[0]


class PostNormModel(RandomModel):
    """Each block's result is normed before it is added, and the logits are capped."""

    def advance(self, ops: Ops[Rows], x: Rows, layer: int) -> Rows:
        assert isinstance(self.mixer, Attention) and isinstance(self.feed_forward, Experts)
        queries, keys = ops.project(ops.norm(x, self.norm), *self.inputs[:2])
        (mixed,) = ops.project(ops.attend(queries, keys, keys, self.mixer), self.output)
        ops.add_norm(x, mixed, self.norm)
        x = ops.outputs(x)
        total, routing = ops.zeros(x), self._router_norm
        ops.add_experts(total, ops.norm(x, self.norm), self.feed_forward, ops.norm(x, routing))
        ops.add_norm(x, total, self.norm, 0.7)
        return x

    @cached_property
    def _router_norm(self) -> Norm:
        return replace(self.norm, weight=-self.norm.weight)

    def finish(self, ops: Ops[Rows], x: Rows) -> Rows:
        ops.soft_cap(logits := super().finish(ops, x), 2.0)
        return logits


class RandomWeights:
    def __init__(self, seed: int = 0) -> None:
        self._random = np.random.default_rng(seed)

    def floats(self, *shape: int, mean: float = 0, spread: float = 1) -> np.ndarray:
        return (mean + spread * self._random.standard_normal(shape)).astype(np.float32)

    def norm(self, width: int) -> Norm:
        return Norm(self.floats(width, mean=1.2, spread=0.2), 1e-6)

    def tensor(self, type_name: str, *shape: int, gain: float = 1) -> Tensor:
        spread = gain / shape[-1] ** 0.5
        if type_name in ("FP8", "NVFP4"):
            return self._scaled(type_name, shape, spread)
        if type_name not in ("F32", "F16", "BF16"):
            data = self._blocks(type_name, int(np.prod(shape)), spread)
        elif type_name == "BF16":
            data = (self.floats(*shape, spread=spread).view(np.uint32) >> 16).astype(np.uint16)
        else:
            data = self.floats(*shape, spread=spread).astype("f2" if type_name == "F16" else "f4")
        return Tensor(type_name, type_name, shape, data.view(np.uint8).reshape(*shape[:-1], -1))

    def _scaled(self, type_name: str, shape: tuple[int, ...], spread: float) -> Tensor:
        """As published: E4M3 numbers up to 448, and scales apart that differ widely."""
        *stack, rows, columns = shape
        row_bytes = QUANT_TYPES[type_name].row_bytes(columns)
        data = self._random.integers(256, size=(*stack, rows, row_bytes), dtype=np.uint8)
        if type_name == "FP8":
            block = 128, 128
            data[data & 127 == 127] = 0  # NaN
        else:
            block = rows, columns
            scales = data.reshape(-1, 36)[:, :4]
            scales[:] = scales & 0x7F | 0x60
        grid = *stack, cdiv(rows, block[0]), cdiv(columns, block[1])
        unit = spread / dequantize(data.reshape(-1, row_bytes)[:8], type_name).std()
        values = (unit * self._random.uniform(0.5, 1.5, grid)).astype(np.float32)
        return Tensor(type_name, type_name, shape, data, Scales(values, *block))

    def _blocks(self, type_name: str, weights: int, spread: float) -> np.ndarray:
        """Random bits, but for the exponents of the scales."""
        kind = QUANT_TYPES[type_name]
        shape = weights // kind.block_weights, 8 * kind.block_bytes
        bits = self._random.integers(2, size=shape, dtype=np.uint8)
        places, one = 8 * np.array(_SCALES_AT.get(type_name, [0]))[:, None] + np.arange(10, 15), 15
        if type_name == "MXFP4":  # its scale is a bare exponent
            places, one = np.arange(8)[None], 127
        elif type_name == "IQ1_M":  # its scale is spread over the top bits of four words
            places = 8 * 52 + np.array([[14, 15, 28, 29, 30]])

        def with_exponent(exponent: int) -> np.ndarray:
            bits[:, places] = exponent >> np.arange(places.shape[1]) & 1
            return np.packbits(bits, axis=1, bitorder="little")

        at_one = dequantize(with_exponent(one)[:64], type_name).std()
        return with_exponent(max(one + round(np.log2(spread / at_one)), 1))

    def block(self, type_name: str, *stack: int, gain: float, hidden: int = WIDTH) -> FeedForward:
        gate, up = (self.tensor(type_name, *stack, WIDTH, hidden) for _ in range(2))
        return FeedForward(gate, up, self.tensor(type_name, *stack, hidden, WIDTH, gain=gain))

    def attention(self, heads: int, kv_heads: int, size: int, gated: bool) -> Attention:
        frequencies = (1e5 ** -np.linspace(0, 1, 16)).astype(np.float32)
        rope = Rope(frequencies, np.arange(16, dtype=np.int32) % 3, adjacent=not gated)
        norms = [self.norm(size) if gated else None for _ in range(2)]
        return Attention(heads, kv_heads, size, rope, norms[0], norms[1], gated)

    def delta_net(self, key_heads: int, value_heads: int, size: int) -> DeltaNet:
        return DeltaNet(
            key_heads,
            size,
            np.arange(value_heads, dtype=np.int32) % key_heads,
            self.floats(4, (2 * key_heads + value_heads) * size, spread=0.5),
            self.floats(value_heads, mean=-0.2, spread=0.03),
            self.floats(value_heads, mean=-2),
            self.norm(size),
        )

    def model(self, mixer: Attention | DeltaNet, quant: str | None = None) -> RandomModel:
        """With `quant`, that type's experts and head outweigh the mixer."""
        if isinstance(mixer, Attention):
            out, keys = mixer.heads * mixer.head_size, mixer.kv_heads * mixer.head_size
            heights = [out * (2 if mixer.gated else 1), keys, keys]
        else:
            out = mixer.value_heads * mixer.head_size
            heights = [mixer.convolution.shape[1], out, mixer.value_heads, mixer.value_heads]
        feed_forward: Experts | FeedForward = self.block("F32", gain=0.1)
        if quant:
            router, gate = self.tensor("F32", 4, WIDTH), self.tensor("F32", 1, WIDTH)
            routed, shared = self.block(quant, 4, gain=4), self.block("F32", gain=2)
            feed_forward = Experts(router, 2, routed, SharedExpert(gate, shared))
        return RandomModel(
            mixer,
            [self.tensor("F32", height, WIDTH) for height in heights],
            self.tensor("F32", WIDTH, out, gain=0.01 if quant else 1),
            feed_forward,
            head=self.tensor(quant or "F32", WIDTH, WIDTH),
            embedding=self.tensor("F32", WIDTH, WIDTH),
            norm=self.norm(WIDTH),
        )

    def biased(self, tensor: Tensor) -> Tensor:
        return replace(tensor, bias=self.floats(*tensor.shape[:-1], spread=0.5))

    def with_sinks(self, window: int) -> RandomModel:
        """Also with a bias on every matrix, and a clamped activation."""
        sinks = self.floats(4, mean=3)
        model = self.model(replace(self.attention(4, 2, 64, False), window=window, sinks=sinks))
        stacks = map(self.biased, self.block("Q8_0", 4, gain=0.5).matrices)
        routed = FeedForward(next(stacks), next(stacks), next(stacks), Glu(1.7, 0, 1.5, 1))
        return replace(
            model,
            inputs=[self.biased(matrix) for matrix in model.inputs],
            output=self.biased(self.tensor("F32", WIDTH, WIDTH, gain=4)),
            feed_forward=Experts(self.biased(self.tensor("F32", 4, WIDTH)), 2, routed),
        )

    def with_post_norms(self, size: int, window: int) -> PostNormModel:
        """Also with a norm on the values, GELU, and a scale for each expert."""
        plain = replace(self.attention(2, 1, size, True), gated=False)
        model = self.model(replace(plain, window=window, value_norm=self.norm(size)))
        routed = replace(self.block("Q8_0", 4, gain=1), glu=GEGLU)
        scales = np.array([0.3, 1, 2, 4], np.float32)
        model.feed_forward = Experts(self.tensor("F32", 4, WIDTH), 2, routed, scales=scales)
        return PostNormModel(**{field.name: getattr(model, field.name) for field in fields(model)})


def random_models() -> Iterator[tuple[str, RandomModel]]:
    """What each one checks, and the model."""
    make = RandomWeights()
    yield "attention, small heads", make.model(make.attention(6, 2, 64, False))
    yield "DeltaNet", make.model(make.delta_net(1, 2, 128))
    plain = make.model(replace(make.attention(1, 1, 32, False), scale=0.05), "Q8_0")
    assert isinstance(plain.feed_forward, Experts)
    alone = replace(plain, feed_forward=replace(plain.feed_forward, shared=None))
    yield "experts with no shared one", alone
    yield "a window, sinks and biases", make.with_sinks(window=20)
    yield "wide heads, and norms after each block", make.with_post_norms(512, window=0)
    for name in QUANT_TYPES:
        yield f"{name} products", make.model(make.attention(1, 1, 32, False), name)
