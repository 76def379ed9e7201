"""The routes. tests/models/test_pooling.py checks the values."""

import numpy as np
import ollama
import openai
import pytest

from pintpot.options import Options
from pintpot.runtime import start
from tests.support.model_files.gguf_edit import rewrite
from tests.support.scripted import serving

TEXTS = [f"text {n} " * (1 + n % 3) for n in range(9)]  # more than can run and wait at once


@pytest.fixture(scope="module")
def clients(standin, tmp_path_factory):
    path = tmp_path_factory.mktemp("embedder") / "embedder.gguf"
    rewrite(standin("tiny-llama", "Q8_0"), path, {"llama.pooling_type": 3})
    options = Options.of(str(path), ctx_size=256, device="cpu", parallel=2, max_queue=2, threads=1)
    with (
        serving(start(options, {}), 1) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client,
        ollama.Client(url, trust_env=False) as other,
    ):
        yield client, other


def embed(client, texts, **fields):
    data = client.embeddings.create(model="any", input=texts, **fields).data
    assert [each.index for each in data] == list(range(len(data)))
    return np.array([each.embedding for each in data], np.float32)


def test_every_shape_gives_the_same_unit_vectors_in_order(clients):
    client, other = clients
    batch = embed(client, TEXTS)  # the client asks for base64
    assert np.allclose(np.linalg.norm(batch, axis=1), 1) and len(np.unique(batch, axis=0)) == 9
    assert np.allclose(embed(client, TEXTS[4], encoding_format="float"), batch[4:5], atol=0.01)
    assert np.allclose(other.embed("any", TEXTS).embeddings, batch, atol=0.01)
    assert np.allclose(other.embeddings("any", TEXTS[8]).embedding, batch[8], atol=0.01)
    assert np.allclose(embed(client, [[5, 6], [7]])[0], embed(client, [5, 6])[0], atol=0.01)
    start = batch[0, :8] / np.linalg.norm(batch[0, :8])
    assert np.allclose(embed(client, TEXTS[0], dimensions=8), start, atol=0.05)
    assert other.show("any").capabilities == ["embedding"]


def test_only_ollama_truncates(clients):
    client, other = clients
    assert other.embed("any", "7" * 999).prompt_eval_count == 255
    with pytest.raises(ollama.ResponseError, match="256"):
        other.embed("any", "7" * 999, truncate=False)
    with pytest.raises(openai.BadRequestError, match="256"):
        embed(client, "7" * 999)


@pytest.mark.parametrize(
    ("texts", "dimensions", "cause"),
    [([], 1, "empty"), (["a", ""], 1, "empty"), (["a"] * 2049, 1, "2048"), ("a", 9999, "dimens")],
)
def test_what_is_refused(clients, texts, dimensions, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        embed(clients[0], texts, dimensions=dimensions)


def test_a_chat_model_gives_none(client):
    with pytest.raises(openai.BadRequestError, match="declares no pooling"):
        embed(client, "a")
