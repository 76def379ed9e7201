"""A trained mixture of experts answers as it does on the CPU."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.compare.models import trained
from pintpot.backends.cpu import CpuBackend
from pintpot.chat import Tokenizer
from pintpot.loader import load_model, open_checkpoint
from tests.backends.gpu.steps import CAPACITY, span

PROMPT = (
    "<|start_of_role|>user<|end_of_role|>A traveller leaves London by train, passes under the sea, "
    "and gets off in the capital of the next country. Which city is that? Give only its name."
    "<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
)


def answer(backend, tokens):
    """The greedy tokens up to the third, and the log-probabilities from which each was taken."""
    said, rows, start = [], [], 0
    for _ in range(3):
        step = replace(span(start, len(tokens), outputs=1), tokens=np.array(tokens, np.int32))
        (logits,) = backend.step([step]).astype(np.float64)
        rows.append(logits - np.logaddexp.reduce(logits))
        start, tokens = start + len(tokens), [int(logits.argmax())]
        said += tokens
    return said, np.array(rows)


@pytest.mark.full
def test_granite_answers_as_on_the_cpu(start):
    """Half of its layers have their experts in RAM, and the cache holds a third of those."""
    checkpoint = open_checkpoint(trained("Granite-1B-A400M"))
    model = load_model(checkpoint)
    tokenizer = Tokenizer(checkpoint.vocabulary, model.vocab_size)
    prompt = tokenizer.encode(PROMPT)
    assert len(prompt) > 32  # so it takes the GEMM
    with closing(CpuBackend(model, CAPACITY, 2)) as cpu:
        expected, on_cpu = answer(cpu, prompt)
    found, on_gpu = answer(start(model, CAPACITY, cpu_moe=12, cache=120 << 20), prompt)
    divergence = (np.exp(on_cpu) * (on_cpu - on_gpu)).sum(axis=1)
    print(repr(tokenizer.decode(found)), divergence)
    assert found == expected and "travel" in tokenizer.decode(found)
    assert divergence.mean() < 0.008  # llama.cpp's own, from float32
