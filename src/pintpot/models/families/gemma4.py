"""Gemma 4's text model: five sliding layers to each global one, and a norm after every block.

    x = embed(token) * sqrt(hidden)
    x += norm(attention(norm(x)))
    y = dense(norm(x)), and with experts: norm(y) + norm(experts(norm(x)))
    x = (x + norm(y)) * the layer's scale
    logits = cap * tanh(embeddings . norm(x) / cap)

A global layer has wider heads, of which only a quarter turns. It has no value matrix: its values
are its keys as they were before their norm and rope.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pintpot.core.ops import GEGLU, Attention, Experts, FeedForward, Norm, Ops, Rope, Rows
from pintpot.core.tensor import Tensor
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.hf.config import HfConfig
from pintpot.formats.hf.layout import HfLayout
from pintpot.models.decoder import Decoder
from pintpot.models.families import llama
from pintpot.models.family import Family
from pintpot.models.layers import load_dense, load_experts, load_head_size, load_normed_heads
from pintpot.models.rope import load_rope, plain_rope, unscaled_frequencies
from pintpot.models.weights import Weights

_SMALL_MODELS = "the shared keys or per-layer embeddings of Gemma 4 E2B and E4B"


@dataclass(frozen=True)
class Mixture:
    """The experts beside a dense block."""

    experts: Experts
    router_norm: Norm
    input_norm: Norm
    output_norm: Norm
    dense_norm: Norm

    def join(self, ops: Ops[Rows], x: Rows, dense: Rows) -> Rows:
        both = ops.zeros(x)
        ops.add_norm(both, dense, self.dense_norm)
        routed, u = ops.zeros(x), ops.norm(x, self.input_norm)
        ops.add_experts(routed, u, self.experts, ops.norm(x, self.router_norm))
        ops.add_norm(both, routed, self.output_norm)
        return both


@dataclass(frozen=True)
class GemmaLayer:
    """Implements `layers.DecoderLayer`."""

    core: Attention
    attention_norm: Norm
    inputs: tuple[Tensor, ...]  # query, key and any value
    output: Tensor
    post_attention_norm: Norm
    feed_forward_norm: Norm
    dense: FeedForward
    mixture: Mixture | None
    post_feed_forward_norm: Norm
    scale: float

    def mix(self, ops: Ops[Rows], x: Rows) -> None:
        queries, *kv = ops.project(ops.norm(x, self.attention_norm), *self.inputs)
        (y,) = ops.project(ops.attend(queries, kv[0], kv[-1], self.core), self.output)
        ops.add_norm(x, y, self.post_attention_norm)

    def feed(self, ops: Ops[Rows], x: Rows) -> None:
        gate, up = ops.project(ops.norm(x, self.feed_forward_norm), self.dense.gate, self.dense.up)
        (y,) = ops.project(ops.glu(gate, up, self.dense.glu), self.dense.down)
        if self.mixture:
            y = self.mixture.join(ops, x, y)
        ops.add_norm(x, y, self.post_feed_forward_norm, self.scale)


def _load(weights: Weights) -> Decoder:
    for key in ("attention.shared_kv_layers", "embedding_length_per_layer_input"):
        if weights.size(key, 0, minimum=0):
            raise weights.unsupported(_SMALL_MODELS)
    slides = weights.sizes("attention.sliding_window_pattern") or []
    weights.require(
        len(slides) == weights.size("block_count"), "it does not say which layers slide"
    )
    wide, narrow = load_head_size(weights), weights.size("attention.key_length_swa")
    turning = unscaled_frequencies(weights.number("rope.freq_base_swa", 10_000), narrow)
    weights.require(weights.has("rope_freqs.weight"), "it has no tensor rope_freqs.weight")
    sliding = (
        narrow,
        plain_rope(turning.astype(np.float32)),
        weights.size("attention.sliding_window"),
    )
    whole = wide, load_rope(weights, wide), 0
    layers = [_layer(weights, i, *(sliding if flag else whole)) for i, flag in enumerate(slides)]
    cap = weights.number("final_logit_softcapping", 30)
    return Decoder(weights, layers, weights.size("embedding_length") ** 0.5, cap)


def _layer(weights: Weights, index: int, head_size: int, rope: Rope, window: int) -> GemmaLayer:
    prefix, hidden = f"blk.{index}", weights.size("embedding_length")
    core = load_normed_heads(weights, index, head_size, rope)
    core = replace(core, scale=1, window=window, value_norm=_rms(weights, np.ones(head_size)))
    weights.require(core.heads % core.kv_heads == 0, "its KV heads do not divide its query heads")
    heads = {"q": core.heads, "k": core.kv_heads}
    if weights.has(f"{prefix}.attn_v.weight") or window:
        heads["v"] = core.kv_heads
    return GemmaLayer(
        core,
        weights.norm(f"{prefix}.attn_norm", hidden),
        tuple(
            weights.matrix(f"{prefix}.attn_{k}", n * head_size, hidden) for k, n in heads.items()
        ),
        weights.matrix(f"{prefix}.attn_output", hidden, core.heads * head_size),
        weights.norm(f"{prefix}.post_attention_norm", hidden),
        weights.norm(f"{prefix}.ffn_norm", hidden),
        replace(load_dense(weights, index).matrices, glu=GEGLU),
        _mixture(weights, prefix) if weights.size("expert_count", 0, minimum=0) else None,
        weights.norm(f"{prefix}.post_ffw_norm", hidden),
        float(weights.floats(f"{prefix}.layer_output_scale.weight", 1)[0]),
    )


def _mixture(weights: Weights, prefix: str) -> Mixture:
    hidden = weights.size("embedding_length")
    experts = load_experts(weights, prefix, weights.size("expert_feed_forward_length"))
    # A quantised stack has taken these in as its own scales.
    name = f"{prefix}.ffn_down_exps.scale"
    scales = weights.floats(name, experts.router.shape[0]) if weights.has(name) else None
    return Mixture(
        replace(experts, routed=replace(experts.routed, glu=GEGLU), scales=scales),
        _rms(weights, weights.floats(f"{prefix}.ffn_gate_inp.scale", hidden) / hidden**0.5),
        weights.norm(f"{prefix}.pre_ffw_norm_2", hidden),
        weights.norm(f"{prefix}.post_ffw_norm_2", hidden),
        weights.norm(f"{prefix}.post_ffw_norm_1", hidden),
    )


def _rms(weights: Weights, factors: np.ndarray) -> Norm:
    return Norm(factors.astype(np.float32), weights.number("attention.layer_norm_rms_epsilon"))


def _hyperparameters(config: HfConfig) -> dict[str, Any]:
    values = config.values
    if values.get("num_kv_shared_layers") or values.get("hidden_size_per_layer_input", 256):
        raise config.unsupported(_SMALL_MODELS)
    if values.get("hidden_activation", "gelu_pytorch_tanh") != "gelu_pytorch_tanh":
        raise config.unsupported("another activation than Gemma 4 has")
    if values.get("use_bidirectional_attention") == "all":
        raise config.unsupported("attention that is not causal")
    if not (kinds := config.per_layer("layer_types")):
        raise config.bad("layer_types", "a list of the layers' kinds")
    slides = [kind == "sliding_attention" for kind in kinds]
    found = llama.hyperparameters(config)
    narrow, kv_heads = found["attention.key_length"], found["attention.head_count_kv"]
    wide, global_kv_heads = _global_heads(config, kv_heads)
    rope = config.inner("rope_parameters", "full_attention")
    if rope.values.get("rope_type") != "proportional" or rope.number("factor", 1) != 1:
        raise config.unsupported("another rope than Gemma 4 has")
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        found |= {key: wide, f"{key}_swa": narrow}
    found |= {
        "attention.head_count_kv": [kv_heads if flag else global_kv_heads for flag in slides],
        "attention.sliding_window_pattern": slides,
        "attention.sliding_window": config.size("sliding_window"),
        "embedding_length_per_layer_input": 0,
        "final_logit_softcapping": config.number("final_logit_softcapping"),
        "rope.freq_base": rope.number("rope_theta"),
        "rope.freq_base_swa": config.inner("rope_parameters", "sliding_attention").number(
            "rope_theta"
        ),
        "rope.partial_rotary_factor": rope.number("partial_rotary_factor", 1),
    }
    if not values.get("enable_moe_block"):
        return found
    return found | config.sizes(
        expert_count="num_experts",
        expert_used_count="top_k_experts",
        expert_feed_forward_length="moe_intermediate_size",
    )


def _global_heads(config: HfConfig, kv_heads: int) -> tuple[int, int]:
    """Their width and their number. Newer versions of transformers state these for each layer."""
    if layers := list(config.inner("per_layer_config").values):
        own = config.inner("per_layer_config", layers[-1])
        return own.size("head_dim", config.size("head_dim")), own.size(
            "num_key_value_heads", kv_heads
        )
    if config.values.get("attention_k_eq_v"):
        kv_heads = config.size("num_global_key_value_heads", kv_heads)
    return config.size("global_head_dim", 512), kv_heads


def _standardise(checkpoint: Checkpoint) -> Checkpoint:
    if checkpoint.row_order == "hf":
        return _with_rope_freqs(checkpoint)
    ollamas = {"ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale"}
    return checkpoint.with_renamed(ollamas)


def _with_rope_freqs(checkpoint: Checkpoint) -> Checkpoint:
    """GGUF stops a pair by dividing its frequency by 1e30."""
    weights = Weights(checkpoint)
    pairs = load_head_size(weights) // 2
    turns = np.arange(pairs) < int(pairs * weights.number("rope.partial_rotary_factor"))
    divisors = Tensor.from_floats("rope_freqs.weight", np.where(turns, 1, 1e30).astype(np.float32))
    return replace(checkpoint, tensors={**checkpoint.tensors, divisors.name: divisors})


_LAYER_ROLES = llama.LAYER_ROLES | {
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "pre_feedforward_layernorm_2": "pre_ffw_norm_2",
    **{f"post_feedforward_layernorm{n}": f"post_ffw_norm{n}" for n in ("", "_1", "_2")},
    "layer_scalar": "layer_output_scale",
    "router.proj": "ffn_gate_inp",
    "router.scale": "ffn_gate_inp.scale",
    "router.per_expert_scale": "ffn_down_exps.scale",
    **{f"experts.{part}_proj": f"ffn_{part}_exps" for part in ("gate_up", "gate", "up", "down")},
}
_SMALL = "layer_output_scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2"

GEMMA4 = Family(
    "gemma4",
    "gemma4",
    _load,
    HfLayout(_hyperparameters, _LAYER_ROLES, conversions=dict.fromkeys(_SMALL, np.asarray)),
    standardise=_standardise,
    sampling={"temperature": 1.0, "top_k": 64, "top_p": 0.95, "min_p": 0.0},  # from its model card
)
