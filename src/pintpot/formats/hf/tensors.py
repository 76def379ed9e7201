"""Hugging Face tensors under GGUF's names and conventions. Only small ones are copied here."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from pintpot.core.tensor import Tensor, materialized
from pintpot.errors import ModelError
from pintpot.formats.experts import split_gate_up, stack_experts
from pintpot.formats.files import damaged
from pintpot.formats.hf.alternating_experts import separate_experts
from pintpot.formats.hf.config import HfConfig
from pintpot.formats.hf.layout import HfLayout
from pintpot.formats.hf.quantised import join_parts
from pintpot.formats.hf.safetensors_file import unsupported_weights
from pintpot.formats.quants import FLOAT_TYPES, to_floats
from pintpot.formats.stored_tensor import StoredTensor

EXPERT_INDEX = re.compile(r"(?<=\.experts)\.(\d{1,6})(?=\.)")

_TOP = {"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output"}

_PREFIX = re.compile(r"^(model\.|language_model\.)+")
_UNUSED = re.compile(r"^(visual|(vision|audio)_tower|embed_(vision|audio))\.|\.inv_freq$")
_IN_LAYER = re.compile(r"(mtp\.)?layers\.(\d{1,6})\.(.+)")
_AROUND_ROLE = re.compile(r"^blk\.\d+\.|\.(weight|bias)$")


def convert_tensors(
    config: HfConfig, layout: HfLayout, stored: Iterable[Tensor]
) -> dict[str, Tensor]:
    """The multi-token prediction (MTP) layer follows the model's own, as in GGUF.

    The model runs without it, so one that is incomplete or of another design is left out.
    """
    trunk: list[Tensor] = []
    draft: list[Tensor] = []
    for tensor in stored:
        if _is_from_mlx(tensor):
            raise unsupported_weights(config.path.parent, "MLX")
        name = _PREFIX.sub("", tensor.name)
        if not _UNUSED.search(name):
            (draft if name.startswith("mtp.") else trunk).append(tensor)
    tensors = _convert(config, layout, trunk)
    with suppress(ModelError):
        layer = _convert(config, layout, draft)
        roles = {name.split(".", 2)[2].removesuffix(".weight") for name in layer}
        usual = {name.split(".")[2] for name in tensors if name.startswith("blk.0.ffn_")}
        whole = layout.mtp_needs and roles >= {*layout.mtp_needs, *usual}
        if whole and not layer.keys() & tensors.keys():
            tensors |= layer
    return tensors


def _is_from_mlx(tensor: Tensor) -> bool:
    """Even with no quantisation, MLX renames the experts and transposes the convolution."""
    is_transposed = tensor.name.endswith(".conv1d.weight") and tensor.shape[2:] == (1,)
    return is_transposed or ".switch_mlp." in tensor.name


def _convert(config: HfConfig, layout: HfLayout, stored: Iterable[Tensor]) -> dict[str, Tensor]:
    folder, depth = config.path.parent, config.size("num_hidden_layers")

    def gguf_name(name: str) -> str:
        if found := _gguf_name(EXPERT_INDEX.sub("", _PREFIX.sub("", name)), layout, depth):
            return found
        raise ModelError(
            f"{folder} has a tensor that pintpot does not know, {name!r}, so it is not "
            f"a plain {config.model_type} model. Use the publisher's own files."
        )

    joined: list[StoredTensor] = []
    if layout.alternating_experts:
        joined, stored = separate_experts(folder, stored)
    parts = []
    for tensor in stored:
        known = _gguf_name(_PREFIX.sub("", tensor.name), layout, depth) or ""
        if known.endswith(".scale") and tensor.type in FLOAT_TYPES:  # no quantised matrix's
            joined.append(StoredTensor.of(tensor.name, tensor))
        else:
            parts.append(tensor)
    joined += join_parts(folder, parts, config.scale_block())
    converted = to_gguf(folder, joined, gguf_name, layout)
    tensors = {tensor.name: tensor for tensor in converted}
    if len(tensors) < len(converted):
        raise ModelError(f"{folder} holds some tensors twice. Keep one set of weights in it.")
    return tensors


def to_gguf(
    path: Path, stored: Iterable[StoredTensor], gguf_name: Callable[[str], str], layout: HfLayout
) -> list[Tensor]:
    """Renames each tensor, converts its values, and stacks experts that are stored one by one."""
    converted: list[Tensor] = []
    unstacked: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for source in stored:
        name = gguf_name(source.name)
        if expert := EXPERT_INDEX.search(source.name):
            unstacked[name][int(expert[1])] = source
        else:
            converted += _gguf_values(path, replace(source.tensor(), name=name), layout)
    return converted + [stack_experts(path, name, experts) for name, experts in unstacked.items()]


def _gguf_name(name: str, layout: HfLayout, depth: int) -> str | None:
    if name in _TOP:
        return f"{_TOP[name]}.weight"
    if name in layout.mtp_roles:
        return f"blk.{depth}.{layout.mtp_roles[name]}.weight"
    layer = _IN_LAYER.fullmatch(name)
    if layer is None or layer[3] not in layout.layer_roles:
        return None
    role, index = layout.layer_roles[layer[3]], int(layer[2]) + (depth if layer[1] else 0)
    suffix = "" if role.endswith((".bias", ".scale")) else layout.suffixes.get(role, ".weight")
    return f"blk.{index}.{role}{suffix}"


def _gguf_values(folder: Path, tensor: Tensor, layout: HfLayout) -> list[Tensor]:
    """`tensor` already has its GGUF name, but still has Hugging Face's values."""
    role = _AROUND_ROLE.sub("", tensor.name)
    if role == "ffn_gate_up_exps":
        return split_gate_up(folder, tensor)
    is_small = role.endswith("norm") or tensor.name.endswith((".bias", ".scale"))
    if not (is_small or role in layout.conversions):
        return [tensor]
    with materialized([tensor]):
        values = to_floats(tensor)
    try:
        with np.errstate(over="ignore"):
            return [
                Tensor.from_floats(tensor.name, layout.conversions.get(role, np.asarray)(values))
            ]
    except ValueError:
        raise damaged(folder, f"tensor {tensor.name} has the shape {list(values.shape)}") from None
