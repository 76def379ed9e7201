"""A very small Hugging Face folder, written without torch."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 1,
    "max_position_embeddings": 128,
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "vocab_size": 8,
    "eos_token_id": 3,
}
TOKENIZER = {
    "model": {"vocab": {"a": 0, "b": 1, "ab": 2}, "merges": [["a", "b"]]},
    "added_tokens": [
        {"id": 3, "content": "<|im_end|>", "special": True},
        {"id": 4, "content": "<think>", "special": False},
    ],
    "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "Digits"}]},
}


def random_tensors(shapes: dict[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def llama_tensors() -> dict[str, np.ndarray]:
    return random_tensors(
        {
            "model.embed_tokens.weight": (8, 64),
            "model.norm.weight": (64,),
            "model.layers.0.self_attn.q_proj.weight": (64, 64),
            "model.layers.0.self_attn.k_proj.weight": (32, 64),
            "model.layers.0.self_attn.v_proj.weight": (32, 64),
        }
    )


def write_folder(
    folder: Path,
    config: dict[str, Any] = LLAMA,
    tensors: dict[str, np.ndarray] | None = None,
    **json_files: dict[str, Any],
) -> Path:
    folder.mkdir(exist_ok=True)
    save_file(tensors or llama_tensors(), folder / "model.safetensors")
    for name, content in {"config": config, **json_files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content, indent=1), encoding="utf-8")
    return folder
