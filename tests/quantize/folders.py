"""Whole Hugging Face folders with random weights, written without torch."""

from pathlib import Path

from pintpot.formats import Vocabulary
from tests.support.hf_folder import random_tensors, write_folder

HIDDEN, WIDTH, EXPERTS, HEAD = 256, 96, 4, 64
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"
_COMMON = {
    "num_hidden_layers": 4,
    "max_position_embeddings": 4096,
    "hidden_size": HIDDEN,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "intermediate_size": WIDTH,
    "vocab_size": 1024,
}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_conv_kernel_dim": 4,
    # Three value heads to a key head: with two, a reversed head order would go unseen.
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "rope_parameters": {"rope_theta": 1e4, "mrope_section": [3, 3, 2]},
    "num_experts": EXPERTS,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": WIDTH,
    "shared_expert_intermediate_size": WIDTH,
    "mtp_num_hidden_layers": 1,
}
_DELTA_NET = {
    "in_proj_qkv.weight": (320, HIDDEN),
    "in_proj_z.weight": (192, HIDDEN),
    "in_proj_a.weight": (6, HIDDEN),
    "in_proj_b.weight": (6, HIDDEN),
    "conv1d.weight": (320, 1, 4),
    "A_log": (6,),
    "dt_bias": (6,),
    "norm.weight": (32,),
    "out_proj.weight": (HIDDEN, 192),
}


def write_model(folder: Path, model_type: str, vocabulary: Vocabulary) -> Path:
    """Qwen's kinds get an MTP layer, and their experts a tensor each."""
    qwen = model_type != "llama"
    shapes = {"model.embed_tokens.weight": (1024, HIDDEN), "model.norm.weight": (HIDDEN,)}
    for index in range(4):
        shapes |= _layer(f"model.layers.{index}", model_type, qwen and index % 2 == 0)
    if qwen:
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        shapes |= {"lm_head.weight": (1024, HIDDEN), "mtp.fc.weight": (HIDDEN, 2 * HIDDEN)}
        shapes |= {f"mtp.{name}.weight": (HIDDEN,) for name in norms}
        shapes |= _layer("mtp.layers.0", model_type, False)
    tensors = random_tensors(shapes)
    for name, values in tensors.items():
        if "norm" in name:
            values[:] = 0.2 * values + (not qwen or "linear_attn" in name)
        elif values.ndim == 1:
            values -= 1.5
        else:
            values *= (3 if len(values) == 1024 else 1) / values.shape[-1] ** 0.5
    ids = {text: index for index, text in enumerate(vocabulary.tokens) if "[PAD" not in text}
    added = [{"id": i, "content": text} for text, i in ids.items() if vocabulary.kinds[i] != 1]
    return write_folder(
        folder,
        {"model_type": model_type, **_COMMON, **(_HYBRID if qwen else {})},
        tensors,
        tokenizer={"model": {"vocab": ids, "merges": vocabulary.merges}, "added_tokens": added},
        tokenizer_config={"chat_template": TEMPLATE},
        generation_config={"eos_token_id": [750, 748], "temperature": 1, "top_k": 20},
    )


def _layer(prefix: str, model_type: str, recurrent: bool) -> dict[str, tuple[int, ...]]:
    qwen = model_type != "llama"
    shapes = {"input_layernorm.weight": (HIDDEN,), "post_attention_layernorm.weight": (HIDDEN,)}
    if recurrent:
        shapes |= {f"linear_attn.{name}": shape for name, shape in _DELTA_NET.items()}
    else:
        heights = {"q": HIDDEN * (1 + qwen), "k": 2 * HEAD, "v": 2 * HEAD, "o": HIDDEN}
        shapes |= {f"self_attn.{part}_proj.weight": (n, HIDDEN) for part, n in heights.items()}
        shapes |= {f"self_attn.{part}_norm.weight": (HEAD,) for part in "qk" if qwen}
    blocks = ["mlp"]
    if model_type.endswith("moe"):
        blocks = ["mlp.shared_expert", *(f"mlp.experts.{index}" for index in range(EXPERTS))]
        shapes |= {"mlp.gate.weight": (EXPERTS, HIDDEN)}
        shapes |= {"mlp.shared_expert_gate.weight": (1, HIDDEN)}
    for block in blocks:
        shapes |= {f"{block}.{part}_proj.weight": (WIDTH, HIDDEN) for part in ("gate", "up")}
        shapes[f"{block}.down_proj.weight"] = (HIDDEN, WIDTH)
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
