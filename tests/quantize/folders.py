"""Whole Hugging Face folders with random weights, written without torch."""

import json
import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from pintpot.formats.checkpoint import Vocabulary
from tests.support.model_files.hf_folder import random_tensors, write_folder
from tests.support.model_files.quantised_folder import scheme_of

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
_OWN = {
    "granitemoe": {
        "num_local_experts": EXPERTS,
        "num_experts_per_tok": 2,
        "embedding_multiplier": 0.7,
        "residual_multiplier": 0.22,
        "attention_multiplier": 0.2,
        "logits_scaling": 1.5,
    }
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
    qwen = model_type.startswith("qwen")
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
        {"model_type": model_type, **_COMMON, **(_HYBRID if qwen else _OWN.get(model_type, {}))},
        tensors,
        tokenizer={"model": {"vocab": ids, "merges": vocabulary.merges}, "added_tokens": added},
        tokenizer_config={"chat_template": TEMPLATE},
        generation_config={"eos_token_id": [750, 748], "temperature": 1, "top_k": 20},
    )


def write_quantised(source: Path, root: Path, form: str) -> tuple[Path, Path]:
    """`source` with random codes in each matrix that `form` quantises, and the same as floats."""
    packed, floats = (shutil.copytree(source, root / n / "model") for n in ("packed", "floats"))
    weights, rng = load_file(source / "model.safetensors"), np.random.default_rng(0)
    stored = {name: ("F32", values) for name, values in weights.items()}
    for name in weights:
        if scheme := scheme_of(form, name):
            draw = _draw_fp8 if scheme.startswith("fp8") else _draw_nvfp4
            values, parts = draw(scheme, *stored.pop(name)[1].shape, rng)
            weights[name] = values.astype(np.float32)
            stored |= {name + suffix: part for suffix, part in parts.items()}
    save_file(weights, floats / "model.safetensors")
    header, end = {}, 0
    for name, (dtype, values) in stored.items():
        offsets = end, (end := end + values.nbytes)
        header[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": offsets}
    text = json.dumps(header).encode()
    data = b"".join(values.tobytes() for _, values in stored.values())
    (packed / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return packed, floats


def _e4m3(codes):
    return np.where(codes & 128, -1, 1) * (1 + (codes & 7) / 8) * 2.0 ** ((codes >> 3 & 15) - 7.0)


def _draw_fp8(scheme, rows, columns, rng):
    codes = rng.integers(0x28, 0x48, (rows, columns), np.uint8)
    codes |= rng.integers(2, size=codes.shape, dtype=np.uint8) << 7
    grid = (-(-rows // 128), -(-columns // 128)) if scheme == "fp8 blocks" else ()
    scales = np.array(2.0 ** -rng.integers(4, 7, grid), np.float32)  # so that no product rounds
    factors = np.kron(scales, np.ones((128, 128)))[:rows, :columns] if grid else scales
    parts = {"": ("F8_E4M3", codes), "_scale_inv" if grid else "_scale": ("F32", scales)}
    return _e4m3(codes) * factors, parts


def _draw_nvfp4(scheme, rows, columns, rng):
    codes = rng.integers(16, size=(rows, columns), dtype=np.uint8)
    scales = rng.integers(0x30, 0x40, (rows, columns // 16), np.uint8)
    whole = np.array(2.0 ** -rng.integers(5, 8), np.float32)
    levels = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    pairs, parts = ("U8", codes[:, ::2] | codes[:, 1::2] << 4), {"_scale": ("F8_E4M3", scales)}
    if scheme == "nvfp4 packed":
        parts |= {"_packed": pairs, "_global_scale": ("F32", 1 / whole[None])}
    else:
        parts |= {"": pairs, "_scale_2": ("F32", whole)}
    return levels[codes] * _e4m3(scales).repeat(16, axis=1) * whole, parts


def _layer(prefix: str, model_type: str, recurrent: bool) -> dict[str, tuple[int, ...]]:
    qwen = model_type.startswith("qwen")
    shapes = {"input_layernorm.weight": (HIDDEN,), "post_attention_layernorm.weight": (HIDDEN,)}
    if recurrent:
        shapes |= {f"linear_attn.{name}": shape for name, shape in _DELTA_NET.items()}
    else:
        heights = {"q": HIDDEN * (1 + qwen), "k": 2 * HEAD, "v": 2 * HEAD, "o": HIDDEN}
        shapes |= {f"self_attn.{part}_proj.weight": (n, HIDDEN) for part, n in heights.items()}
        shapes |= {f"self_attn.{part}_norm.weight": (HEAD,) for part in "qk" if qwen}
    blocks = ["mlp"]
    if model_type == "granitemoe":
        blocks = []
        shapes["block_sparse_moe.router.layer.weight"] = (EXPERTS, HIDDEN)
        shapes["block_sparse_moe.input_linear.weight"] = (EXPERTS, 2 * WIDTH, HIDDEN)
        shapes["block_sparse_moe.output_linear.weight"] = (EXPERTS, HIDDEN, WIDTH)
    elif model_type.endswith("moe"):
        blocks = ["mlp.shared_expert", *(f"mlp.experts.{index}" for index in range(EXPERTS))]
        shapes |= {"mlp.gate.weight": (EXPERTS, HIDDEN)}
        shapes |= {"mlp.shared_expert_gate.weight": (1, HIDDEN)}
    for block in blocks:
        shapes |= {f"{block}.{part}_proj.weight": (WIDTH, HIDDEN) for part in ("gate", "up")}
        shapes[f"{block}.down_proj.weight"] = (HIDDEN, WIDTH)
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}
