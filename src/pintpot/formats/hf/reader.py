"""A Hugging Face folder of safetensors, as a Checkpoint."""

import itertools
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import backing_files, damaged, random_access
from pintpot.formats.hf.config import HfConfig
from pintpot.formats.hf.json_file import read_json
from pintpot.formats.hf.layout import HfLayout
from pintpot.formats.hf.pooling import read_pooling
from pintpot.formats.hf.safetensors_file import INDEX, read_safetensors
from pintpot.formats.hf.tensors import convert_tensors
from pintpot.formats.hf.tokenizer import read_template, read_vocabulary

_SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
}


def read_config(folder: Path) -> HfConfig:
    if not (folder / "config.json").exists():
        raise ModelError(
            f"{folder} has no config.json. Give a .gguf file, or a folder that holds config.json "
            "and .safetensors files."
        )
    return HfConfig(folder / "config.json")


def open_folder(config: HfConfig, architecture: str, layout: HfLayout, mapped: bool) -> Checkpoint:
    """Weights that need a copy are left lazy."""
    folder, hyperparameters = config.path.parent, layout.hyperparameters(config)
    hyperparameters |= read_pooling(config)
    shards = [read_safetensors(path, mapped) for path in _shards(folder)]
    with random_access(shard[0].data for shard in shards if shard and mapped):
        tensors = convert_tensors(config, layout, itertools.chain(*shards))
    hyperparameters |= _mtp_sizes(hyperparameters, tensors)
    if "token_embd.weight" not in tensors:
        raise damaged(folder, "it has no token embeddings")
    rows = tensors["token_embd.weight"].shape[0]
    generation = read_json(folder / "generation_config.json", optional=True)
    return Checkpoint(
        path=folder,
        name=_name(folder),
        architecture=architecture,
        hyperparameters=hyperparameters,
        tensors=tensors,
        row_order="hf",
        vocabulary=read_vocabulary(folder, layout.pre_tokenizer, rows, config.values | generation),
        chat_template=read_template(folder),
        sampling={
            name: generation[key]
            for name, key in _SAMPLING.items()
            if isinstance(generation.get(key), int | float)
        },
        mappable=not any(tensor.lazy for tensor in tensors.values()),
        files=backing_files(shard[0] for shard in shards if shard),
    )


def _mtp_sizes(hyperparameters: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """GGUF counts the MTP layers among the blocks. config.json lists them even when absent."""
    depth, present = hyperparameters["block_count"], {".".join(n.split(".")[:2]) for n in names}
    count = next(n for n in itertools.count() if f"blk.{depth + n}" not in present)
    if not count or f"blk.{depth}.nextn.eh_proj.weight" not in names:
        return {}
    found = {"block_count": depth + count, "nextn_predict_layers": count}
    if recurrent := hyperparameters.get("attention.recurrent_layers"):
        found["attention.recurrent_layers"] = recurrent + [False] * count
    return found


def _shards(folder: Path) -> list[Path]:
    index, single = folder / INDEX, folder / "model.safetensors"
    if index.exists():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict) or not all(
            isinstance(name, str) and Path(name).name == name for name in names.values()
        ):
            raise damaged(index, "its weight_map does not name files in this folder")
        paths = [folder / name for name in sorted(set(names.values()))]
    else:
        paths = [single] if single.exists() else sorted(folder.glob("*.safetensors"))
    # llm-compressor saves these separately, and its index may not list them.
    apart = [folder / f"model_{part}.safetensors" for part in ("mtp", "visual")]
    paths += [path for path in apart if path.exists() and path not in paths]
    if not paths:
        raise ModelError(f"{folder} has no .safetensors files. Download the model's weights too.")
    if missing := [path.name for path in paths if not path.exists()]:
        raise ModelError(
            f"{len(missing)} of the {len(paths)} shards in {folder} are missing, starting with "
            f"{missing[0]}. Download them into that folder."
        )
    return paths


def _name(folder: Path) -> str:
    folder = folder.resolve()
    if folder.parent.name == "snapshots":  # a cache: [models--]owner--repo/snapshots/HASH
        return folder.parent.parent.name.rpartition("--")[2]
    return folder.name
