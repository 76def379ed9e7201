"""Hugging Face tensors under GGUF's names and conventions. Only small ones are copied."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Tensor
from pintpot.formats.experts import split_gate_up, stack_experts
from pintpot.formats.files import damaged
from pintpot.formats.quants import dequantize

_TOP = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}
_LAYER = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "post_attention_norm",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "mlp.experts.gate_up_proj": "ffn_gate_up_exps",
    **{
        f"mlp.{group}{part}_proj": f"ffn_{part}{suffix}"
        for group, suffix in (("", ""), ("shared_expert.", "_shexp"), ("experts.", "_exps"))
        for part in ("gate", "up", "down")
    },
}
_SUFFIXES = {"ssm_a": "", "ssm_dt": ".bias"}

_PREFIX = re.compile(r"^(model\.|language_model\.)+")
_UNUSED = re.compile(r"^(visual|mtp)\.|\.inv_freq$")
_IN_LAYER = re.compile(r"layers\.(\d{1,6})\.(.+)")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,6})\.(.+)")


def convert_tensors(
    folder: Path, stored: Iterable[Tensor], llama: bool, copy: bool
) -> dict[str, Tensor]:
    converted: list[Tensor] = []
    unstacked: dict[str, dict[int, Tensor]] = defaultdict(dict)
    for tensor in stored:
        name = _PREFIX.sub("", tensor.name).removesuffix(".weight")
        if _UNUSED.search(name):
            continue
        expert = _ONE_EXPERT.fullmatch(name)
        target = _gguf_name(f"{expert[1]}.{expert[3]}" if expert else name, llama)
        if target is None:
            raise ModelError(
                f"{folder} has a tensor that pintpot does not know, {tensor.name!r}, so it is not "
                "a plain Qwen3.6, Qwen3.5 or Llama model. Use the publisher's own files."
            )
        if expert:
            unstacked[target][int(expert[2])] = tensor
        else:
            converted += _gguf_values(folder, replace(tensor, name=target), llama)
    converted += [stack_experts(folder, name, experts, copy) for name, experts in unstacked.items()]
    tensors = {tensor.name: tensor for tensor in converted}
    if len(tensors) < len(converted):
        raise ModelError(f"{folder} holds some tensors twice. Keep one set of weights in it.")
    return tensors


def is_unstacked(tensor: Tensor) -> bool:
    return bool(_ONE_EXPERT.fullmatch(tensor.name)) and not _UNUSED.search(
        _PREFIX.sub("", tensor.name)
    )


def _gguf_name(name: str, llama: bool) -> str | None:
    if name in _TOP:
        return f"{_TOP[name]}.weight"
    layer = _IN_LAYER.fullmatch(name)
    if layer is None or layer[2] not in _LAYER:
        return None
    role = _LAYER[layer[2]]
    if llama and role == "post_attention_norm":
        role = "ffn_norm"
    return f"blk.{layer[1]}.{role}{_SUFFIXES.get(role, '.weight')}"


def _gguf_values(folder: Path, tensor: Tensor, llama: bool) -> list[Tensor]:
    role = tensor.name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if role == "ffn_gate_up_exps":
        return split_gate_up(folder, tensor)
    if not (role.endswith("_norm") or role in ("ssm_a", "ssm_dt", "ssm_conv1d")):
        return [tensor]
    values = dequantize(tensor.data, tensor.type)
    if role == "ssm_a":
        with np.errstate(over="ignore"):
            values = -np.exp(values)
    elif role == "ssm_conv1d":
        if values.ndim != 3 or values.shape[1] != 1:
            raise damaged(folder, f"tensor {tensor.name} has the shape {list(values.shape)}")
        values = values[:, 0]
    elif role.endswith("_norm") and role != "ssm_norm" and not llama:
        values = values + 1  # Qwen stores these norms centred on zero
    return [_float32(tensor.name, values)]


def _float32(name: str, values: NDArray[np.float32]) -> Tensor:
    return Tensor(name, "F32", values.shape, np.ascontiguousarray(values).view(np.uint8))
