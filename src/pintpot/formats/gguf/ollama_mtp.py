"""The MTP layer of Ollama's GGUFs, whose converter leaves it half as Hugging Face has it.

Its tensors are `mtp.fc`, `mtp.norm` and so on, and `mtp.layers.0.ROLE` with GGUF's roles. Experts
may be a tensor each.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pintpot.core.tensor import Tensor
from pintpot.errors import ModelError
from pintpot.formats.experts import stack_experts
from pintpot.formats.hf.layout import HfLayout
from pintpot.formats.hf.tensors import gguf_values
from pintpot.formats.quants import to_floats
from pintpot.formats.stored_tensor import StoredTensor

PREFIX = "mtp."

_LAYER = "mtp.layers.0."
_ONE_EXPERT = re.compile(r"(?<=\.experts)\.(\d{1,6})(?=\.)")


def convert_mtp(
    path: Path, stored: Iterable[Tensor], layout: HfLayout, depth: int
) -> dict[str, Tensor]:
    """As llama.cpp stores it, in the block after the model's `depth`."""
    named = {tensor.name.removesuffix(".weight"): tensor for tensor in stored}
    in_layer = replace(layout, conversions={}) if _has_its_ones(named) else layout
    converted: list[Tensor] = []
    unstacked: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
    for name, tensor in named.items():
        target = f"blk.{depth}.{_role(path, _ONE_EXPERT.sub('', name), layout)}.weight"
        if expert := _ONE_EXPERT.search(name):
            unstacked[target][int(expert[1])] = StoredTensor.of(target, tensor)
        else:
            rules = in_layer if name.startswith(_LAYER) else layout
            converted += gguf_values(path, replace(tensor, name=target), rules)
    converted += [stack_experts(path, name, experts) for name, experts in unstacked.items()]
    return {tensor.name: tensor for tensor in converted}


def _role(path: Path, name: str, layout: HfLayout) -> str:
    roles = {**layout.layer_roles, **{role: role for role in layout.layer_roles.values()}}
    if role := layout.mtp_roles.get(name) or roles.get(name.removeprefix(_LAYER)):
        return role
    raise ModelError(f"{path} has a tensor that pintpot does not know, {name[:80]!r}.")


def _has_its_ones(named: dict[str, Tensor]) -> bool:
    """Whether 1 was added to the norms inside the layer. It never is to those around it.

    Ollama's converter added it, its loader expects it missing, and no key tells. The first norm
    does: trained, its mean is near 0 without and near 1 with.
    """
    norm = named.get(f"{_LAYER}attn_norm")
    return norm is not None and bool(to_floats(norm).mean() > 0.5)
