"""The bound on the CPU kernels' rounding: on a trained model, KL divergence from float32 on the
same file is no greater than llama.cpp's. The bounds on single operations follow from this one."""

import json
from pathlib import Path

import numpy as np
import pytest

from benchmarks.compare.models import trained
from pintpot.backends.cpu import instruction_sets
from pintpot.chat import Tokenizer
from pintpot.core.step import SHORT_SPAN
from pintpot.evaluate.saved_logits import SavedLogits
from pintpot.loader import open_checkpoint
from tests.evaluate.test_against_llama_cpp import llama_perplexity
from tests.oracles.drive import log_probs

PROSE = Path(__file__).with_name("page.txt").read_text(encoding="utf-8")
CODE = Path(json.decoder.__file__).read_text(encoding="utf-8")
FILES = [
    ("Granite-1B-A400M", "Q4_K_M"),
    ("Granite-1B-A400M", "Q8_0"),
    ("SmolLM2-1.7B", "Q4_K_M"),
    ("SmolLM3-3B", "Q4_K_M"),
]


def divergences(truth, found):
    """Over the tokens that llama-perplexity stores, which are those above e^-16."""
    truth, found = (np.maximum(each.astype(float), -16) for each in (truth, found))
    return (np.exp(truth) * (truth - found) + np.exp(found) - np.exp(truth)).sum(-1)


def check(path, chunks, length, tmp_path):
    """The second half of each chunk is scored."""
    (tmp_path / "text").write_text(PROSE + CODE, encoding="utf-8")
    words = "-f", tmp_path / "text", "-c", length, "-b", length, "--chunks", chunks
    # From 32 tokens on, a build with BLAS multiplies floats, and not with llama.cpp's own kernels.
    llama_perplexity(path, *words, "-ub", 16, "--kl-divergence-base", tmp_path / "logits")
    saved, checkpoint = SavedLogits(tmp_path / "logits"), open_checkpoint(path)
    read = saved.read_by(Tokenizer(checkpoint.vocabulary, saved.vocab_size))

    def scored(device, spans, isa=None):
        rows = [log_probs(checkpoint, device, each, spans, isa=isa) for each in read.tokens]
        return np.concatenate([each[read.unscored - 1 : -1] for each in rows])

    truth = scored("reference", [length])
    bound = divergences(truth, saved.rows(0, read.scored).log_probs)
    print(f"\n{path.name}, llama.cpp: mean {bound.mean():.2e}, median {np.median(bound):.2e}")
    for isa in instruction_sets()[:-1] or instruction_sets():  # the portable one takes minutes
        for phase, size in (("prefill", length), ("decode", SHORT_SPAN)):
            ours = divergences(truth, scored("cpu", [size] * (length // size), isa))
            print(f"{isa} {phase}: mean {ours.mean():.2e}, median {np.median(ours):.2e}")
            assert ours.mean() <= bound.mean()
            assert np.median(ours) <= np.median(bound)


@pytest.mark.parametrize(
    ("chunks", "length"), [(1, 160), pytest.param(2, 384, marks=pytest.mark.full)]
)
def test_the_demo_is_as_near_to_float32_as_in_llama_cpp(demo_model, chunks, length, tmp_path):
    check(demo_model, chunks, length, tmp_path)


@pytest.mark.full
@pytest.mark.parametrize(("name", "recipe"), FILES)
def test_a_trained_model_is_as_near_to_float32_as_in_llama_cpp(name, recipe, tmp_path):
    check(trained(name, recipe), 2 if name.startswith("Granite") else 1, 384, tmp_path)
