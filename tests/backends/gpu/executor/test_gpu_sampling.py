"""Sampling on the GPU: its results, what it copies, and when its steps are queued."""

import threading
from contextlib import closing
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

from pintpot.backends.drafting import DraftingBackend
from pintpot.backends.gpu import CUDA, INTERPRETER, plan_stages
from pintpot.backends.gpu.commands import Buffer, KernelLaunch
from pintpot.backends.gpu.cuda.interpreter import InterpreterDevice
from pintpot.backends.gpu.cuda.ops.recording import View
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.executor import selections as tables
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.traffic import Traffic
from pintpot.backends.gpu.selfcheck.models import WIDTH, RandomWeights
from pintpot.core.candidates import GUESS, Rules, Selection
from pintpot.core.config import EngineConfig
from pintpot.core.placement import Gpu, Placement, Share
from pintpot.core.step import Capacity
from pintpot.engine import Engine, Request, Sampling
from pintpot.errors import GpuFullError
from pintpot.loader import load_model, open_checkpoint
from tests.backends.gpu.cuda.fake_driver import COARSE_CUDA
from tests.backends.gpu.cuda.test_races import Watcher
from tests.backends.gpu.steps import CAPACITY, span
from tests.support.driver import PATIENCE, Run, alone, assert_no_leaks, capacity_for
from tests.support.sample import sampled
from tests.support.sampling_backend import expected_candidates

BIASED, BIAS = np.array([3, 7, 9], np.int32), np.array([2, -np.inf, 30], np.float32)
RULES = Rules(WIDTH - 5, BIASED, BIAS, 1.25, 0.5, 28, 12, 8, 0.9, 0.01, 0.8)
GREEDY = Rules(WIDTH, BIASED[:0], BIAS[:0], 1, 0, 0, 1, 1, 1, 0, 1)
USUAL = Sampling(top_k=20, top_p=0.95, presence_penalty=1.5, seed=1)


def small_model(mixer="delta", quant=None):
    make = RandomWeights()
    layer = make.delta_net(1, 1, 32) if mixer == "delta" else make.attention(1, 1, 32, True)
    return make.model(layer, quant)


def assert_same(found, expected, limit=None):
    assert (found.ids.tolist(), found.guess) == (expected.ids.tolist(), expected.guess)
    np.testing.assert_allclose(found.logits, expected.logits, rtol=1e-6, atol=1e-5)
    rows = found.read_row()[:limit], expected.read_row()[:limit]
    np.testing.assert_allclose(*rows, rtol=1e-6, atol=1e-5)


STEPS = [((3, 0, 1), 0), ((8, 3), 0), ((0,), 0), ((1, 2), 1)]


@pytest.mark.parametrize("step", sampled(STEPS, STEPS[:1]), ids=str)
def test_each_output_gets_the_candidates_of_its_own_logits(start, step):
    outputs, in_ram = step
    backend = start(small_model("attention", "Q8_0" if in_ram else None), CAPACITY, cpu_moe=in_ram)
    spans = [span(0, max(count, 1), slot, count) for slot, count in enumerate(outputs)]
    rows = iter(backend.step(spans).copy())
    history = [9, 9, 3, 7, 1, 2, 9, 4, 4, 5]
    selections = [Selection(RULES, history, 6, 0.7) if count else None for count in outputs]
    found = iter(backend.queue(spans, selections)())
    for count, selection in zip(outputs, selections, strict=True):
        for later in reversed(range(count)):
            assert_same(next(found), expected_candidates(next(rows), selection, later))
    assert not list(found)


