"""Embeddings and fill-in-the-middle prompts against llama-server's."""

from contextlib import closing

import httpx
import numpy as np
import pytest

from pintpot.loader import open_checkpoint
from pintpot.options import Options
from pintpot.runtime import start
from tests.oracles import llama_cpp
from tests.server.dialects.test_infill import VSCODE
from tests.support.model_files.gguf_edit import rewrite
from tests.support.model_files.vocabulary import FIM
from tests.support.scripted import scripted_runtime, serving

pytestmark = pytest.mark.full

TEXTS = ["The cat sat on the mat.", "def add(a, b):\n    return a + b", "Ünïcödé 你好 " * 12]


@pytest.mark.parametrize(("pooling", "name"), [(1, "mean"), (3, "last")])
def test_embeddings_of_trained_weights(demo_model, tmp_path, pooling, name):
    path = rewrite(demo_model, tmp_path / "e.gguf", {"llama.pooling_type": pooling})
    body = {"input": TEXTS}
    with llama_cpp.serve(demo_model, "--embeddings", "--pooling", name) as client:
        theirs = client.post("/v1/embeddings", json=body).json()
    with serving(start(Options.of(str(path), ctx_size=512, device="cpu", threads=1), {}), 1) as url:
        ours = httpx.post(f"{url}/v1/embeddings", json=body, trust_env=False, timeout=120).json()
    path.unlink()
    a, b = (np.array([each["embedding"] for each in found["data"]]) for found in (ours, theirs))
    print(cosines := a @ b.T)
    assert ours["usage"] == theirs["usage"]
    assert cosines.diagonal().min() > 0.999 > cosines[~np.eye(3, dtype=bool)].max()


@pytest.mark.parametrize("lines", [1, 900])  # the longer is cut on both sides
def test_the_infill_prompt(standin, tmp_path, lines):
    known = open_checkpoint(source := standin("tiny-llama", "Q8_0")).vocabulary
    keys = {
        "tokenizer.ggml.tokens": [*known.tokens[: -len(FIM)], *FIM],
        "tokenizer.ggml.token_type": known.kinds[: -len(FIM)].tolist() + [3] * len(FIM),
    }
    path = rewrite(source, tmp_path / "fim.gguf", keys)
    body = VSCODE | {"n_predict": 1, "n_indent": 0}
    body |= {key: body[key] * lines for key in ("input_prefix", "input_suffix")}
    with llama_cpp.serve(
        path, "-c", "8192", "-b", "2048", "--override-kv", "llama.context_length=int:8192"
    ) as client:
        theirs = client.post("/infill", json=body).json()
    runtime, model = scripted_runtime(context=8192, vocabulary=open_checkpoint(path).vocabulary)
    with closing(runtime), serving(runtime, 1) as url:
        ours = httpx.post(f"{url}/infill", json=body, trust_env=False, timeout=120).json()
    assert model.prompts[-1] == theirs["prompt"]
    assert ours["tokens_evaluated"] == theirs["tokens_evaluated"]
