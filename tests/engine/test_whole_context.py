"""One real prompt of the model's whole length, through the server."""

from dataclasses import replace

import httpx
import numpy as np
import psutil
import pytest

from tests.support.command import served
from tools import standin

CONTEXT = 262_144
# Even one head of 64 takes four trillion products.
NARROW = replace(standin.TINY, layers=4, heads=1, kv_heads=1, head_dim=64)


@pytest.mark.full
def test_a_prompt_fills_the_whole_context_and_is_then_cached(tmp_path, monkeypatch):
    monkeypatch.setitem(standin.SIZES, "narrow", NARROW)
    model = standin.write(tmp_path / "narrow.gguf", "narrow", "q8_0")
    prompt = np.random.default_rng(0).integers(700, size=CONTEXT - 1).tolist()
    body = {"prompt": prompt, "n_predict": 1, "temperature": 0, "n_probs": 5, "ignore_eos": True}
    with served("-m", model, "-c", CONTEXT, "--device", "cpu") as (url, process):
        cold, warm = (
            httpx.post(f"{url}/completion", json=body, timeout=1800).raise_for_status().json()
            for _ in range(2)
        )
        print(cold["timings"], warm["timings"], psutil.Process(process.pid).memory_info())
    assert cold["timings"]["prompt_n"] == CONTEXT - 1
    assert warm["timings"]["prompt_n"] <= 64
    [first], [again] = cold["completion_probabilities"], warm["completion_probabilities"]
    assert first == again
    assert np.isfinite([each["logprob"] for each in first["top_logprobs"]]).all()
