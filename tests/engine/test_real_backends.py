"""The engine on real back ends, with a tiny hybrid model and a tiny plain one."""

import os
import random
import shutil
from dataclasses import replace

import numpy as np
import pytest

from pintpot.chat import Tokenizer
from pintpot.engine import PromptImage, Request, Sampling
from pintpot.loader import open_checkpoint
from tests.support.driver import alone, greedy, reused, together

PROMPT = [7 * i % 700 for i in range(70)]
STREAMS = [(True, 40), (True, 150), (False, 5), (False, 260)]


@pytest.fixture(params=["tiny", "tiny-llama"])
def start(request, real_engine):
    def make(device, ubatch_size):
        sizes = {"ctx_size": 256, "parallel": 3, "ubatch_size": ubatch_size, "cache_ram": 16}
        return real_engine(request.param, device=device, **sizes)

    return make


# On the CPU, other cuts round the int8 activations differently, unless every span is short.
@pytest.mark.parametrize(
    ("device", "ubatch_size", "error"), [("reference", 32, 0.01), ("cpu", 8, 0)]
)
def test_a_rewound_snapshot_gives_the_cold_answer(start, device, ubatch_size, error):
    engine = start(device, ubatch_size)
    alone(engine, greedy(PROMPT, 3))
    turn = [*PROMPT[:-2], *range(20)]
    warm = alone(engine, greedy(turn, 1, top_logprobs=1024))
    cold = alone(engine, greedy(turn, 1, top_logprobs=1024, use_cache=False))
    assert (warm.finish.cached_tokens, cold.finish.cached_tokens) == (68, 0)
    assert dict(warm.events[0].top) == pytest.approx(dict(cold.events[0].top), abs=error)


def test_a_repeated_prompt_gets_the_same_bits(start):
    engine = start("cpu", 32)
    first, again = (alone(engine, greedy(PROMPT, 4, top_logprobs=5)) for _ in range(2))
    assert again.finish.cached_tokens == len(PROMPT) - 1
    assert again.events[:-1] == first.events[:-1]


@pytest.mark.parametrize("left", range(1, 9))
def test_a_prompt_that_resumes_near_its_end_gets_the_cold_bits(start, left):
    engine = start("cpu", 32)
    alone(engine, greedy(PROMPT, 1))
    request = greedy([*PROMPT[:-left], *[699] * left], 3, top_logprobs=5)
    warm, cold = alone(engine, request), alone(engine, replace(request, use_cache=False))
    assert warm.finish.cached_tokens == len(PROMPT) - left
    assert warm.events[:-1] == cold.events[:-1]


def test_company_and_pre_emption_change_no_bit(start, caplog):
    engine = start("cpu", 32)
    requests = [greedy(PROMPT[n:], 185, top_logprobs=1, use_cache=False) for n in (0, 5, 65)]
    solo = [alone(engine, request).events[:-1] for request in requests]
    with caplog.at_level("INFO"):
        assert [run.events[:-1] for run in together(engine, *requests)] == solo
    assert "the context is full" in caplog.text


@pytest.mark.parametrize("model", ["tiny", pytest.param("slice", marks=pytest.mark.full)])
def test_four_streams_each_give_their_solo_answer(real_engine, standin, model):
    """With the cache on: cold, sharing a system block, and repeated."""
    rng = random.Random(0)
    system = rng.choices(range(700), k=300)
    prompts = [system * shares + rng.choices(range(700), k=n) for shares, n in STREAMS]
    requests = [greedy(prompt, 24, top_logprobs=2, boundaries=[300]) for prompt in prompts]
    options = {"ctx_size": 2048, "parallel": 4, "ubatch_size": 128, "cache_ram": 256}
    engine = real_engine(standin(model), **options)
    solo = [alone(engine, replace(each, use_cache=False)).events[:-1] for each in requests]
    engine = real_engine(standin(model), **options)
    for cached in ([0, 300, 0, 0], [len(prompt) - 1 for prompt in prompts]):
        runs = together(engine, *requests)
        assert [run.finish.cached_tokens for run in runs] == cached
        assert [run.events[:-1] for run in runs] == solo


