"""Hugging Face tensors under GGUF's names and conventions. Only small ones are copied here."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Tensor, filled
from pintpot.formats.experts import split_gate_up, stack_experts
from pintpot.formats.files import damaged
from pintpot.formats.hf_config import Config
from pintpot.formats.hf_quantised import join_parts
from pintpot.formats.sources import Source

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
_DRAFT = {
    "mtp.fc": "eh_proj",
    "mtp.pre_fc_norm_embedding": "enorm",
    "mtp.pre_fc_norm_hidden": "hnorm",
    "mtp.norm": "shared_head_norm",
    "mtp.embed_tokens": "embed_tokens",
    "mtp.lm_head": "shared_head_head",
}
_DRAFT_ROLES = {
    *(f"nextn.{role}" for role in ("eh_proj", "enorm", "hnorm")),
    *(f"attn_{role}" for role in ("norm", "q", "k", "v", "output", "q_norm", "k_norm")),
    "post_attention_norm",
}
_SUFFIXES = {"ssm_a": "", "ssm_dt": ".bias"}

_PREFIX = re.compile(r"^(model\.|language_model\.)+")
_UNUSED = re.compile(r"^visual\.|\.inv_freq$")
_IN_LAYER = re.compile(r"(mtp\.)?layers\.(\d{1,6})\.(.+)")
_ONE_EXPERT = re.compile(r"(.+\.experts)\.(\d{1,6})\.(.+)")


def convert_tensors(folder: Path, stored: Iterable[Tensor], config: Config) -> dict[str, Tensor]:
    """The multi-token prediction (MTP) layer follows the model's own, as in GGUF.

    The model runs without it, so one that is incomplete or of another design is left out.
    """
    trunk: list[Tensor] = []
    draft: list[Tensor] = []
    for tensor in stored:
        name = _PREFIX.sub("", tensor.name)
        if not _UNUSED.search(name):
            (draft if name.startswith("mtp.") else trunk).append(tensor)
    tensors = _convert(folder, trunk, config)
    with suppress(ModelError):
        layer = _convert(folder, draft, config)
        roles = {name.split(".", 2)[2].removesuffix(".weight") for name in layer}
        usual = {name.split(".")[2] for name in tensors if name.startswith("blk.0.ffn_")}
        if roles >= _DRAFT_ROLES | usual and not layer.keys() & tensors.keys():
            tensors |= layer
    return tensors


def _convert(folder: Path, stored: Iterable[Tensor], config: Config) -> dict[str, Tensor]:
    llama, depth = config.architecture == "llama", config.size("num_hidden_layers")
    converted: list[Tensor] = []
    unstacked: dict[str, dict[int, Source]] = defaultdict(dict)
    for source in join_parts(folder, stored, config.scale_block()):
        name = _PREFIX.sub("", source.name)
        expert = _ONE_EXPERT.fullmatch(name)
        target = _gguf_name(f"{expert[1]}.{expert[3]}" if expert else name, llama, depth)
        if target is None:
            raise ModelError(
                f"{folder} has a tensor that pintpot does not know, {source.name!r}, so it is not "
                "a plain Qwen3.6, Qwen3.5 or Llama model. Use the publisher's own files."
            )
        if expert:
            unstacked[target][int(expert[2])] = source
        else:
            converted += _gguf_values(folder, replace(source.tensor(), name=target), llama)
    converted += [stack_experts(folder, name, experts) for name, experts in unstacked.items()]
    tensors = {tensor.name: tensor for tensor in converted}
    if len(tensors) < len(converted):
        raise ModelError(f"{folder} holds some tensors twice. Keep one set of weights in it.")
    return tensors


def _gguf_name(name: str, llama: bool, depth: int) -> str | None:
    if name in _TOP:
        return f"{_TOP[name]}.weight"
    if name in _DRAFT:
        return f"blk.{depth}.nextn.{_DRAFT[name]}.weight"
    layer = _IN_LAYER.fullmatch(name)
    if layer is None or layer[3] not in _LAYER:
        return None
    role, index = _LAYER[layer[3]], int(layer[2]) + (depth if layer[1] else 0)
    if llama and role == "post_attention_norm":
        role = "ffn_norm"
    return f"blk.{index}.{role}{_SUFFIXES.get(role, '.weight')}"


def _gguf_values(folder: Path, tensor: Tensor, llama: bool) -> list[Tensor]:
    role = tensor.name.removesuffix(".weight").removesuffix(".bias").rpartition(".")[2]
    if role == "ffn_gate_up_exps":
        return split_gate_up(folder, tensor)
    if not (role.endswith("norm") or role in ("ssm_a", "ssm_dt", "ssm_conv1d")):
        return [tensor]
    with filled([tensor]):
        values = tensor.floats()
    if role == "ssm_a":
        with np.errstate(over="ignore"):
            values = -np.exp(values)
    elif role == "ssm_conv1d":
        if values.ndim != 3 or values.shape[1] != 1:
            raise damaged(folder, f"tensor {tensor.name} has the shape {list(values.shape)}")
        values = values[:, 0]
    elif role.endswith("norm") and role != "ssm_norm" and not llama:
        values = values + 1  # Qwen stores these norms centred on zero
    return [_float32(tensor.name, values)]


def _float32(name: str, values: NDArray[np.float32]) -> Tensor:
    return Tensor(name, "F32", values.shape, np.ascontiguousarray(values).view(np.uint8))
