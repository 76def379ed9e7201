"""Reading Hugging Face folders. tests/oracles checks the same conversion by its logits."""

import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save, save_file

from pintpot.errors import ModelError
from pintpot.formats import dequantize
from pintpot.formats.hf.config import HfConfig
from pintpot.loader import open_checkpoint, resolve_model
from pintpot.loader.resolve import read_headers
from pintpot.models.families.qwen35 import QWEN35_MOE
from tests.support.model_files.hf_folder import (
    LLAMA,
    TOKENIZER,
    llama_tensors,
    random_tensors,
    write_folder,
)

QWEN = {
    "model_type": "qwen3_5_moe",
    "text_config": {
        **LLAMA,
        "model_type": "qwen3_5_moe_text",
        "layer_types": ["linear_attention"],
        "linear_conv_kernel_dim": 4,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 6,
        "num_experts": 12,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 4,
        "shared_expert_intermediate_size": 4,
    },
}


def values(checkpoint, name):
    return dequantize(checkpoint.tensors[name].data, checkpoint.tensors[name].type)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_qwen_values_follow_gguf(tmp_path, prefix):
    layer = f"{prefix}layers.0."
    stored = random_tensors(
        {
            f"{prefix}embed_tokens.weight": (8, 64),
            f"{layer}input_layernorm.weight": (64,),
            f"{layer}linear_attn.norm.weight": (32,),
            f"{layer}linear_attn.A_log": (6,),
            f"{layer}linear_attn.dt_bias": (6,),
            f"{layer}linear_attn.conv1d.weight": (320, 1, 4),
            f"{layer}mlp.experts.gate_up_proj": (12, 8, 64),
            **{f"{layer}mlp.experts.{e}.down_proj.weight": (64, 4) for e in range(12)},
            "model.visual.pos_embed.weight": (2, 2),
            "mtp.fc.weight": (2, 2),
        }
    )
    checkpoint = open_checkpoint(write_folder(tmp_path, QWEN, stored))
    hf = {name.removeprefix(layer).removesuffix(".weight"): x for name, x in stored.items()}
    expected = {
        "attn_norm.weight": hf["input_layernorm"] + 1,
        "ssm_norm.weight": hf["linear_attn.norm"],
        "ssm_a": -np.exp(hf["linear_attn.A_log"]),
        "ssm_dt.bias": hf["linear_attn.dt_bias"],
        "ssm_conv1d.weight": hf["linear_attn.conv1d"][:, 0],
        "ffn_gate_exps.weight": hf["mlp.experts.gate_up_proj"][:, :4],
        "ffn_up_exps.weight": hf["mlp.experts.gate_up_proj"][:, 4:],
        "ffn_down_exps.weight": [hf[f"mlp.experts.{e}.down_proj"] for e in range(12)],
    }
    assert set(checkpoint.tensors) == {"token_embd.weight", *(f"blk.0.{n}" for n in expected)}
    for name, weights in expected.items():
        np.testing.assert_array_equal(values(checkpoint, f"blk.0.{name}"), weights, name)
    assert (checkpoint.architecture, checkpoint.row_order) == ("qwen35moe", "hf")
    assert not checkpoint.tensors["blk.0.ffn_up_exps.weight"].data.flags.writeable  # still mapped
    assert checkpoint.vocabulary is None
    headers = read_headers(str(tmp_path))
    assert not (headers.mappable or values(headers, "blk.0.ffn_down_exps.weight").any())
    assert headers.tensors["blk.0.ffn_down_exps.weight"].shape == (12, 64, 4)


def test_the_real_config_gives_the_real_files_keys(shared_dir, standin):
    found = QWEN35_MOE.hf.hyperparameters(HfConfig(shared_dir / "data/qwen3.6/config.json"))
    assert found.pop("attention.recurrent_layers") == [True, True, True, False] * 10
    expected = dict(open_checkpoint(standin("full", sparse=True)).hyperparameters)
    epsilon = "attention.layer_norm_rms_epsilon"
    assert found.pop(epsilon) == pytest.approx(expected.pop(epsilon))
    assert found == expected


def test_rope_scaling_is_passed_on(tmp_path):
    scaling = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32}
    folder = write_folder(tmp_path, {**LLAMA, "rope_theta": 500, "rope_scaling": scaling})
    assert {k: v for k, v in open_checkpoint(folder).hyperparameters.items() if "rope" in k} == {
        "rope.freq_base": 500,
        "rope.dimension_count": 32,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 4,
        "rope.scaling.original_context_length": 32,
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_text_files_saved_on_windows(tmp_path, encoding):
    generation = {"eos_token_id": [4, 3], "top_k": 20, "repetition_penalty": 1.1}
    write_folder(tmp_path, tokenizer=TOKENIZER, generation_config=generation)
    (tmp_path / "chat_template.jinja").write_text("one\ntwo")
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text(), encoding, newline="\r\n")
    checkpoint = open_checkpoint(resolve_model(str(tmp_path / "model.safetensors")))
    vocabulary = checkpoint.vocabulary
    assert vocabulary.tokens[:6] == ["a", "b", "ab", "<|im_end|>", "<think>", "[PAD5]"]
    assert vocabulary.kinds.tolist() == [1, 1, 1, 3, 4, 5, 5, 5]
    assert (vocabulary.merges, vocabulary.pre_tokenizer) == (["a b"], "smollm")
    assert (vocabulary.eos_ids, vocabulary.add_bos) == ((4, 3), False)
    assert checkpoint.chat_template == "one\ntwo"
    assert checkpoint.sampling == {"top_k": 20, "repeat_penalty": 1.1}


