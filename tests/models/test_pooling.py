"""Embedding models, from a folder's pooling config to the pooled vector."""

import json
import shutil
from contextlib import closing
from queue import SimpleQueue

import numpy as np
import pytest

from pintpot.backends.reference import ReferenceBackend
from pintpot.core.ops import Norm, Pooling
from pintpot.core.step import Capacity, Span
from pintpot.core.tensor import Tensor
from pintpot.errors import ModelError, RequestError
from pintpot.loader import load_model, open_checkpoint
from pintpot.models.pooling import Pooler
from pintpot.options import Options
from pintpot.runtime import TextRequest, start
from pintpot.runtime.embeddings import prepare_embedding
from tests.quantize.folders import write_model
from tests.support.model_files.gguf_edit import rewrite

TEXT = "The <|im_end|> quick brown fox jumps over the lazy dog. " * 3


def declare(folder, **config):
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def plain(standin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pooling") / "model"
    return write_model(folder, "smollm3", open_checkpoint(standin()).vocabulary)


@pytest.fixture
def folder(plain, tmp_path):
    return shutil.copytree(plain, tmp_path / "model")


def running(path):
    return closing(start(Options.of(str(path), ctx_size=256, ubatch_size=64, device="cpu"), {}))


def embed(runtime, text, truncate=False):
    prepared, events = prepare_embedding(runtime, text, truncate), SimpleQueue()
    runtime.submit(prepared.job, lambda text, _: events.put(list(text)))
    assert events.get()[-1].finish.reason == "length"
    return prepared.pooler.embedding()


def normed_states(path, tokens):
    """From the reference, and the model with no pooling: its head is the identity."""
    model = load_model(open_checkpoint(path))
    model.head = Tensor.from_floats("head", np.eye(model.hidden_size, dtype=np.float32))
    backend = ReferenceBackend(model, Capacity(4, 1, 256, 1, 256))
    span = Span(np.array(tokens, np.int32), 0, np.arange(4, dtype=np.int32), 0, len(tokens))
    return backend.step([span])


@pytest.mark.parametrize(
    ("config", "rows"),
    [
        ({"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": False}, slice(None)),
        ({"pooling_mode_lasttoken": True}, slice(-1, None)),
        ({"pooling_mode": "cls"}, slice(1)),
    ],
)
def test_it_pools_the_normed_states_whatever_is_cached(plain, folder, config, rows):
    with running(declare(folder, **config)) as runtime:
        tokens = runtime.tokenizer.encode(TEXT, special=False)
        assert len(tokens) > 64  # more than one step
        found = embed(runtime, TEXT)
        embed(runtime, TEXT + "And more.")
        assert np.array_equal(embed(runtime, TEXT), found)
        assert np.array_equal(embed(runtime, tokens), found)
        with pytest.raises(RequestError, match="is an embedding model"):
            runtime.prepare(TextRequest("Hi"))
    expected = normed_states(plain, tokens)[rows].mean(axis=0)
    assert np.linalg.norm(found - expected / np.linalg.norm(expected)) < 0.02


def test_a_gguf_with_no_head_and_an_end_token(standin, tmp_path):
    keys = {"qwen35moe.pooling_type": 3, "tokenizer.ggml.add_eos_token": True}

    def headless(stored):
        return {name: each for name, each in stored.items() if name != "output.weight"}

    with running(rewrite(standin(), tmp_path / "e.gguf", keys, edit=headless)) as runtime:
        tokens = runtime.tokenizer.encode("Hello<|im_end|>")
        assert np.array_equal(embed(runtime, "Hello"), embed(runtime, tokens))
        cut = prepare_embedding(runtime, TEXT * 9, truncate=True).job.request.prompt
        assert (len(cut), cut[-1]) == (255, tokens[-1])
        with pytest.raises(RequestError, match="256"):
            embed(runtime, TEXT * 9)


def test_states_that_come_again_count_once():
    states = np.random.default_rng(0).standard_normal((6, 4), np.float32)
    once, again = (Pooler(Pooling("mean", Norm(np.ones(4), 0))) for _ in range(2))
    once.add(states, 6)
    for first, end in [(0, 4), (0, 2), (2, 5), (5, 6)]:
        again.add(states[first:end], end)
    assert np.allclose(once.embedding(), again.embedding())


def test_what_would_give_other_values_is_refused(folder):
    for config in [{"pooling_mode_max_tokens": True}, {"pooling_mode": ["mean", "cls"]}]:
        with pytest.raises(ModelError, match="the pooling"):
            open_checkpoint(declare(folder, **config))
    checkpoint = open_checkpoint(declare(folder, pooling_mode="mean"))
    for change, problem in [({"attention.causal": False}, "causal"), ({"pooling_type": 4}, "rer")]:
        with pytest.raises(ModelError, match=problem):
            load_model(checkpoint.with_hyperparameters(change))
    (folder / "2_Dense").mkdir()
    with pytest.raises(ModelError, match="dense layer"):
        open_checkpoint(folder)
