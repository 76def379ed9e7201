"""A GGUF file, or the shards of one, as a Checkpoint."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from gguf import TokenType
from numpy.typing import NDArray

from pintpot.core.tensor import Scales, Tensor
from pintpot.errors import ModelError
from pintpot.formats.checkpoint import Checkpoint, Vocabulary
from pintpot.formats.experts import split_gate_up
from pintpot.formats.files import backing_files, damaged, load_file, read_scales, stored_bytes
from pintpot.formats.gguf.header import parse_header
from pintpot.formats.quants import FLOAT_TYPES

SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.IGNORECASE)

SAMPLING_KEYS = {
    "temperature": "general.sampling.temp",
    "top_k": "general.sampling.top_k",
    "top_p": "general.sampling.top_p",
    "min_p": "general.sampling.min_p",
    "repeat_penalty": "general.sampling.penalty_repeat",
}

_COMPANIONS = {
    "mmproj": "a vision projector (mmproj)",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix",
    "draft": "a draft model for speculation",
}
_COMPANION_ARCHITECTURES = {"clip": "mmproj", "dflash": "draft", "eagle3": "draft"}

T = TypeVar("T")


@dataclass(frozen=True)
class GgufFile:
    """One file as it is stored, before its keys or tensors are interpreted."""

    path: Path
    metadata: dict[str, Any]
    tensors: list[Tensor]

    def section(self, prefix: str) -> dict[str, Any]:
        """The keys that start with `prefix`, without it. Arrays become lists."""
        return {
            key.removeprefix(prefix): value.tolist() if isinstance(value, np.ndarray) else value
            for key, value in self.metadata.items()
            if key.startswith(prefix)
        }

    def get(self, key: str, kind: type[T]) -> T | None:
        value = self.metadata.get(key)
        if value is not None and not isinstance(value, kind):
            raise damaged(self.path, f"{key} has the wrong type")
        return value

    def strings(self, key: str) -> list[str]:
        values = self.get(key, list) or []
        if values and not isinstance(values[0], str):  # an array's items share one type
            raise damaged(self.path, f"{key} does not hold strings")
        return values


def open_gguf(path: Path, mapped: bool, buffer: memoryview | None = None) -> Checkpoint:
    """If `buffer` is given, it holds the file, and `path` only names it in messages."""
    shards = _read_shards(read_gguf(path, buffer or load_file(path, mapped)), mapped)
    first = shards[0]
    architecture = _architecture(first)
    tensors = _tensors(shards)
    hyperparameters = first.section(f"{architecture}.")
    if "rope.scale_linear" in hyperparameters:  # the older name
        hyperparameters.setdefault("rope.scaling.factor", hyperparameters["rope.scale_linear"])
    # Only Ollama writes this key. Files without it are tiled.
    grouped = hyperparameters.get("ssm.v_head_reordered") is False
    return Checkpoint(
        path=first.path,
        name=first.get("general.name", str) or first.path.stem,
        architecture=architecture,
        hyperparameters=hyperparameters,
        tensors=tensors,
        row_order="hf" if grouped else "gguf",
        vocabulary=_vocabulary(first, tensors),
        chat_template=first.get("tokenizer.chat_template", str),
        sampling=_sampling(first.metadata),
        files=backing_files(tensors.values()),
    )


def read_gguf(path: Path, buffer: memoryview) -> GgufFile:
    header, tensors = parse_header(path, buffer), []
    for t in header.tensors:
        data = np.frombuffer(buffer, np.uint8, stored_bytes(t.type, t.shape), t.offset)
        tensors.append(Tensor(t.name, t.type, t.shape, data.reshape(*t.shape[:-1], -1)))
    return GgufFile(path, header.metadata, tensors)


def _read_shards(given: GgufFile, mapped: bool) -> list[GgufFile]:
    count = given.get("split.count", int) or 1  # a merged file may say 0
    if count == 1:
        return [given]
    name = SHARD_NAME.fullmatch(given.path.name)
    if name is None or int(name["count"]) != count:
        raise ModelError(
            f"{given.path} is one of {count} shards, and has been renamed. Give the shards their "
            f"published names, such as NAME-00001-of-{count:05}.gguf, in one folder."
        )
    shards = []
    for index in range(count):
        path = given.path.with_name(f"{name['stem']}-{index + 1:05}{name.string[name.end(2) :]}")
        if not path.exists():
            raise ModelError(
                f"Shard {index + 1} of {count} is missing: {path}. Download it into that folder."
            )
        shards.append(given if path == given.path else read_gguf(path, load_file(path, mapped)))
        if shards[-1].get("split.no", int) != index:
            raise ModelError(
                f"{path} is not shard {index + 1} of this model. Give each shard the name that it "
                "was published under."
            )
    found = sum(len(shard.tensors) for shard in shards)
    if any(shard.get("split.tensors.count", int) not in (None, found) for shard in shards):
        raise ModelError(
            f"The shards of {given.path} do not add up to one model. "
            "Take them all from one upload to one repository."
        )
    return shards


def _architecture(file: GgufFile) -> str:
    architecture = file.get("general.architecture", str)
    kind = _COMPANION_ARCHITECTURES.get(architecture or "") or file.get("general.type", str)
    if kind in _COMPANIONS:
        raise ModelError(
            f"{file.path} is {_COMPANIONS[kind]}, not a language model. "
            "Give -m the much larger model file that it was published with."
        )
    if not architecture:
        raise damaged(file.path, "it names no architecture")
    return architecture


def _tensors(shards: list[GgufFile]) -> dict[str, Tensor]:
    path = shards[0].path
    stored = _by_name(path, (tensor for shard in shards for tensor in shard.tensors))
    whole = _with_scales(path, stored)
    return _by_name(path, (part for tensor in whole for part in _standardise(path, tensor)))


def _by_name(path: Path, tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    named: dict[str, Tensor] = {}
    for tensor in tensors:
        if named.setdefault(tensor.name, tensor) is not tensor:
            raise damaged(path, f"tensor {tensor.name} appears twice")
    return named


def _with_scales(path: Path, stored: Mapping[str, Tensor]) -> Iterable[Tensor]:
    """X.scale multiplies X.weight, or each expert of it. X.input_scale is for FP4 activations."""
    tensors = {name: each for name, each in stored.items() if not name.endswith(".input_scale")}
    for name in [name for name in tensors if name.endswith(".scale")]:
        owner = tensors.get(name.removesuffix("scale") + "weight")
        if owner is None or owner.type in FLOAT_TYPES or len(owner.shape) not in (2, 3):
            continue  # left over, so the model will refuse it
        if name.endswith(".ffn_gate_inp.scale") and tensors[name].shape == owner.shape[-1:]:
            continue  # one for each of the router's inputs, which is the model's business
        values, (*stack, rows, columns) = read_scales(path, tensors.pop(name)), owner.shape
        if values.size not in (1, math.prod(stack)):
            raise damaged(path, f"tensor {name} has {values.size} values")
        values = np.resize(values, (*stack, 1, 1))
        tensors[owner.name] = replace(owner, scales=Scales(values, rows, columns))
    return map(_unit_scales, tensors.values())


def _unit_scales(tensor: Tensor) -> Tensor:
    """The kernels take every FP8 matrix to have scales."""
    if tensor.type != "FP8" or tensor.scales or len(tensor.shape) < 2:
        return tensor
    ones = np.ones((*tensor.shape[:-2], 1, 1), np.float32)
    return replace(tensor, scales=Scales(ones, *tensor.shape[-2:]))


def _standardise(path: Path, tensor: Tensor) -> list[Tensor]:
    if tensor.name.endswith(".ffn_gate_up_exps.weight"):
        return split_gate_up(path, tensor)
    if tensor.name.endswith(".ssm_dt"):  # Ollama
        return [replace(tensor, name=f"{tensor.name}.bias")]
    if tensor.name.endswith(".ssm_conv1d.weight") and tensor.shape[1:-1] == (1,):
        return [replace(tensor, shape=tensor.shape[::2], data=tensor.data[:, 0])]
    return [tensor]


def _with_padding_unused(tokens: Sequence[str], kinds: NDArray[np.int32]) -> NDArray[np.int32]:
    """Ollama marks the untrained padding tokens as normal ones, which text could then produce."""
    end = len(tokens)
    while end and re.fullmatch(r"\[PAD\d+\]", tokens[end - 1]):
        end -= 1
    kinds[end:] = TokenType.UNUSED
    return kinds


def _vocabulary(file: GgufFile, tensors: Mapping[str, Tensor]) -> Vocabulary | None:
    tokens = file.strings("tokenizer.ggml.tokens")
    model, rule = (file.get(f"tokenizer.ggml.{key}", str) for key in ("model", "pre"))
    is_gemma = "gemma4" in (model, rule)
    if not tokens or not (model == "gpt2" or is_gemma):
        return None
    embedding = tensors.get("token_embd.weight")
    if embedding is not None and len(tokens) > embedding.shape[0]:
        raise damaged(file.path, f"it has {len(tokens)} tokens and {embedding.shape[0]} embeddings")
    kinds = file.get("tokenizer.ggml.token_type", np.ndarray)
    if kinds is None:
        kinds = np.ones(len(tokens), np.int32)
    if len(kinds) != len(tokens) or kinds.dtype.kind not in "iu":
        raise damaged(file.path, "its token types do not match its tokens")

    def token_id(role: str) -> int | None:
        value = file.get(f"tokenizer.ggml.{role}_token_id", int)
        if value is not None and not 0 <= value < len(tokens):
            raise damaged(file.path, f"its {role} token, {value}, is not in its vocabulary")
        return value

    ends = [token_id(role) for role in ("eos", "eot", "eom")]
    listed = file.get("tokenizer.ggml.eos_token_ids", np.ndarray)  # Ollama
    if listed is not None:
        ends += [int(end) for end in listed if 0 <= end < len(tokens)]
    return Vocabulary(
        tokens=tokens,
        kinds=_with_padding_unused(tokens, kinds.astype(np.int32)),
        merges=file.strings("tokenizer.ggml.merges"),
        pre_tokenizer="gemma4" if is_gemma else rule or "default",
        bos_id=token_id("bos"),
        eos_ids=tuple(dict.fromkeys(end for end in ends if end is not None)),
        add_bos=is_gemma or bool(file.get("tokenizer.ggml.add_bos_token", int)),  # as llama.cpp
        add_eos=bool(file.get("tokenizer.ggml.add_eos_token", int)),
    )


def _sampling(metadata: Mapping[str, Any]) -> dict[str, float]:
    values = {name: metadata.get(key) for name, key in SAMPLING_KEYS.items()}
    return {
        name: round(value, 6)  # float32 stores 0.95 as 0.949999988
        for name, value in values.items()
        if isinstance(value, int | float) and math.isfinite(value)
    }
