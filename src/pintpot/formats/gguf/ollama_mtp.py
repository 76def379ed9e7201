"""The MTP layer in Ollama's GGUFs, which its converter leaves partly in Hugging Face's form.

Its tensors are `mtp.fc`, `mtp.norm` and so on, and `mtp.layers.0.ROLE` with GGUF's roles. Each
expert may be a tensor of its own.
"""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from pintpot.core.tensor import Tensor
from pintpot.errors import ModelError
from pintpot.formats.hf.layout import HfLayout
from pintpot.formats.hf.tensors import EXPERT_INDEX, to_gguf
from pintpot.formats.quants import to_floats
from pintpot.formats.stored_tensor import StoredTensor

PREFIX = "mtp."

_LAYER = "mtp.layers.0."


def convert_mtp(
    path: Path, stored: Iterable[Tensor], layout: HfLayout, depth: int
) -> dict[str, Tensor]:
    """The layer as llama.cpp stores it: as block number `depth`, after the model's own."""
    named = {tensor.name.removesuffix(".weight"): tensor for tensor in stored}
    roles = {**layout.layer_roles, **{role: role for role in layout.layer_roles.values()}}
    if _norms_include_one(named):
        outside = {r: f for r, f in layout.conversions.items() if r in layout.mtp_roles.values()}
        layout = replace(layout, conversions=outside)

    def gguf_name(name: str) -> str:
        name = EXPERT_INDEX.sub("", name)
        if role := layout.mtp_roles.get(name) or roles.get(name.removeprefix(_LAYER)):
            return f"blk.{depth}.{role}.weight"
        raise ModelError(f"{path} has a tensor that pintpot does not know, {name[:80]!r}.")

    sources = (StoredTensor.of(name, tensor, tensor.scales) for name, tensor in named.items())
    return {tensor.name: tensor for tensor in to_gguf(path, sources, gguf_name, layout)}


def _norms_include_one(named: dict[str, Tensor]) -> bool:
    """Whether 1 was added to the norms inside the layer. It is never added to those outside it.

    Ollama's converter added it, its loader expects it missing, and no key says which. The first
    norm shows it: once trained, its mean is near 0 without the 1, and near 1 with it.
    """
    norm = named.get(f"{_LAYER}attn_norm")
    return norm is not None and bool(to_floats(norm).mean() > 0.5)
