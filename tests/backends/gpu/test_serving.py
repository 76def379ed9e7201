"""The command and the engine on this back end."""

from contextlib import closing

import pytest

from benchmarks.streams import generate
from pintpot.engine import Request, Sampling, Token
from pintpot.options import Options
from pintpot.runtime.loading import load_backend
from tests.support.command import served

PROMPT = list(range(100, 112))


@pytest.mark.full
def test_a_server_on_two_emulated_gpus_answers_as_the_cpu_does(standin, device):
    if device == "cuda":
        pytest.skip("a bare GPU machine lacks the server's libraries")
    import httpx

    asked = {"prompt": PROMPT, "n_predict": 1, "temperature": 0, "return_tokens": True}
    model = ["-m", standin("tiny", "f16"), "-c", 256]
    with served(*model, "--device", "cpu") as (url, _):
        expected = httpx.post(f"{url}/completion", json=asked, timeout=120).json()["tokens"]
    split = ["-ngl", 3, "--tensor-split", "1,1", "--cpu-moe"]
    with served(*model, "--device", "interpret", *split) as (url, _):
        assert httpx.post(f"{url}/completion", json=asked, timeout=120).json()["tokens"] == expected
        props = httpx.get(f"{url}/props").json()
    assert props["device"] == "interpret"
    assert props["kernel_launches"] >= 3 * 5  # for each layer on a GPU


def test_the_engine_gives_the_cpus_tokens_on_a_gpu(standin, device):
    """With the planner's own choices, the first start's check, graphs and the prefix cache."""
    if device != "cuda":
        pytest.skip("too slow for the interpreter")
    prompt, texts = [100 + index * 7 % 500 for index in range(700)], {}
    for name in ("cpu", "cuda"):
        loaded = load_backend(
            Options.of(str(standin("tiny-dense", "f16")), device=name, ctx_size=4096)
        )
        assert loaded.plan.backend.device == name
        engine = loaded.start_engine()
        with closing(loaded.backend), closing(engine):
            for turn in (prompt, prompt[:500] + PROMPT):
                *events, finish = generate(engine, Request(turn, Sampling(temperature=0), 8))
                texts.setdefault(name, []).append([e.id for e in events if isinstance(e, Token)])
    assert texts["cuda"] == texts["cpu"]
    assert finish.generated_tokens == 8