@pytest.mark.parametrize("first_line", ["", "#version: 0.2\n"])
def test_vocab_and_merges_in_place_of_tokenizer_json(tmp_path, first_line):
    settings = {"added_tokens_decoder": {"3": {"content": "<|im_end|>"}}, "chat_template": "hi"}
    write_folder(tmp_path, vocab=TOKENIZER["model"]["vocab"], tokenizer_config=settings)
    (tmp_path / "merges.txt").write_text(f"{first_line}# #\na b\n")
    checkpoint = open_checkpoint(tmp_path)
    assert checkpoint.vocabulary.merges == ["# #", "a b"]
    assert (checkpoint.vocabulary.tokens[3], checkpoint.chat_template) == ("<|im_end|>", "hi")


def test_shards_and_a_missing_one(tmp_path):
    stored = {name: x.astype(np.float16) for name, x in llama_tensors().items()}
    files = {name: f"model-{n}.safetensors" for n, name in enumerate(stored)}
    write_folder(tmp_path, **{"model.safetensors.index": {"weight_map": files}})
    for name, file in files.items():
        save_file({name: stored[name]}, tmp_path / file)
    checkpoint = open_checkpoint(tmp_path, mmap=False)
    assert (len(checkpoint.tensors), checkpoint.tensors["token_embd.weight"].type) == (5, "F16")
    assert np.array_equal(values(checkpoint, "output_norm.weight"), stored["model.norm.weight"])
    (tmp_path / "model-2.safetensors").unlink()
    with pytest.raises(ModelError, match=r"1 of the 5 shards .* model-2\.safetensors"):
        open_checkpoint(tmp_path)


def test_data_after_an_unpadded_header_is_aligned(tmp_path):
    path = write_folder(tmp_path) / "model.safetensors"
    data = path.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    path.write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])
    assert not read_headers(str(tmp_path)).tensors["token_embd.weight"].data.any()
    embedding = open_checkpoint(tmp_path).tensors["token_embd.weight"].data
    assert embedding.ctypes.data % 4 == 0
    assert embedding.tobytes() == llama_tensors()["model.embed_tokens.weight"].tobytes()


def test_an_empty_tensor_is_passed_over(tmp_path):
    write_folder(tmp_path, tensors=llama_tensors() | {"spare": np.zeros((0, 4), np.float32)})
    assert len(open_checkpoint(tmp_path).tensors) == len(llama_tensors())


def test_a_huge_config_is_refused_unread(tmp_path):
    os.truncate(write_folder(tmp_path) / "config.json", 129 << 20)
    with pytest.raises(ModelError, match="limit of 128 MiB"):
        open_checkpoint(tmp_path)


def config(**changes) -> bytes:
    return json.dumps({**LLAMA, **changes}).encode()


INT4 = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
PAIR = save({name: np.zeros(1, np.float32) for name in "ab"})
FAULTS = [
    ("config.json", config(quantization_config={"quant_method": "gptq"}), "GPTQ .* not read"),
    ("config.json", config(quantization_config=INT4), "pack-quantized .* not read"),
    ("config.json", config(model_type="gemma3"), "architecture 'gemma3'"),
    ("config.json", config(hidden_size="64"), "hidden_size must be"),
    ("config.json", b"{", "ends early. Download it again"),
    ("config.json", b'{"model_ty', "ends early. Download it again"),
    ("config.json", b"{,}", "JSON does not parse.*SHA-256"),
    ("tokenizer.json", b'{"model": {"vocab": {"a": 8}, "merges": []}}', "token 8 is outside"),
    ("tokenizer.json", b"{}", "tokenizer files are malformed"),
    ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ("model.safetensors", save(llama_tensors())[:-100], " 100 are missing"),
    ("model.safetensors", save({"x.weight": np.zeros(2, np.uint8)}), "has no scales"),
    ("model.safetensors", save({"x.weight": np.zeros(2, np.int32)}), "I32 weights"),
    ("model.safetensors", save({"x.bias": np.zeros(2, np.float32)}), "does not know, 'x.bias'"),
    ("model.safetensors", PAIR.replace(b"[4,8]", b"[2,6]"), "overlap"),
    ("model.safetensors", PAIR.replace(b'"b"', b'"a"'), "leave a gap"),
    ("model.safetensors.index.json", b'{"weight_map": {"a": "../b"}}', "in this folder"),
]


@pytest.mark.parametrize(("name", "content", "message"), FAULTS, ids=range(len(FAULTS)))
def test_each_fault_has_its_message(tmp_path, name, content, message):
    (write_folder(tmp_path) / name).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        open_checkpoint(tmp_path)


@settings(max_examples=300)
@given(
    st.sampled_from(["model.safetensors", "config.json", "tokenizer.json"]),
    st.integers(0, 450),
    st.sampled_from(b'019-.e"[]{},:\0\xff'),
)
def test_a_mutated_file_is_refused_or_stays_in_bounds(tmp_path_factory, name, at, byte):
    folder = write_folder(tmp_path_factory.mktemp("mutated"), tokenizer=TOKENIZER)
    data = bytearray((folder / name).read_bytes())
    data[at % len(data)] = byte
    (folder / name).write_bytes(data)
    try:
        checkpoint = open_checkpoint(folder)
    except ModelError:
        return
    for tensor in checkpoint.tensors.values():
        assert values(checkpoint, tensor.name).shape == tensor.shape
