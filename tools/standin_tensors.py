"""The tensors of each architecture's stand-in, and the spread of their random weights."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import NormalDist

import numpy as np

from tools.standin_shapes import Shape

# A matrix's place in a mix of types: expert gate and up, expert down, any other, the output head.
GATE_UP, DOWN, MATRIX, HEAD = range(4)

SKEW = 0.6  # as in pintpot/plan/search/routing.py
MOST_CHANCE = 0.4  # a logit is as often negative as positive, so no gain gives a chance of a half


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]  # numpy order: the last axis is the input
    role: int | None = None  # index into a mix; None stays float32
    std: float = 0.0
    mean: float = 0.0
    row_gains: tuple[float, ...] = ()
    values: tuple[float, ...] = ()  # if they are not random


def matrix(name: str, *shape: int, role: int | None = MATRIX, gain: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", shape, role, gain / shape[-1] ** 0.5)


def norm(name: str, width: int, mean: float = 1.0) -> Tensor:
    return Tensor(f"{name}.weight", (width,), std=0.1 * mean, mean=mean)


def attention(b: str, s: Shape) -> Iterator[Tensor]:
    queries, normed = s.heads * s.head_dim, s.architecture.startswith("qwen")
    # With no query norm to sharpen it, attention would be too flat to show a wrong rotation.
    gain = 1.0 if normed or s.window else 2.0  # YaRN sharpens gpt-oss's
    yield matrix(f"{b}.attn_q", (1 + s.hybrid) * queries, s.hidden, gain=gain)
    yield matrix(f"{b}.attn_k", s.kv_heads * s.head_dim, s.hidden)
    yield matrix(f"{b}.attn_v", s.kv_heads * s.head_dim, s.hidden)
    yield matrix(f"{b}.attn_output", s.hidden, queries)
    if normed:
        yield Tensor(f"{b}.attn_q_norm.weight", (s.head_dim,), std=0.2, mean=1.5)
        yield Tensor(f"{b}.attn_k_norm.weight", (s.head_dim,), std=0.2, mean=1.5)
    if s.architecture == "gpt-oss":
        yield Tensor(f"{b}.attn_sinks.weight", (s.heads,), std=1.5, mean=4.0)


def deltanet(b: str, s: Shape, small: int | None) -> Iterator[Tensor]:
    values = s.value_heads * s.state
    channels = 2 * s.key_heads * s.state + values
    yield matrix(f"{b}.attn_qkv", channels, s.hidden)
    yield matrix(f"{b}.attn_gate", values, s.hidden)
    yield matrix(f"{b}.ssm_conv1d", channels, 4, role=None)
    yield Tensor(f"{b}.ssm_dt.bias", (s.value_heads,), std=1.0, mean=-2.0)
    yield Tensor(f"{b}.ssm_a", (s.value_heads,), std=0.05, mean=-0.4)
    if s.architecture == "qwen3next":
        yield matrix(f"{b}.ssm_ba", 2 * s.value_heads, s.hidden, role=small)
    else:
        yield matrix(f"{b}.ssm_beta", s.value_heads, s.hidden, role=small)
        yield matrix(f"{b}.ssm_alpha", s.value_heads, s.hidden, role=small)
    yield norm(f"{b}.ssm_norm", s.state)
    yield matrix(f"{b}.ssm_out", s.hidden, values, gain=0.4)


def dense(b: str, width: int, hidden: int, suffix: str = "") -> Iterator[Tensor]:
    yield matrix(f"{b}.ffn_gate{suffix}", width, hidden)
    yield matrix(f"{b}.ffn_up{suffix}", width, hidden)
    yield matrix(f"{b}.ffn_down{suffix}", hidden, width, gain=0.5)


def experts(b: str, s: Shape, small: int | None, fused: bool) -> Iterator[Tensor]:
    yield matrix(f"{b}.ffn_gate_inp", s.experts, s.hidden, role=small)
    if fused:
        yield matrix(f"{b}.ffn_gate_up_exps", s.experts, 2 * s.ffn, s.hidden, role=GATE_UP)
    else:
        yield matrix(f"{b}.ffn_gate_exps", s.experts, s.ffn, s.hidden, role=GATE_UP)
        yield matrix(f"{b}.ffn_up_exps", s.experts, s.ffn, s.hidden, role=GATE_UP)
    yield matrix(f"{b}.ffn_down_exps", s.experts, s.hidden, s.ffn, role=DOWN, gain=0.5)


def with_favourites(router: Tensor, s: Shape) -> Tensor:
    """A longer row gives a wider logit, which is more often among the best, in any layer."""
    unit = NormalDist()
    noise = NormalDist(-unit.inv_cdf(s.experts_used / s.experts), (1 - SKEW**2) ** 0.5)
    ranks = np.random.default_rng(zlib.crc32(router.name.encode())).permutation(s.experts)
    chances = (noise.cdf(SKEW * unit.inv_cdf((rank + 0.5) / s.experts)) for rank in ranks)
    gains = np.array([-1 / unit.inv_cdf(min(chance, MOST_CHANCE)) for chance in chances])
    return replace(router, row_gains=tuple(gains / np.sqrt(np.mean(gains**2))))


def tensors(
    s: Shape, mtp: bool, fused: bool, quantised_small: bool, router: str = "even"
) -> Iterator[Tensor]:
    small = MATRIX if quantised_small else None
    if s.tied:
        yield matrix("token_embd", s.vocab, s.hidden, role=HEAD, gain=3.0)
    else:
        yield Tensor("token_embd.weight", (s.vocab, s.hidden), MATRIX, std=1.0)
    yield norm("output_norm", s.hidden)
    if not s.tied:
        yield matrix("output", s.vocab, s.hidden, role=HEAD, gain=3.0)
    if s.architecture == "gemma4":
        pairs = s.global_head_dim // 2
        divisors = (1.0,) * (pairs // 4) + (1e30,) * (pairs - pairs // 4)
        yield Tensor("rope_freqs.weight", (pairs,), values=divisors)
    for index in range(s.layers + mtp):
        for tensor in layer(index, s, small, fused):
            is_skewed = router == "skewed" and tensor.name.endswith(".ffn_gate_inp.weight")
            yield with_favourites(tensor, s) if is_skewed else tensor
            if s.architecture == "gpt-oss" and len(tensor.shape) > 1:
                yield Tensor(tensor.name.replace(".weight", ".bias"), tensor.shape[:-1], std=0.2)
    if mtp:
        yield matrix(f"blk.{s.layers}.nextn.eh_proj", s.hidden, 2 * s.hidden)
        for name in ("enorm", "hnorm", "shared_head_norm"):
            yield norm(f"blk.{s.layers}.nextn.{name}", s.hidden)


def layer(index: int, s: Shape, small: int | None, fused: bool) -> Iterator[Tensor]:
    b, follows = f"blk.{index}", s.hybrid or s.architecture == "gpt-oss"
    yield norm(f"{b}.attn_norm", s.hidden)
    yield norm(f"{b}.post_attention_norm" if follows else f"{b}.ffn_norm", s.hidden)
    if s.architecture == "gemma4":
        yield from gemma(b, s, s.slides(index), small)
        return
    attends = not s.hybrid or index % 4 == 3 or index == s.layers
    yield from attention(b, s) if attends else deltanet(b, s, small)
    if not s.experts:
        yield from dense(b, s.ffn, s.hidden)
        return
    if s.hybrid:
        yield from dense(b, s.ffn, s.hidden, "_shexp")
        yield matrix(f"{b}.ffn_gate_inp_shexp", s.hidden, role=small)
    yield from experts(b, s, small, fused)


def gemma(b: str, s: Shape, slides: bool, small: int | None) -> Iterator[Tensor]:
    size, kv_heads = (s.head_dim, s.kv_heads) if slides else (s.global_head_dim, s.global_kv_heads)
    yield matrix(f"{b}.attn_q", s.heads * size, s.hidden)
    for name in "kv" if slides else "k":
        yield matrix(f"{b}.attn_{name}", kv_heads * size, s.hidden)
    yield matrix(f"{b}.attn_output", s.hidden, s.heads * size)
    for name in "qk":  # nothing else scales the scores
        yield norm(f"{b}.attn_{name}_norm", size, mean=1.3 * size**-0.25)
    yield norm(f"{b}.post_attention_norm", s.hidden)
    yield norm(f"{b}.post_ffw_norm", s.hidden)
    yield Tensor(f"{b}.layer_output_scale.weight", (1,), std=0.05, mean=0.7)
    yield from dense(b, s.dense_ffn or s.ffn, s.hidden)
    if s.experts:
        for name in ("pre_ffw_norm_2", "post_ffw_norm_1"):
            yield norm(f"{b}.{name}", s.hidden)
        # Or a near-tie in the router would change half of what the layer adds.
        yield norm(f"{b}.post_ffw_norm_2", s.hidden, mean=0.3)
        yield from experts(b, s, small, fused=True)
        yield Tensor(
            f"{b}.ffn_gate_inp.scale", (s.hidden,), std=s.hidden**0.5 / 5, mean=s.hidden**0.5
        )
        yield Tensor(f"{b}.ffn_down_exps.scale", (s.experts,), std=0.2, mean=1.0)
