"""Trained weights, whose outliers random ones lack: SmolLM2 on a page written for this test."""

from pathlib import Path

import numpy as np
import pytest

from pintpot.errors import ModelError
from pintpot.loader import open_checkpoint, resolve_model
from pintpot.loader.demo import DEMO_REPO
from tests.oracles.drive import log_probs, log_softmax
from tests.oracles.required import import_oracle, missing

torch = import_oracle("torch")
transformers = import_oracle("transformers")


def perplexity(rows: np.ndarray, tokens: np.ndarray) -> float:
    return float(np.exp(-rows[np.arange(len(tokens) - 1), tokens[1:]].mean()))


@pytest.fixture(scope="module")
def folder() -> Path:
    try:
        return resolve_model(DEMO_REPO)
    except ModelError as error:
        missing(f"needs {DEMO_REPO}: {error}")


@pytest.fixture(scope="module")
def tokens(folder) -> np.ndarray:
    text = Path(__file__).with_name("page.txt").read_text(encoding="utf-8")
    return np.array(transformers.AutoTokenizer.from_pretrained(folder).encode(text), np.int32)


@pytest.fixture(scope="module")
def expected(folder, tokens) -> float:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor(tokens[None]).long()).logits[0].numpy()
    return perplexity(log_softmax(logits), tokens)


@pytest.mark.full
@pytest.mark.parametrize("device", ["cpu", pytest.param("reference", marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["demo", DEMO_REPO], ids=["Q8_0", "BF16"])
def test_perplexity_is_within_one_percent(tokens, expected, name, device):
    short = [8, 5, 1, 1, 1]
    chunks = [150, 77, len(tokens) - 227 - sum(short), *short]
    rows = log_probs(open_checkpoint(resolve_model(name)), device, tokens, chunks)
    found = perplexity(rows, tokens)
    print(f"{len(tokens)} tokens: {found:.3f}; transformers {expected:.3f}")
    assert found == pytest.approx(expected, rel=0.01)
