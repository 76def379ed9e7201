import shutil
from types import SimpleNamespace

import gguf
import numpy as np
import psutil
import pytest

from pintpot.errors import ModelError, SettingsError
from pintpot.loader import open_checkpoint, resolve_model
from tests.support.model_files.gguf_edit import rewrite


def assert_same_tensors(left, right):
    assert left.tensors.keys() == right.tensors.keys()
    for name, tensor in left.tensors.items():
        assert (tensor.type, tensor.shape) == (right.tensors[name].type, right.tensors[name].shape)
        assert np.array_equal(tensor.data, right.tensors[name].data)


@pytest.mark.parametrize("mmap", [True, False])
def test_reads_what_the_gguf_package_reads(standin, mmap):
    path = standin(mix="every", mtp=True)
    ours, theirs = open_checkpoint(path, mmap), gguf.GGUFReader(path)
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        found = ours.tensors[tensor.name]
        assert (found.type, found.shape) == (tensor.tensor_type.name, tuple(tensor.shape[::-1]))
        assert found.data.shape[:-1] == found.shape[:-1]
        assert found.data.tobytes() == tensor.data.tobytes()
        assert not found.data.flags.writeable
    stored = {name: field.contents() for name, field in theirs.fields.items()}
    assert {f"qwen35moe.{key}": value for key, value in ours.hyperparameters.items()} == {
        key: value for key, value in stored.items() if key.startswith("qwen35moe.")
    }
    vocabulary = ours.vocabulary
    assert list(vocabulary.tokens) == stored["tokenizer.ggml.tokens"]
    assert list(vocabulary.merges) == stored["tokenizer.ggml.merges"]
    assert vocabulary.kinds.tolist() == stored["tokenizer.ggml.token_type"]
    assert [vocabulary.tokens[end] for end in vocabulary.eos_ids] == ["<|im_end|>"]
    assert (vocabulary.pre_tokenizer, vocabulary.add_bos) == ("qwen35", False)
    assert ours.chat_template == stored["tokenizer.chat_template"]


def test_fused_experts_are_split_without_copying(standin):
    path = standin(fused=True)
    tensors = open_checkpoint(path).tensors
    fused = next(t for t in gguf.GGUFReader(path).tensors if "blk.0.ffn_gate_up" in t.name).data
    gate, up = tensors["blk.0.ffn_gate_exps.weight"], tensors["blk.0.ffn_up_exps.weight"]
    assert gate.shape == up.shape == (8, 256, 256)
    assert np.array_equal(gate.data, fused[:, :256]) and np.array_equal(up.data, fused[:, 256:])
    assert up.data.ctypes.data - gate.data.ctypes.data == gate.data[0].nbytes


def test_any_shard_or_their_folder_opens_the_whole_model(standin):
    folder = standin(shards=3).parent
    shards = sorted(folder.iterdir())
    assert len(shards) == 3
    for path in [*shards, resolve_model(str(folder))]:
        assert_same_tensors(open_checkpoint(path), open_checkpoint(standin()))


def test_missing_misplaced_and_renamed_shards(standin, tmp_path):
    first, second, third = sorted(
        shutil.copytree(standin(shards=3).parent, tmp_path / "m").iterdir()
    )
    second.unlink()
    with pytest.raises(ModelError, match=f"Shard 2 of 3 is missing: {second}"):
        open_checkpoint(first)
    shutil.copy(third, second)
    with pytest.raises(ModelError, match="is not shard 2"):
        open_checkpoint(first)
    with pytest.raises(ModelError, match="one of 3 shards, and has been renamed"):
        open_checkpoint(first.rename(tmp_path / "model.gguf"))


def test_a_merged_file_may_keep_its_split_keys(standin, tmp_path):
    merged = rewrite(standin(), tmp_path / "m.gguf", {"split.count": 0, "split.no": 0})
    assert_same_tensors(open_checkpoint(merged), open_checkpoint(standin()))


@pytest.mark.parametrize(("reordered", "row_order"), [(True, "gguf"), (False, "hf")])
def test_ollama_variant(standin, tmp_path, reordered, row_order):
    keys = {
        "qwen35moe.ssm.v_head_reordered": reordered,
        "qwen35moe.attention.head_count_kv": [0, 0, 0, 2] * 2,
        "tokenizer.ggml.eos_token_ids": [750, 748],
        "tokenizer.ggml.token_type": [1] * 748 + [4] * 276,
    }
    path = rewrite(standin(), tmp_path / "sha256-0", keys, lambda name: name.removesuffix(".bias"))
    checkpoint = open_checkpoint(path)
    assert_same_tensors(checkpoint, open_checkpoint(standin()))
    assert checkpoint.row_order == row_order
    assert checkpoint.hyperparameters["attention.head_count_kv"] == [0, 0, 0, 2] * 2
    assert checkpoint.vocabulary.eos_ids == (750, 748)
    assert checkpoint.vocabulary.kinds[773:].tolist() == [4] + [5] * 250  # </think>, then padding


def test_sampling_defaults(standin, tmp_path):
    keys = {"general.sampling.top_p": 0.95, "general.sampling.top_k": 20}
    checkpoint = open_checkpoint(rewrite(standin(), tmp_path / "m.gguf", keys))
    assert checkpoint.sampling == {"top_p": 0.95, "top_k": 20}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"general.architecture": "clip"}, r"vision projector \(mmproj\)"),
        ({"general.type": "adapter"}, "LoRA adapter"),
        ({"general.architecture": None}, "names no architecture"),
        ({"tokenizer.ggml.eos_token_id": 1024}, "not in its vocabulary"),
        ({"tokenizer.ggml.tokens": ["a"] * 1025}, "1025 tokens and 1024 embeddings"),
        ({"tokenizer.ggml.token_type": [1]}, "token types do not match"),
        ({"tokenizer.ggml.merges": [1]}, "tokenizer.ggml.merges"),
        ({"tokenizer.chat_template": 7}, "wrong type"),
    ],
)
def test_unusable_metadata(standin, tmp_path, keys, message):
    with pytest.raises(ModelError, match=message):
        open_checkpoint(rewrite(standin(), tmp_path / "m.gguf", keys))


def test_only_reading_into_memory_needs_memory(standin, monkeypatch):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))
    assert open_checkpoint(standin()).tensors
    with pytest.raises(SettingsError, match="Leave out --no-mmap"):
        open_checkpoint(standin(), mmap=False)


def test_the_older_key_for_linear_rope_scaling_counts(standin, tmp_path):
    path = rewrite(standin("tiny-llama", "q8_0"), tmp_path / "a", {"llama.rope.scale_linear": 4.0})
    assert open_checkpoint(path).hyperparameters["rope.scaling.factor"] == 4
