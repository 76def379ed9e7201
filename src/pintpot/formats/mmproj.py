"""A vision encoder, from an mmproj GGUF or a safetensors folder, as a Checkpoint of its own.

Tensors have the mmproj's names, and hyperparameters its keys without "clip.vision.".
"""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pintpot.core.tensor import Tensor, materialize
from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import damaged, load_file
from pintpot.formats.gguf.reader import read_gguf
from pintpot.formats.hf.json_file import read_json
from pintpot.formats.hf.safetensors_file import INDEX, read_safetensors
from pintpot.formats.stored_tensor import StoredTensor

PROJECTOR = "qwen3vl_merger"

_KEYS = {
    "depth": "block_count",
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_heads": "attention.head_count",
    "patch_size": "patch_size",
    "spatial_merge_size": "spatial_merge_size",
    "out_hidden_size": "projection_dim",
}
_MODULES = {
    "patch_embed.proj": "v.patch_embd",
    "pos_embed": "v.position_embd",
    "merger.norm": "v.post_ln",
    "merger.linear_fc1": "mm.0",
    "merger.linear_fc2": "mm.2",
}
_IN_BLOCK = {
    "norm1": "ln1",
    "norm2": "ln2",
    "attn.qkv": "attn_qkv",
    "attn.proj": "attn_out",
    "mlp.linear_fc1": "ffn_up",
    "mlp.linear_fc2": "ffn_down",
}
_VISUAL = re.compile(r"(model\.|language_model\.)*visual\.(?P<module>.+)\.(?P<part>\w+)")
_BLOCK = re.compile(r"blocks\.(\d{1,6})\.(.+)")


def open_mmproj(path: Path, buffer: memoryview | None = None) -> Checkpoint:
    """If `buffer` is given, it holds the file, and `path` only names it in messages."""
    file = read_gguf(path, buffer or load_file(path))
    metadata = file.section("")
    if metadata.get("general.architecture") != "clip":
        raise ModelError(
            f"{path} is not a vision encoder. Give --mmproj the file with mmproj in its name that "
            "was published with the model."
        )
    projector = metadata.get("clip.projector_type", metadata.get("clip.vision.projector_type"))
    if projector != PROJECTOR:
        raise _other_model(path, f"its projector is {projector!s:.40}, not {PROJECTOR}")
    tensors = {tensor.name: tensor for tensor in file.tensors}
    keys = {key.removeprefix("clip.vision."): value for key, value in metadata.items()}
    return _encoder(path, str(metadata.get("general.name", "")), keys, tensors)


def open_folder_encoder(folder: Path) -> Checkpoint | None:
    """None if the checkpoint is text-only. Such exports often keep their `vision_config`."""
    config = read_json(folder / "config.json").get("vision_config")
    if not isinstance(config, dict):
        return None
    tensors = {
        tensor.name: tensor
        for name in encoder_shards(folder, sorted(p.name for p in folder.glob("*.safetensors")))
        for stored in read_safetensors(folder / name, True)
        for tensor in _renamed(folder, stored)
    }
    if not tensors:
        return None
    if (activation := config.get("hidden_act", "gelu_pytorch_tanh")) != "gelu_pytorch_tanh":
        raise _other_model(folder, f"its activation is {activation!s:.40}")
    processor = read_json(folder / "preprocessor_config.json", optional=True)
    keys = {key: config[name] for name, key in _KEYS.items() if name in config}
    keys |= {key: processor[key] for key in ("image_mean", "image_std") if key in processor}
    return _encoder(folder, folder.name, keys, tensors)


def encoder_shards(folder: Path, names: list[str]) -> list[str]:
    """The shards among `names` that may hold the encoder, going by the folder's index."""
    places = read_json(folder / INDEX, optional=True).get("weight_map")
    if not isinstance(places, dict):
        return names
    listed = {str(file) for tensor, file in places.items() if _VISUAL.fullmatch(tensor)}
    return [name for name in names if (name in listed if listed else "vis" in name)]


def _encoder(
    path: Path, name: str, keys: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> Checkpoint:
    if any("deepstack" in tensor for tensor in tensors):
        raise _other_model(path, "it has the DeepStack layers of Qwen3-VL")
    return Checkpoint(path, name, "clip", keys, tensors, row_order="gguf")


def _other_model(path: Path, reason: str) -> ModelError:
    return ModelError(
        f"{path} is the vision encoder of another kind of model: {reason}. Use the one that was "
        "published with this model."
    )


def _renamed(folder: Path, stored: Tensor) -> Iterator[Tensor]:
    visual = _VISUAL.fullmatch(stored.name)
    if visual is None or visual["part"] == "inv_freq":
        return
    module = _MODULES.get(visual["module"], visual["module"])
    if block := _BLOCK.fullmatch(module):
        module = f"v.blk.{block[1]}.{_IN_BLOCK.get(block[2], block[2])}"
    tensor = StoredTensor.of(f"{module}.{visual['part']}", stored).tensor()
    materialize([tensor])
    if tensor.name != "v.patch_embd.weight":
        yield tensor
        return
    if len(tensor.shape) != 5 or tensor.shape[2] != 2:  # [out, colour, frame, row, column]
        raise damaged(folder, f"tensor {stored.name} has the shape {list(tensor.shape)}")
    shape = tensor.shape[:2] + tensor.shape[3:]
    for frame, suffix in enumerate(("", ".1")):
        yield Tensor(tensor.name + suffix, tensor.type, shape, tensor.data[:, :, frame])
