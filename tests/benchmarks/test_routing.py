"""The routing benchmark counts rightly, and a skewed stand-in routes as a trained model does."""

from dataclasses import replace
from functools import cache
from itertools import combinations
from unittest import mock

import gguf
import numpy as np
import pytest

from benchmarks.compare.roofline import Demands
from benchmarks.gpu.standin import provide
from benchmarks.routing import caches, habits, trace
from benchmarks.routing.__main__ import SHARES, main
from pintpot.backends.cpu import CpuBackend
from pintpot.backends.cpu.weights import ImportanceTensor
from pintpot.core.step import Capacity, Span
from pintpot.formats.quants import to_floats
from pintpot.loader import load_model, open_checkpoint
from tests.support.routing import measured
from tools import standin as tool

MANY = replace(tool.TINY, layers=4, experts=256, experts_used=8, ffn=32)
EXPERTS = MANY.layers * MANY.experts
TOKENS = np.random.default_rng(0).integers(MANY.vocab, size=1024, dtype=np.int32)


@pytest.fixture(scope="module")
def many(standin):
    """`many(router)`: a narrow stand-in with Qwen3.6's counts of experts."""
    with mock.patch.dict(tool.SIZES, many=MANY):
        yield lambda router: standin("many", "q8_0", router=router)


@pytest.fixture(scope="module")
def choices(many):
    return cache(lambda router: trace.trace(load_model(open_checkpoint(many(router))), TOKENS, 1))


def one_each(*experts):
    return np.array(experts).reshape(-1, 1, 1)


def test_a_trace_has_the_experts_that_the_kernels_ran(standin, monkeypatch):
    monkeypatch.setattr(trace, "STEP_TOKENS", 32)
    checkpoint = open_checkpoint(standin("tiny", "f16"))
    found = trace.trace(load_model(checkpoint), TOKENS[:64], 1)
    watched = {n: ImportanceTensor.of(t) for n, t in checkpoint.tensors.items() if "down_exps" in n}
    model = load_model(replace(checkpoint, tensors={**checkpoint.tensors, **watched}))
    backend, pages = CpuBackend(model, Capacity(1, 1, 32, 1, 32), 1), np.zeros(1, np.int32)
    for start in (0, 32):
        backend.step([Span(TOKENS[start : start + 32], start, pages, 0, 32)])
    ran = np.concatenate([tensor.uses for tensor in watched.values()])
    np.testing.assert_array_equal(np.bincount(found.ravel(), minlength=ran.size), ran)


def test_statistics_of_choices_that_can_be_counted_by_hand():
    choices = np.array([[0, 1], [1, 2], [0, 1], [3, 1]])[:, None]
    assert (habits.repeats(choices, 1), habits.repeats(choices, 2)) == (0.5, 0.75)
    assert (habits.busiest(choices, 4, 0.25), habits.busiest(choices, 4, 0.5)) == (0.5, 0.75)
    assert (habits.distinct(choices, 2), habits.distinct(choices, 4)) == (1.5, 2)


def test_the_other_caches_on_choices_that_can_be_counted_by_hand(monkeypatch):
    monkeypatch.setattr(caches, "PROMPT", 2)
    choices = one_each(0, 1, 0, 2, 0, 1)
    assert caches.lru(choices, 2) == 0.5
    assert caches.most_used(choices, 3, 1, earlier=one_each(2, 2, 0)) == 0.25


def test_no_way_to_evict_beats_the_optimum(monkeypatch):
    monkeypatch.setattr(caches, "PROMPT", 0)
    random = np.random.default_rng(0)
    steps = [random.choice(6, 2, replace=False).tolist() for _ in range(12)]

    @cache
    def most_hits(step, held):
        if step == len(steps):
            return 0
        at_hand = sorted({*held, *steps[step]})
        later = (most_hits(step + 1, kept) for kept in combinations(at_hand, min(3, len(at_hand))))
        return len({*held} & {*steps[step]}) + max(later)

    assert caches.optimum(np.array(steps)[:, None], 6, 3) == pytest.approx(most_hits(0, ()) / 24)


@pytest.mark.parametrize("share", SHARES)
def test_a_skewed_stand_in_has_the_favourites_of_granite_on_prose(choices, share):
    """Granite's texts differ among themselves by up to ten points."""
    granite = {row.cached: row for row in measured() if (row.used, row.text) == (1 / 32, "prose")}
    size = int(share * EXPERTS)
    skewed, even = (caches.ours(choices(name), EXPERTS, size) for name in ("skewed", "even"))
    busiest = habits.busiest(choices("skewed"), EXPERTS, share)
    assert busiest == pytest.approx(granite[share].busiest, abs=0.03)
    assert skewed.hits == pytest.approx(granite[share].hits, abs=0.06)
    assert even.hits < share + 0.1


def test_a_stand_in_has_no_subject_to_stay_on(choices):
    near, far = (habits.repeats(choices("skewed"), distance) for distance in (1, 256))
    assert near == pytest.approx(far, abs=0.01)


@pytest.mark.parametrize("router", tool.ROUTERS)
def test_a_steps_demands_follow_the_router(many, choices, router):
    one, several = (Demands(many(router), tokens, 0).bytes["experts"] for tokens in (1, 16))
    # The shared expert is read once in any step, and the last layer sees only the last token.
    routed = one * MANY.experts_used / (MANY.experts_used + 1) * (MANY.layers - 1) / MANY.layers
    counted = 1 + (several - one) / routed
    assert counted == pytest.approx(habits.distinct(choices(router), 16), rel=0.05)


def test_a_skew_changes_only_the_routers(many):
    pairs = zip(*(gguf.GGUFReader(many(router)).tensors for router in tool.ROUTERS), strict=True)
    changed = [a.name for a, b in pairs if a.data.tobytes() != b.data.tobytes()]
    assert changed == [f"blk.{layer}.ffn_gate_inp.weight" for layer in range(MANY.layers)]


def test_the_gpu_benchmarks_stand_in_has_the_same_favourites(standin, tmp_path):
    files = standin(router="skewed"), provide(tmp_path, "tiny", "q8_0", "skewed")
    routers = (open_checkpoint(file).tensors["blk.3.ffn_gate_inp.weight"] for file in files)
    serial, parallel = (np.linalg.norm(to_floats(router), axis=1) for router in routers)
    assert np.corrcoef(serial, parallel)[0, 1] > 0.95


def test_every_table_is_printed_and_a_second_run_reads_no_text(many, tmp_path, capsys):
    flags = ["-m", str(many("skewed")), "-n", "272", "-t", "1", "--top", "9"]
    assert main([*flags, "--keep", str(tmp_path)]) == 0
    first = capsys.readouterr()
    assert "The best 8 of 256" in first.out and first.out.count("| 25% |") == 6
    assert main([*flags, "--keep", str(tmp_path)]) == 0
    assert first.err and tuple(capsys.readouterr()) == (first.out, "")
    assert main([*flags, "--keep", str(tmp_path), "--random"]) == 0
    assert capsys.readouterr().out != first.out


@pytest.mark.parametrize(
    ("size", "tokens", "said"), [("tiny-dense", 300, "no experts"), ("tiny", 10**6, "at most")]
)
def test_what_cannot_be_counted_is_refused(standin, capsys, size, tokens, said):
    assert main(["-m", str(standin(size)), "-n", str(tokens)]) == 1
    assert said in capsys.readouterr().err
