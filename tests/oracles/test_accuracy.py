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
from tests.oracles import llama_cpp
from tests.oracles.drive import log_probs, log_softmax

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


def check(path, chunks, first, theirs):
    """`theirs` are llama.cpp's log-probabilities after each token from `first` on, but the last."""
    checkpoint, length = open_checkpoint(path), chunks.shape[1]

    def scored(device, size, isa=None):
        spans = [size] * (length // size)
        return np.concatenate(
            [log_probs(checkpoint, device, x, spans, isa=isa)[first:-1] for x in chunks]
        )

    truth = scored("reference", length)
    bound = divergences(truth, theirs)
    print(f"\n{path.name}, llama.cpp: mean {bound.mean():.2e}, median {np.median(bound):.2e}")
    for isa in instruction_sets()[:-1] or instruction_sets():  # the portable one takes minutes
        for phase, size in (("prefill", length), ("decode", SHORT_SPAN)):
            ours = divergences(truth, scored("cpu", size, isa))
            print(f"{isa} {phase}: mean {ours.mean():.2e}, median {np.median(ours):.2e}")
            assert ours.mean() <= bound.mean()
            assert np.median(ours) <= np.median(bound)


def test_the_demo_is_as_near_to_float32_as_in_llama_cpp(demo_model, tmp_path):
    (tmp_path / "text").write_text(PROSE, encoding="utf-8")
    words = "-f", tmp_path / "text", "-c", 160, "-b", 160, "--chunks", 1
    # From 32 tokens on, a build with BLAS multiplies floats, and not with llama.cpp's own kernels.
    llama_perplexity(demo_model, *words, "-ub", 16, "--kl-divergence-base", tmp_path / "logits")
    saved = SavedLogits(tmp_path / "logits")
    read = saved.read_by(Tokenizer(open_checkpoint(demo_model).vocabulary, saved.vocab_size))
    check(demo_model, read.tokens, read.unscored - 1, saved.rows(0, read.scored).log_probs)


@pytest.mark.full
@pytest.mark.parametrize(("name", "recipe"), [("demo", "Q8_0"), *FILES])
def test_a_trained_model_is_as_near_to_float32_as_in_llama_cpp(demo_model, name, recipe):
    llama_cpp.rival_python()  # skip before converting. The usual oracle has no AVX, and takes hours
    path = demo_model if name == "demo" else trained(name, recipe)
    vocabulary = open_checkpoint(path).vocabulary
    tokenizer = Tokenizer(vocabulary, len(vocabulary.tokens))
    tokens = tokenizer.with_start(tokenizer.encode(PROSE)[:200] + tokenizer.encode(CODE))[:400]
    check(path, np.int32([tokens]), 16, log_softmax(llama_cpp.newer_logits(path, tokens))[16:-1])
