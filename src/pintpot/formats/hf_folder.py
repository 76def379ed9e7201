"""A Hugging Face folder of safetensors, as a Checkpoint."""

from pathlib import Path

from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.files import damaged
from pintpot.formats.hf_config import Config
from pintpot.formats.hf_tensors import convert_tensors, is_unstacked
from pintpot.formats.hf_tokenizer import read_template, read_vocabulary
from pintpot.formats.json_file import read_json
from pintpot.formats.safetensors_file import aligned, is_misaligned, read_safetensors

_SAMPLING = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repeat_penalty": "repetition_penalty",
}


def open_folder(folder: Path, mapped: bool, copy: bool = True) -> Checkpoint:
    """Without `copy`, weights that would need one read as zeros."""
    if not (folder / "config.json").exists():
        raise ModelError(
            f"{folder} has no config.json. Give a .gguf file, or a folder that holds config.json "
            "and .safetensors files."
        )
    config = Config(folder / "config.json")
    hyperparameters, llama = config.hyperparameters(), config.architecture == "llama"
    stored = [tensor for path in _shards(folder) for tensor in read_safetensors(path, mapped)]
    tensors = convert_tensors(folder, (aligned(each, copy) for each in stored), llama, copy)
    if "token_embd.weight" not in tensors:
        raise damaged(folder, "it has no token embeddings")
    rows = tensors["token_embd.weight"].shape[0]
    generation = read_json(folder / "generation_config.json", optional=True)
    return Checkpoint(
        path=folder,
        name=_name(folder),
        architecture=config.architecture,
        hyperparameters=hyperparameters,
        tensors=tensors,
        row_order="hf",
        vocabulary=read_vocabulary(folder, not llama, rows, config.values | generation),
        chat_template=read_template(folder),
        sampling={
            name: generation[key]
            for name, key in _SAMPLING.items()
            if isinstance(generation.get(key), int | float)
        },
        mappable=not any(is_unstacked(each) or is_misaligned(each) for each in stored),
    )


def _shards(folder: Path) -> list[Path]:
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if index.exists():
        names = read_json(index).get("weight_map")
        if not isinstance(names, dict) or not all(
            isinstance(name, str) and Path(name).name == name for name in names.values()
        ):
            raise damaged(index, "its weight_map does not name files in this folder")
        paths = [folder / name for name in sorted(set(names.values()))]
    else:
        paths = [single] if single.exists() else sorted(folder.glob("*.safetensors"))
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