def test_ties_long_windows_and_logits_that_are_no_numbers(start):
    """Rows as long as a real vocabulary's blocks need, put where the kernels read them."""
    (stage,) = start(small_model(), CAPACITY)._stages
    rng, width, plan, memory = np.random.default_rng(0), 1000, stage.plan, stage.memory
    logits = rng.normal(size=(8, 1024)).round(1).astype(np.float32)
    logits[0, [70, 134, 200, 998]] = 9
    logits[1], logits[1, ::2] = 0.0, -0.0
    logits[2, 150], logits[3, 7], logits[4], logits[5, 997] = np.nan, np.nan, -np.inf, np.inf
    rules = RULES._replace(limit=995, candidates=24, top_k=20)
    selections = [Selection(rules, [], 0, uniform) for uniform in np.linspace(0, 0.99, 7)]
    selections.append(Selection(rules, rng.integers(0, width, 1024).tolist(), 1024, 0.4))
    table = np.zeros(tables.selections_size(8, 8), np.int32)
    counts = tables.write_selections(table, 8, [span(0, 1)] * 8, selections)

    ops = plan.kernel_set.recorder(plan.layout, StepShape(8, 8, 3, 8, 0))
    x, records, out = (Buffer("scratch", at << 20, "i32") for at in (1, 2, 3))
    plan.layout._kept["maxima"] = Buffer("scratch", 4 << 20, "i32")
    ops.sample(View(x.of("fp32"), ops._rec.outputs, width, 1024, 0), records, out)
    for place, values in (x, logits), (records, table):
        memory.write(place, values.view(np.uint8).ravel())
    memory.upload(ops.commands)
    results = np.empty((8, tables.RESULT), np.int32)
    memory.read(out, results.view(np.uint8).ravel())
    found = tables.read_candidates(results, counts, lambda row: None)
    for best, row, selection in zip(found, logits, selections, strict=True):
        expected = expected_candidates(row, selection)
        assert_same(best._replace(read_row=expected.read_row), expected)


TYPES = ["Q8_0", "F32", "F16", "BF16", "Q4_0", "Q5_1", "Q3_K", "Q4_K", "Q6_K", "IQ4_XS", "IQ2_XS"]


@pytest.mark.parametrize("quant", sampled([*TYPES, "tied"], TYPES[:1]))
def test_a_step_that_follows_starts_from_the_guesses(start, quant):
    tied, quant = quant == "tied", quant.replace("tied", "Q4_K")
    model = small_model()
    model.embedding = RandomWeights().tensor(quant, WIDTH, WIDTH)
    model.head = model.embedding if tied else model.head
    backend = start(model, CAPACITY)
    assert backend.enable_overlap() == CAPACITY.step_spans
    assert bool(backend._stages[0].plan.sampling.table_bytes) != tied
    spans = [[span(at, 1, slot) for slot in (1, 0)] for at in range(2)]
    selections = [[Selection(r, h, 2, 0.9) for r in (RULES, GREEDY)] for h in ([9], [9, GUESS])]
    waits = [backend.queue(spans[at], selections[at], follows=bool(at)) for at in range(2)]
    found = [[each._replace(read_row=each.read_row().copy) for each in wait()] for wait in waits]
    guesses = [np.array([each.guess], np.int32) for each in found[0]]
    spans[1] = [replace(s, tokens=guess) for s, guess in zip(spans[1], guesses, strict=True)]
    for step, own, outputs in zip(spans, selections, found, strict=True):
        for row, selection, best, guess in zip(
            backend.step(step), own, outputs, guesses, strict=True
        ):
            assert_same(best, expected_candidates(row, selection, guess=guess.item()))
    with pytest.raises(ValueError, match="cannot follow"):
        backend.queue(spans[1], selections[1], follows=True)


def test_the_gpu_has_its_next_step_whenever_a_token_is_delivered(library, start):
    backend = start(small_model(), capacity_for(512, 1, 16, 6), platform=COARSE_CUDA)
    request, launched, (stage,) = Request([1, 2], USUAL, 6, use_cache=False), [], backend._stages
    with closing(Engine(backend, EngineConfig(512, 1, 16))) as engine:
        expected = alone(engine, replace(request, top_logprobs=1, max_tokens=4)).ids
    with closing(Engine(backend, EngineConfig(512, 1, 16))) as engine:
        before, stop = library.graph_launches, replace(request, stop_tokens=frozenset(expected[3:]))
        with (
            mock.patch.object(stage, "recorded", wraps=stage.recorded) as recorded,
            mock.patch.object(stage.memory, "read", None),
        ):
            run = Run(stop, lambda _: launched.append(library.graph_launches - before))
            assert alone(engine, run).ids == expected
        assert launched[:4] == [1, 3, 4, 5]
        steps = [stage.plan.record(*call.args) for call in recorded.call_args_list]
        assert [Traffic.of(step).to_host for step in steps] == [528] * 5
        # The step after the stop token has run too, and the cache must not show it.
        turn = replace(request, prompt=[1, 2, *expected, 3], max_tokens=1, top_logprobs=3)
        warm, cold = (alone(engine, replace(turn, use_cache=each)) for each in (True, False))
    assert warm.finish.cached_tokens == 5
    np.testing.assert_allclose(warm.events[0].top, cold.events[0].top, atol=0.02)
    assert_no_leaks(engine)


