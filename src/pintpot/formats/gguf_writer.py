"""A Hugging Face Llama model as a Q8_0 GGUF that llama.cpp reads too."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from pintpot.formats.checkpoint import Checkpoint, Tensor, Vocabulary
from pintpot.formats.files import stored_bytes
from pintpot.formats.gguf_file import SAMPLING_KEYS
from pintpot.formats.quants import dequantize

_ROWS_AT_ONCE = 256  # keeps the float32 copies in the CPU's cache


def write_llama_q8_0(checkpoint: Checkpoint, path: Path) -> None:
    assert checkpoint.architecture == "llama" and checkpoint.row_order == "hf"
    writer = gguf.GGUFWriter(path, "llama")
    try:
        _add_metadata(writer, checkpoint)
        for tensor in checkpoint.tensors.values():
            kind = _stored_type(tensor)
            size, ggml = stored_bytes(kind, tensor.shape), gguf.GGMLQuantizationType[kind]
            writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), size, ggml)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for tensor in checkpoint.tensors.values():
            data = _encode(tensor)
            if tensor.name.endswith((".attn_q.weight", ".attn_k.weight")):
                data = _pair_rotary_rows(data, checkpoint.hyperparameters["attention.key_length"])
            writer.write_tensor_data(data)
    finally:
        writer.close()


def _add_metadata(writer: gguf.GGUFWriter, checkpoint: Checkpoint) -> None:
    writer.add_name(checkpoint.name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    add: dict[type, Any] = {
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
    }
    for key, value in checkpoint.hyperparameters.items():
        add[type(value)](f"llama.{key}", value)
    for name, value in checkpoint.sampling.items():
        if name == "top_k":
            writer.add_int32(SAMPLING_KEYS[name], int(value))
        else:
            writer.add_float32(SAMPLING_KEYS[name], value)
    if checkpoint.vocabulary is not None:
        _add_vocabulary(writer, checkpoint.vocabulary)
    if checkpoint.chat_template is not None:
        writer.add_chat_template(checkpoint.chat_template)


def _add_vocabulary(writer: gguf.GGUFWriter, vocabulary: Vocabulary) -> None:
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(vocabulary.pre_tokenizer)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.kinds.tolist())
    writer.add_token_merges(vocabulary.merges)
    writer.add_add_bos_token(vocabulary.add_bos)
    if vocabulary.bos_id is not None:
        writer.add_bos_token_id(vocabulary.bos_id)
    if vocabulary.eos_ids:
        writer.add_eos_token_id(vocabulary.eos_ids[0])


def _stored_type(tensor: Tensor) -> str:
    return "Q8_0" if len(tensor.shape) == 2 and tensor.shape[1] % 32 == 0 else "F32"


def _encode(tensor: Tensor) -> NDArray[Any]:
    if _stored_type(tensor) == "F32":
        return dequantize(tensor.data, tensor.type)
    pieces = np.array_split(tensor.data, -(-len(tensor.data) // _ROWS_AT_ONCE))
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    return np.concatenate([gguf.quantize(dequantize(rows, tensor.type), q8_0) for rows in pieces])


def _pair_rotary_rows(rows: NDArray[Any], head_size: int) -> NDArray[Any]:
    """In each head, rows i and i + half become rows 2i and 2i + 1."""
    halves = rows.reshape(-1, 2, head_size // 2, rows.shape[-1])
    return halves.swapaxes(1, 2).reshape(rows.shape)
