"""Whatever fails, every request ends, and the engine lives on or says that it has stopped."""

import itertools
import random

import numpy as np
import pytest

from pintpot.core.config import EngineConfig, SpeculationConfig
from pintpot.engine import Engine, PromptImage
from pintpot.engine.job import Job
from pintpot.engine.kv_manager import KvManager
from pintpot.errors import UnavailableError
from tests.support.driver import Run, alone, capacity_for, greedy, together
from tests.support.hash_backend import HashBackend

SIZES = {"ctx_size": 192, "parallel": 3, "snapshots": 1, "keep": 5, "bias": 3.5, "mtp": True}
CALLS = ["step", "draft", "rewind", "copy_slot", "copy_page"]
TRANSFERS = ["export_page", "import_page", "export_slot", "import_slot"]


def fail(*args):
    raise MemoryError("no room")


def crowd(seed):
    """Enough to be pre-empted and shifted, with images and a shared start."""
    rng, requests = random.Random(seed), []
    embeddings = np.random.default_rng(seed).random((20, 4), np.float32)
    for number in range(4):
        prompt = [i % 23 for i in range(rng.randint(60, 170))]
        prompt[rng.randrange(len(prompt))] = 30 + number
        image = PromptImage(rng.randrange(40), 4, 5, b"x", lambda: iter([None, embeddings]))
        requests.append(greedy(prompt, rng.randint(30, 70), images=[image] * (number % 2)))
    return requests


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.full)])
@pytest.mark.parametrize("method", [*CALLS, *TRANSFERS])
def test_a_call_that_fails_in_a_crowd_spoils_no_answer(make_engine, monkeypatch, method, seed):
    plain, _ = make_engine(**SIZES)
    engine, backend = make_engine(**SIZES, ram=900, speculation=SpeculationConfig.of("mtp"))
    requests = crowd(seed)
    expected = [alone(plain, request).ids for request in requests]
    works, calls, reasons = getattr(backend, method), itertools.count(1), set()

    def flaky(*args):
        result = works(*args)
        return fail() if next(calls) in (2, 7, 20, 45, 90) else result

    with monkeypatch.context() as patch:
        patch.setattr(backend, method, flaky)
        for _ in range(2):
            for run, ids in zip(together(engine, *requests), expected, strict=True):
                reasons.add(run.finish.error)
                assert run.ids == ids[: len(run.ids) if run.finish.error else None]
    assert reasons - {None} == {"A step failed: no room"}
    assert [run.ids for run in together(engine, *requests)] == expected


def test_auto_gives_up_a_layer_that_fails(make_engine):
    engine, backend = make_engine(mtp=True, speculation=SpeculationConfig.of("auto"))
    backend.draft = fail
    first, retry = (alone(engine, greedy([1], 200)).finish for _ in range(2))
    assert (first.error, retry.reason) == ("A step failed: no room", "length")


def test_a_shift_that_fails_ends_its_request(make_engine, monkeypatch):
    engine, _ = make_engine(ctx_size=64, keep=0)
    monkeypatch.setattr(Job, "shift", fail)
    run = alone(engine, greedy([1] * 60, 20))
    assert (len(run.ids), run.finish.error) == (4, "A step failed: no room")
    assert alone(engine, greedy([2])).finish.reason == "length"


def test_a_logits_processor_that_panics_ends_only_its_request(make_engine):
    class Panicking:
        def restrict(self, logits):
            raise BaseException("a panic")  # as Rust's reach Python

    engine, _ = make_engine()
    bad, good = together(engine, greedy([1], logits_processor=Panicking()), greedy([2]))
    assert (bad.finish.error, good.finish.reason) == ("a panic", "length")


def test_an_engine_that_cannot_recover_ends_every_request_and_says_so(monkeypatch):
    backend = HashBackend(capacity_for(64, 1, 32, 1))
    engine = Engine(backend, EngineConfig(64, 1, 32))
    backend.before_step = fail
    monkeypatch.setattr(KvManager, "detach", fail)
    for run in together(engine, greedy([1]), greedy([2])):
        assert "stopped after a fault" in run.finish.error
    assert engine.wait_for_fault()
    with pytest.raises(UnavailableError, match="Load the model again"):
        Run(greedy([3])).start(engine)
    engine.close()


def test_closing_is_no_fault(make_engine):
    engine, _ = make_engine()
    engine.close()
    assert not engine.wait_for_fault()