def test_a_step_is_queued_without_waiting_for_the_gpu(library, start):
    backend, go = start(small_model("attention"), CAPACITY, platform=COARSE_CUDA), threading.Event()
    backend.enable_overlap()
    selections = [Selection(GREEDY, [], 0, 0)]
    stream = library.alive[backend._stages[0].device._streams["compute"]]
    stream.add(lambda: go.wait(PATIENCE))
    waits = [backend.queue([span(at, 1)], selections, follows=bool(at)) for at in range(2)]
    assert library.graph_launches == 2 and not go.is_set() and stream.jobs.qsize() > 20
    go.set()
    first, second = (wait()[0].guess for wait in waits)
    assert backend.step([span(0, 1)]).argmax() == first
    assert (
        backend.step([replace(span(1, 1), tokens=np.array([first], np.int32))]).argmax() == second
    )


def test_it_samples_with_no_overlap_if_the_embeddings_cannot_be_pinned(start, monkeypatch, caplog):
    def refuse(size):
        raise GpuFullError("no pinned memory is left", "")

    backend = start(small_model(), CAPACITY)
    monkeypatch.setattr(backend._stages[0].device, "allocate_host", refuse)
    assert (backend.samples, backend.enable_overlap()) == (True, 0)
    assert "cannot be page-locked" in caplog.text


def test_a_draft_from_a_summary_of_the_logits_is_the_one_from_all(start, mtp_model):
    backend = start(mtp_model(), CAPACITY)
    spans = [span(1, 1, slot) for slot in range(2)]
    previous = np.random.default_rng(0).normal(size=(2, backend._hidden_size)).astype(np.float32)
    _, found = backend.mtp_predict(spans, previous, full_vocab=False)
    _, expected = DraftingBackend.mtp_predict(backend, spans, previous, full_vocab=False)
    np.testing.assert_allclose(found, expected, rtol=1e-5)


def test_the_real_models_step_sends_under_a_kilobyte_for_three_more_launches(standin, device):
    model = load_model(open_checkpoint(standin("full", "ud_iq4_xs", sparse=True)))
    placement = Placement((Share(Gpu(0, "", 24 << 30, 24 << 30, 86, 82), len(model.mixers)),))
    (plan,) = plan_stages(model, Capacity(4104, 4, 4128, 4, 32), placement, CUDA)
    plain, first, following = map(plan.record, [StepShape(1, 1, 1, 2, 0), *plan.sampling.shapes()])
    assert Traffic.of(plain).to_host > 990_000
    assert Traffic.of(first).to_host == Traffic.of(following).to_host == 528
    counts = [sum(isinstance(c, KernelLaunch) for c in each) for each in (plain, first, following)]
    assert max(counts) <= counts[0] + 3


@pytest.mark.full
@pytest.mark.cuda
def test_no_sampling_kernel_races(start, device, monkeypatch):
    if device == "cuda":
        pytest.skip("needs the interpreter")
    interpreter = InterpreterDevice(arch=90)
    platform = replace(INTERPRETER, open=lambda _: interpreter)
    backend = start(small_model(), CAPACITY, tiling=Tiling(4), platform=platform)
    backend.enable_overlap()
    watcher = Watcher(interpreter, monkeypatch)
    for at, history in enumerate([[*range(200)], [*range(0, 250, 3), 9, GUESS]]):
        backend.queue([span(at, 1)], [Selection(RULES, history, 150, 0.5)], follows=bool(at))()
    assert watcher.launches > 10
    assert [fault for fault in watcher.faults if fault.startswith("sampling")] == []
