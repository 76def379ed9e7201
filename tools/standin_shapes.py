"""The sizes of the stand-ins, and the GGUF keys that state them."""

from dataclasses import dataclass, replace
from typing import Any

import gguf


@dataclass(frozen=True)
class Shape:
    """The defaults are Qwen3.6-35B-A3B's."""

    architecture: str = "qwen35moe"
    layers: int = 40
    hidden: int = 2048
    vocab: int = 248_320
    heads: int = 16
    kv_heads: int = 2
    head_dim: int = 256
    key_heads: int = 16
    value_heads: int = 32
    state: int = 128
    experts: int = 256
    experts_used: int = 8
    ffn: int = 512  # of an expert, if there are any
    context: int = 262_144
    rope_base: float = 1e7
    tied: bool = False  # the embedding is also the head
    mix: str = "ud_iq4_xs"  # the types of its most used file
    window: int = 0
    period: int = 1  # every layer slides but the last of this many
    global_kv_heads: int = 0  # these three are Gemma's
    global_head_dim: int = 0
    dense_ffn: int = 0

    @property
    def hybrid(self) -> bool:
        return self.architecture in ("qwen35", "qwen35moe", "qwen3next")

    def slides(self, layer: int) -> bool:
        return (layer + 1) % self.period != 0

    def sliced(self, layers: int) -> "Shape":
        """With that share of the vocabulary too, so every part keeps its share of the time."""
        return replace(self, layers=layers, vocab=self.vocab * layers // self.layers // 64 * 64)


# fmt: off
_DENSE = Shape("qwen35", experts=0, kv_heads=4, mix="q4_k_m")
_QWEN3 = Shape("qwen3moe", 48, vocab=151_936, heads=32, kv_heads=4, head_dim=128, experts=128,
               ffn=768, mix="q4_k_m")
_GEMMA = Shape("gemma4", 30, 2816, 262_144, kv_heads=8, experts=128, ffn=704, rope_base=1e6,
               tied=True, mix="q4_k_m", window=1024, period=6, global_kv_heads=2,
               global_head_dim=512, dense_ffn=2112)
_GPT_OSS = Shape("gpt-oss", 24, 2880, 201_088, 64, 8, 64, experts=32, experts_used=4, ffn=2880,
                 context=131_072, rope_base=150_000, mix="mxfp4_moe", window=128, period=2)
PUBLISHED = {
    "qwen3.8-27b": replace(_DENSE, layers=64, hidden=5120, heads=24, value_heads=48, ffn=17_408),
    "qwen3.5-9b": replace(_DENSE, layers=32, hidden=4096, ffn=12_288),
    "qwen3.5-122b": Shape(layers=48, hidden=3072, heads=32, value_heads=64, ffn=1024),
    "qwen3-0.6b": replace(_QWEN3, architecture="qwen3", layers=28, hidden=1024, heads=16,
                          kv_heads=8, experts=0, ffn=3072, context=32_768, rope_base=1e6,
                          tied=True, mix="q8_0"),
    "qwen3-coder-30b": _QWEN3,
    "qwen3-coder-next": Shape("qwen3next", 48, vocab=151_936, experts=512, experts_used=10,
                              rope_base=5e6, mix="q4_k_m"),
    "gemma4-26b": _GEMMA,
    "gemma4-31b": replace(_GEMMA, layers=60, hidden=5376, heads=32, kv_heads=16, experts=0,
                          ffn=21_504, global_kv_heads=4, dense_ffn=0),
    "gpt-oss-20b": _GPT_OSS,
    "gpt-oss-120b": replace(_GPT_OSS, layers=36, experts=128),
}

_SMALL: dict[str, Any] = {
    "hidden": 256, "vocab": 1024, "heads": 4, "kv_heads": 2, "experts": 8, "experts_used": 2,
}
# Three value heads to a key head: with two, a reversed head order would go unseen.
TINY = replace(Shape(layers=8, key_heads=2, value_heads=6, ffn=256), **_SMALL)
_TINY_QWEN3 = replace(_QWEN3, layers=4, ffn=256, **_SMALL)
# As in the real ones, some widths are no multiple of 256. The windows are no multiple of a page.
_TINY_GEMMA = replace(_GEMMA, layers=6, period=3, window=40, global_kv_heads=1, ffn=96,
                      dense_ffn=352, **_SMALL)
SIZES = {
    "full": Shape(),
    "slice": Shape().sliced(4),
    "tiny": TINY,
    "tiny-dense": replace(TINY, architecture="qwen35", experts=0, ffn=512),
    "tiny-llama": replace(TINY, architecture="llama", layers=4, head_dim=64, experts=0, ffn=512,
                          context=8192, rope_base=1e5),
    "tiny-qwen3": replace(_TINY_QWEN3, architecture="qwen3", experts=0, ffn=512),
    "tiny-qwen3moe": _TINY_QWEN3,
    "tiny-qwen3next": replace(TINY, architecture="qwen3next", layers=4),
    "tiny-gemma4": _TINY_GEMMA,
    "tiny-gemma4-dense": replace(_TINY_GEMMA, experts=0, ffn=512, dense_ffn=0),
    "tiny-gpt-oss": replace(replace(_GPT_OSS, **_SMALL), layers=4, hidden=288, ffn=288, window=40),
    **PUBLISHED,
    **{f"slice-{name}": s.sliced(max(s.period, 4)) for name, s in PUBLISHED.items()},
}
# fmt: on


def add_shape(writer: gguf.GGUFWriter, s: Shape, mtp: bool) -> None:
    head_dim = s.global_head_dim or s.head_dim
    kv_heads = [s.kv_heads if s.slides(i) else s.global_kv_heads for i in range(s.layers)]
    writer.add_block_count(s.layers + mtp)
    if mtp:
        writer.add_nextn_predict_layers(1)
    writer.add_context_length(s.context)
    writer.add_embedding_length(s.hidden)
    writer.add_head_count(s.heads)
    writer.add_head_count_kv(kv_heads if s.global_kv_heads else s.kv_heads)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_rope_dimension_count(64 if s.hybrid else head_dim)
    writer.add_layer_norm_rms_eps(1e-5 if s.architecture in ("llama", "gpt-oss") else 1e-6)
    writer.add_rope_freq_base(s.rope_base)
    if s.architecture.startswith("qwen35"):
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    if s.hybrid:
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_state_size(s.state)
        writer.add_ssm_group_count(s.key_heads)
        writer.add_ssm_time_step_rank(s.value_heads)
        writer.add_ssm_inner_size(s.value_heads * s.state)
        writer.add_full_attention_interval(4)
    if s.experts:
        writer.add_expert_count(s.experts)
        writer.add_expert_used_count(s.experts_used)
        writer.add_expert_feed_forward_length(s.ffn)
    if s.experts and s.hybrid:
        writer.add_expert_shared_feed_forward_length(s.ffn)
    if s.architecture != "qwen35moe":
        writer.add_feed_forward_length(s.dense_ffn or s.ffn)
    if s.window:
        writer.add_sliding_window(s.window)
    if s.architecture == "gpt-oss":
        writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
        writer.add_rope_scaling_factor(32)
        writer.add_rope_scaling_orig_ctx_len(4096)
    if s.architecture == "gemma4":
        _add_gemma(writer, s)


def _add_gemma(writer: gguf.GGUFWriter, s: Shape) -> None:
    writer.add_sliding_window_pattern([s.slides(layer) for layer in range(s.layers)])
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        writer.add_uint32(f"gemma4.{key}_swa", s.head_dim)
    writer.add_float32("gemma4.rope.freq_base_swa", 1e4)
    writer.add_shared_kv_layers(0)
    writer.add_embedding_length_per_layer_input(0)
    writer.add_final_logit_softcapping(30)