def test_saved_state_is_tied_to_the_weights_the_kv_types_and_the_back_end(
    real_engine, standin, tmp_path
):
    model = shutil.copy(standin("tiny", "q8_0"), tmp_path / "model.gguf")

    def reused_after_a_start(**changed):
        folder = str(tmp_path / "cache")
        engine = real_engine(model, **{"ctx_size": 256, "slot_save_path": folder, **changed})
        tokens = reused(engine, PROMPT)
        engine.close()
        return tokens

    assert reused_after_a_start() == 0
    assert reused_after_a_start(ctx_size=512, parallel=1) == len(PROMPT) - 1
    assert reused_after_a_start(cache_type_k="q8_0") == 0
    assert reused_after_a_start(cache_type_v="q8_0") == 0
    assert reused_after_a_start(device="reference") == 0
    assert reused_after_a_start() == len(PROMPT) - 1

    before = model.stat()
    other = standin("tiny", "q8_0", seed=1).read_bytes()
    assert len(other) == before.st_size
    model.write_bytes(other)
    os.utime(model, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert reused_after_a_start() == 0
    with model.open("r+b") as file:  # one weight, which no sample covers
        file.seek(-40, os.SEEK_END)
        file.write(bytes([other[-40] ^ 1]))
    assert reused_after_a_start() == 0


@pytest.mark.parametrize("kind", ["ngram", "mtp"])
def test_drafts_change_no_bit_alone_or_in_company(real_engine, standin, kind):
    """A bias keeps the text to three tokens, so that a random model's can be looked up."""
    few = dict.fromkeys([3, 4, 5], 50)
    samplings = [
        Sampling(temperature=0, logit_bias=few),
        Sampling(temperature=5, presence_penalty=0.5, repeat_last_n=2, seed=1, logit_bias=few),
        Sampling(temperature=0),
    ]
    requests = [Request(PROMPT[n:], each, 40, top_logprobs=2) for n, each in enumerate(samplings)]
    embeddings = np.random.default_rng(0).standard_normal((40, 256), np.float32)
    requests[1] = replace(requests[1], images=[PromptImage(20, 5, 8, b"x", lambda: embeddings)])
    path, sizes = standin("tiny", "q8_0", mtp=True), {"ctx_size": 512, "parallel": 3}
    plain = real_engine(path, spec_type="none", **sizes)
    expected = [alone(plain, request).events[:-1] for request in requests]
    engine = real_engine(path, spec_type=kind, **sizes)
    assert alone(engine, requests[1]).events[:-1] == expected[1]
    assert [run.events[:-1] for run in together(engine, *requests)] == expected
    drafts = engine.stats().totals.drafts[kind]
    assert drafts.drafted > drafts.accepted >= 10 * (kind == "ngram")


@pytest.mark.parametrize("kinds", [("none", "mtp"), ("mtp", "none")])
def test_saved_state_serves_with_and_without_the_mtp_layer(real_engine, standin, tmp_path, kinds):
    runs = []
    for kind in kinds:
        options = {"ctx_size": 256, "slot_save_path": str(tmp_path), "spec_type": kind}
        engine = real_engine(standin("tiny", "q8_0", mtp=True), **options)
        runs.append(alone(engine, greedy(PROMPT, 6, top_logprobs=2)))
        engine.close()
    assert runs[1].finish.cached_tokens == len(PROMPT) - 1
    assert runs[1].events[:-1] == runs[0].events[:-1]


@pytest.mark.full
def test_the_demo_model_copies_a_text_in_far_fewer_steps(real_engine, demo_model):
    tokenizer = Tokenizer(open_checkpoint(demo_model).vocabulary, 49152)
    line = "The keeper climbed the stairs at dusk, trimmed the wick and wrote up the log.\n"
    request = greedy(tokenizer.encode(line * 2 + line[:10]), 16)
    plain, drafted = (
        alone(real_engine(demo_model, ctx_size=128, parallel=1, spec_type=kind), request)
        for kind in ("none", "ngram")
    )
    assert drafted.ids == plain.ids
    assert drafted.finish.drafts["ngram"].accepted >= 12
