"""Splitting fused projections, such as QKV, which llama.cpp's converter may store as one tensor."""

import re
from dataclasses import replace
from itertools import accumulate, pairwise

from pintpot.core.tensor import Tensor
from pintpot.formats.checkpoint import Checkpoint
from pintpot.models.layers import load_head_size, load_kv_heads
from pintpot.models.weights import Weights

FUSED_PARTS = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),  # in an attention layer, from --fuse-qkv
}


def split_fused(checkpoint: Checkpoint) -> Checkpoint:
    """Each part is a view of its rows, so nothing is copied."""
    weights, tensors = Weights(checkpoint), {}
    for whole in checkpoint.tensors.values():
        for part in _parts(weights, whole):
            weights.require(part.name not in tensors, f"it has {part.name} both merged and apart")
            tensors[part.name] = part
    return replace(checkpoint, tensors=tensors)


def _parts(weights: Weights, whole: Tensor) -> list[Tensor]:
    layer, _, role = whole.name.removesuffix(".weight").rpartition(".")
    is_delta_net = role == "attn_qkv" and not weights.has(f"{layer}.attn_output.weight")
    if role not in FUSED_PARTS or is_delta_net or not re.fullmatch(r"blk\.\d{1,6}", layer):
        return [whole]
    names = FUSED_PARTS[role]
    later = [_later_rows(weights, layer, role)] * (len(names) - 1)
    fits = len(whole.shape) == 2 and whole.shape[0] > sum(later)
    weights.require(fits, f"{whole.name} has the shape {list(whole.shape)}")
    edges = accumulate([0, whole.shape[0] - sum(later), *later])
    return [
        replace(whole.rows(first, end), name=f"{layer}.{name}.weight")
        for name, (first, end) in zip(names, pairwise(edges), strict=True)
    ]


def _later_rows(weights: Weights, layer: str, role: str) -> int:
    """The rows in each part but the first, which has the rest and is checked on loading."""
    if role == "attn_qkv":
        norm = weights.checkpoint.tensors.get(f"{layer}.attn_k_norm.weight")  # layers may differ
        head_size = norm.shape[-1] if norm else load_head_size(weights)
        return load_kv_heads(weights, int(layer.removeprefix("blk."))) * head_size
    return weights.size("ssm.inner_size" if role == "attn_qkv_gate" else "ssm.time_step_rank")
