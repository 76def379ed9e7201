"""A stand-in, stored in the other ways in which GGUFs are published."""

import re
from pathlib import Path

import numpy as np

from tests.support.model_files.gguf_edit import Stored, rewrite

DEPTH = 8  # of the tiny stand-ins

# In this order: a DeltaNet's attn_qkv must be gone before an attention layer's is made.
_FUSED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
}
_OLLAMAS_NAMES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
}


def fuse_projections(source: Path, target: Path, wholes: tuple[str, ...] = tuple(_FUSED)) -> Path:
    def fuse(stored: Stored) -> Stored:
        for whole in wholes:
            for layer in range(DEPTH + 1):
                names = [f"blk.{layer}.{part}.weight" for part in _FUSED[whole]]
                if all(name in stored for name in names):
                    parts, (kind, *_) = zip(*map(stored.pop, names), strict=True)
                    stored[f"blk.{layer}.{whole}.weight"] = np.concatenate(parts), kind
        return stored

    return rewrite(source, target, edit=fuse)


def without_mtp(source: Path, target: Path) -> Path:
    kept = rf"(?!blk\.{DEPTH}\.)"
    return rewrite(source, target, _no_layer("qwen35moe"), edit=lambda each: _matching(each, kept))


def mtp_alone(source: Path, target: Path, with_head: bool = True) -> Path:
    """As `convert_hf_to_gguf.py --mtp` writes it."""
    target.parent.mkdir(exist_ok=True)
    kept = rf"blk\.{DEPTH}\." + "|output|token_embd" * with_head
    return rewrite(source, target, edit=lambda stored: _matching(stored, kept))


def as_ollama(
    source: Path,
    target: Path,
    architecture: str = "qwen35moe",
    stacked: bool = False,
    has_ones: bool = False,
) -> Path:
    """`has_ones`: the norms inside the MTP layer keep GGUF's +1."""

    def rename(stored: Stored) -> Stored:
        for name in _matching(stored, rf"blk\.{DEPTH}\."):
            (data, kind), role = stored.pop(name), name.split(".", 2)[2].removesuffix(".weight")
            if role.endswith("norm") and (role in _OLLAMAS_NAMES or not has_ones):
                data = data - 1
            if (part := re.fullmatch(r"ffn_(\w+)_exps", role)) and not stacked:
                for index in reversed(range(len(data))):
                    expert = f"mtp.layers.0.mlp.experts.{index}.{part[1]}_proj.weight"
                    stored[expert] = data[index], kind
            else:
                stored[_OLLAMAS_NAMES.get(role, f"mtp.layers.0.{role}") + ".weight"] = data, kind
        return stored

    return rewrite(source, target, _no_layer(architecture), edit=rename)


def _no_layer(architecture: str) -> dict[str, int | None]:
    return {f"{architecture}.block_count": DEPTH, f"{architecture}.nextn_predict_layers": None}


def _matching(stored: Stored, pattern: str) -> Stored:
    return {name: each for name, each in stored.items() if re.match(pattern, name)}
