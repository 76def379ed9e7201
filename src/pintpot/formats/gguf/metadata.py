"""The metadata of a GGUF that is being written. Each value is packed, after its type."""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf import GGUFValueType as Kind

from pintpot.formats.checkpoint import MTP_SIZES, Checkpoint, Vocabulary
from pintpot.formats.files import load_file
from pintpot.formats.gguf.header import parse_header
from pintpot.formats.gguf.reader import SAMPLING_KEYS

Metadata = dict[str, bytes]

_CODES = {Kind(kind): code for kind, code in enumerate("BbHhIif?--Qqd") if code != "-"}
_KINDS = {bool: Kind.BOOL, int: Kind.UINT32, float: Kind.FLOAT32, str: Kind.STRING}


def pack_string(text: str) -> bytes:
    data = text.encode(errors="replace")
    return struct.pack("<Q", len(data)) + data


def pack(value: Any, kind: Kind | None = None) -> bytes:
    """Integers are unsigned, except in lists, as llama.cpp's converter writes them."""
    if not isinstance(value, list):
        kind = _KINDS[type(value)] if kind is None else kind
        return struct.pack("<I", kind) + _values(kind, [value])
    item = type(value[0]) if value else str
    kind = Kind.INT32 if item is int else _KINDS[item]
    return struct.pack("<IIQ", Kind.ARRAY, kind, len(value)) + _values(kind, value)


def _values(kind: Kind, values: list[Any]) -> bytes:
    if kind == Kind.STRING:
        return b"".join(map(pack_string, values))
    return np.array(values, f"<{_CODES[kind]}").tobytes()


def model_metadata(checkpoint: Checkpoint, file_type: int) -> Metadata:
    """Describes the checkpoint as one file in GGUF's row order. A GGUF source keeps its keys."""
    prefix = f"{checkpoint.architecture}."
    metadata = {
        "general.architecture": pack(checkpoint.architecture),
        "general.name": pack(checkpoint.name),
        "general.file_type": pack(file_type),
        "general.quantization_version": pack(2),
    }
    stored = {} if checkpoint.path.is_dir() else _stored_metadata(checkpoint.path)
    if not any(key.startswith(prefix) for key in stored):  # or it has another name for the family
        sizes = _without_implied(checkpoint.hyperparameters)
        metadata |= {prefix + key: pack(value) for key, value in sizes.items()}
        return metadata | _chat_metadata(checkpoint)
    for key in filter(checkpoint.hyperparameters.get, MTP_SIZES):
        metadata[prefix + key] = pack(checkpoint.hyperparameters[key])
    outdated = ("split.", "general.alignment", f"{prefix}ssm.v_head_reordered")
    return metadata | {
        k: v for k, v in stored.items() if k not in metadata and not k.startswith(outdated)
    }


def _without_implied(sizes: Mapping[str, Any]) -> dict[str, Any]:
    """Only newer llama.cpp reads a list of recurrent layers, so prefer the interval."""
    kept = dict(sizes)
    if listed := kept.pop("attention.recurrent_layers", None):
        recurrent = [index for index, flag in enumerate(listed) if flag]
        depth = sizes["block_count"] - sizes.get("nextn_predict_layers", 0)
        for interval in (sizes["full_attention_interval"], *range(2, depth + 1)):
            if recurrent == [index for index in range(depth) if (index + 1) % interval]:
                return kept | {"full_attention_interval": interval}
        kept["attention.recurrent_layers"] = [i in recurrent for i in range(sizes["block_count"])]
    return kept


def _chat_metadata(checkpoint: Checkpoint) -> Metadata:
    metadata = {
        SAMPLING_KEYS[name]: pack(int(value), Kind.INT32) if name == "top_k" else pack(float(value))
        for name, value in checkpoint.sampling.items()
        if abs(value) < 1 << 31
    }
    if checkpoint.vocabulary is not None:
        values = _tokenizer_values(checkpoint.vocabulary).items()
        metadata |= {f"tokenizer.ggml.{key}": pack(v) for key, v in values if v is not None}
    if checkpoint.chat_template is not None:
        metadata["tokenizer.chat_template"] = pack(checkpoint.chat_template)
    return metadata


def _tokenizer_values(vocabulary: Vocabulary) -> dict[str, Any]:
    ends = ("eos_token_id", "eot_token_id", "eom_token_id")
    return {
        "model": "gpt2" if vocabulary.is_byte_level else "gemma4",
        "add_space_prefix": None if vocabulary.is_byte_level else False,
        "pre": vocabulary.pre_tokenizer,
        "tokens": list(vocabulary.tokens),
        "token_type": vocabulary.kinds.tolist(),
        "merges": list(vocabulary.merges),
        "add_bos_token": vocabulary.add_bos,
        "add_eos_token": vocabulary.add_eos or None,
        "bos_token_id": vocabulary.bos_id,
        **dict(zip(ends, vocabulary.eos_ids, strict=False)),
    }


def _stored_metadata(path: Path) -> Metadata:
    """Copied byte for byte, because llama.cpp checks the exact type of every value."""
    data = load_file(path)
    return {key: bytes(data[span]) for key, span in parse_header(path, data).value_spans.items()}
