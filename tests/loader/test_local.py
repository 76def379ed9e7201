"""A file whose sizes and tensors disagree is refused before any kernel sees it."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from pintpot.backends import create_backend
from pintpot.cli import main
from pintpot.core.step import Capacity, Span
from pintpot.errors import ModelError
from pintpot.loader import load_model, open_checkpoint
from tests.support.model_files.gguf_edit import rewrite


def changed(checkpoint, **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    return replace(checkpoint, hyperparameters={**checkpoint.hyperparameters, **keys})


def run(checkpoint):
    backend = create_backend(load_model(checkpoint), Capacity(1, 1, 16, 1, 1), "cpu", 2)
    pages = np.zeros(1, np.int32)
    backend.step([Span(np.arange(12, dtype=np.int32), 0, pages, 0)])
    return backend.step([Span(np.ones(1, np.int32), 12, pages, 0)])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"block_count": 9}, "no tensor blk.8.ssm_alpha"),
        ({"block_count": 4}, "uses the tensor blk.4."),
        ({"block_count": None}, "does not state block_count"),
        ({"embedding_length": 512}, r"has the shape \[6, 256\], not \[6, 512\]"),
        ({"attention__head_count_kv": 3}, "KV heads do not divide"),
        ({"expert_used_count": 9}, "uses 9 of its 8 experts"),
        ({"rope__dimension_count": 258}, "rope is 258 wide"),
        ({"rope__freq_base": float("nan")}, "not a positive number"),
        ({"rope__scaling__type": "longrope"}, r"rope scaling \(longrope\)"),
        ({"ssm__group_count": 0}, "not a count"),
    ],
)
def test_wrong_sizes_are_named(standin, keys, message):
    with pytest.raises(ModelError, match=message) as caught:
        load_model(changed(open_checkpoint(standin()), **keys))
    assert "again" not in str(caught.value)  # the file is whole


def test_nan_is_not_taken_for_a_failed_download(standin):
    checkpoint = open_checkpoint(standin())
    norm = checkpoint.tensors["output_norm.weight"]
    tensors = {**checkpoint.tensors, norm.name: replace(norm, data=np.full_like(norm.data, 255))}
    with pytest.raises(ModelError, match=r"holds NaN.*SHA-256") as caught:
        load_model(replace(checkpoint, tensors=tensors))
    assert "again" not in str(caught.value)


def test_an_unknown_architecture_is_named(standin):
    with pytest.raises(ModelError, match=r"'gemma3'.*qwen35moe"):
        load_model(replace(open_checkpoint(standin()), architecture="gemma3"))


@pytest.mark.parametrize("name", ["blk.3.attn_q.bias", "blk.0.ffn_up_exps.scale", "output.bias"])
def test_a_tensor_that_would_be_ignored_is_refused(standin, name):
    checkpoint = open_checkpoint(standin())
    tensors = {**checkpoint.tensors, name: checkpoint.tensors["output_norm.weight"]}
    with pytest.raises(ModelError, match=name):
        load_model(replace(checkpoint, tensors=tensors))


def test_a_draft_layer_alone_is_named(standin):
    whole = open_checkpoint(standin(mtp=True))
    draft = {name: t for name, t in whole.tensors.items() if name.startswith("blk.8.")}
    with pytest.raises(ModelError, match="only the draft"):
        load_model(replace(whole, tensors=draft))


def test_ollamas_keys_give_the_same_logits(standin):
    usual = open_checkpoint(standin())
    ollama = changed(
        usual, attention__head_count_kv=[0, 0, 0, 2] * 2, rope__dimension_sections=[11, 11, 10]
    )
    np.testing.assert_array_equal(run(ollama), run(usual))


def test_ollamas_gpt_oss_gives_the_same_logits_and_tokens(standin, tmp_path):
    usual = open_checkpoint(path := standin("tiny-gpt-oss", ""))
    unsaid = "rope.scaling.type", "expert_feed_forward_length"
    assert usual.hyperparameters[unsaid[0]] == "yarn"
    keys = {"general.architecture": "gptoss", "tokenizer.ggml.pre": "default"}
    for key, value in usual.hyperparameters.items():
        keys |= {f"gpt-oss.{key}": None, f"gptoss.{key}": None if key in unsaid else value}

    def rename(name):
        name = name.replace("attn_output", "attn_out").replace("post_attention", "ffn")
        return name.replace("sinks.weight", "sinks")

    ollama = open_checkpoint(rewrite(path, tmp_path / "blob", keys, rename))
    np.testing.assert_array_equal(run(ollama), run(usual))
    assert (ollama.architecture, ollama.vocabulary.pre_tokenizer) == ("gpt-oss", "gpt-4o")

    for source, name in ((ollama.path, "a.gguf"), (path, "b.gguf")):
        line = ["quantize", str(source), str(tmp_path / name), "Q8_0"]
        assert main(line) == 0
    np.testing.assert_array_equal(*(run(open_checkpoint(tmp_path / f"{n}.gguf")) for n in "ab"))


def test_ollamas_gemma_gives_the_same_logits(standin, tmp_path):
    def rename(name):
        return name.replace("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")

    path = standin("tiny-gemma4", "f32")
    ollama = rewrite(path, tmp_path / "blob", {"tokenizer.ggml.model": "llama"}, rename)
    assert b"per_expert_scale" in ollama.read_bytes()
    np.testing.assert_array_equal(run(open_checkpoint(ollama)), run(open_checkpoint(path)))


def test_a_token_reads_the_bytes_that_the_published_mix_does(standin):
    model = load_model(open_checkpoint(standin("full", sparse=True)))
    assert model.decode_bytes == pytest.approx(2.49e9, rel=0.01)


ODD_VALUES = st.one_of(
    st.sampled_from([-1, 0, 1, 2, 3, 7, 32, 64, 128, 512, 2**24, 2**31, 2**63, "x", None, True]),
    st.floats(),
    st.lists(st.integers(-1, 40), max_size=9),
)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data(), size=st.sampled_from(["tiny", "tiny-dense", "tiny-llama"]))
def test_any_sizes_are_refused_or_run(standin, data, size):
    checkpoint = open_checkpoint(standin(size, "q8_0"))
    names = st.sampled_from(sorted(checkpoint.hyperparameters))
    keys = data.draw(st.dictionaries(names, ODD_VALUES, min_size=1, max_size=2))
    try:
        logits = run(changed(checkpoint, **keys))
    except ModelError as error:
        assert checkpoint.path.name in str(error) or "CPU kernels" in str(error)
    else:
        assert logits.shape == (1, 1024)


@pytest.mark.parametrize("seed", range(4))
def test_random_bytes_as_weights_are_only_wrong_numbers(standin, seed):
    """NaN and infinity reach the routers, the cache and the softmax."""
    checkpoint, rng = open_checkpoint(standin(mix="every")), np.random.default_rng(seed)
    tensors = {
        name: replace(t, data=rng.integers(0, 256, t.data.shape, np.uint8))
        if t.type != "F32" or "ffn_gate_inp" in name
        else t
        for name, t in checkpoint.tensors.items()
    }
    assert not np.isfinite(run(replace(checkpoint, tensors=tensors))).any()
