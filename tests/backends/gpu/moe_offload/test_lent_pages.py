"""Experts in the KV cache's free pages, and what the cache asks of the GPU during a step."""

from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from pintpot.backends import gpu
from pintpot.backends.gpu.cuda.interpreter import InterpreterDevice
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.gpu.moe_offload.buffers import PLACE_BYTES
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.backends.reference import ReferenceBackend
from pintpot.core.config import EngineConfig
from pintpot.core.placement import Placement, Share
from pintpot.core.step import PAGE_TOKENS, Capacity, Span
from pintpot.engine import Engine
from tests.backends.gpu.cuda.fake_driver import COARSE_CUDA
from tests.backends.gpu.steps import INT8, TOKENS, errors, typical
from tests.support.driver import alone, assert_no_leaks, greedy

# A page takes 128 KiB, and an expert 204 KiB at Q8_0, or 384 KiB at F16.
CAPACITY = Capacity(pages=7, slots=2, step_tokens=448, step_spans=1, step_outputs=8)
PAGES = np.arange(CAPACITY.pages, dtype=np.int32)


class LateCopies(InterpreterDevice):
    """Its copy stream does nothing until something waits for it. It logs what it is asked."""

    def __init__(self):
        super().__init__()
        self.log, self.queued, self._events = [], [], {}

    def _queue(self, name, stream, job):
        self.log.append(f"{name} {stream}")
        self.queued.append(job) if stream == "copy" else job()

    def launch(self, command, values, early):
        return partial(
            self._queue, "launch", command.stream, super().launch(command, values, early)
        )

    def copy(self, target, source, size, stream):
        return partial(self._queue, "copy", stream, super().copy(target, source, size, stream))

    def record_event(self, name, stream):
        def call():
            self._events[name] = marker = lambda: None
            self._queue("record", stream, marker)

        return call

    def wait_event(self, name, stream):
        def wait():
            while stream == "compute" and self._events.get(name) in self.queued:
                self.queued.pop(0)()

        return partial(self._queue, "wait", stream, wait)

    def is_idle(self, stream):
        self.log.append(f"query {stream}")
        return stream == "compute" or not self.queued

    def synchronize(self, stream):
        self.log.append(f"synchronize {stream}")
        while stream == "copy" and self.queued:
            self.queued.pop(0)()


@pytest.fixture
def lending(device, gpu_info):
    """`lending(model)`: a back end whose expert cache has no memory of its own."""
    with ExitStack() as stack:

        def create(model, late=None, platform=None, layers=(1,), capacity=CAPACITY):
            if late and device != "interpret":
                pytest.skip("needs the interpreter")
            platform = platform or gpu.platform_for(device)
            platform = replace(platform, open=lambda _: late) if late else platform
            shares = tuple(Share(gpu_info, count, lends_pages=True) for count in layers)
            plans = plan_stages(model, capacity, Placement(shares, sum(layers)), platform)
            return stack.enter_context(closing(gpu.GpuBackend(model, capacity, plans, platform, 1)))

        yield create


def mixture(quant="Q8_0"):
    """Attention counts for as much as the experts, so that a wrong page shows."""
    make = RandomWeights()
    model = make.model(make.attention(2, 2, 256, False), quant)
    return replace(model, output=make.tensor("F32", 256, 512, gain=8))


def cached(backend):
    return backend.describe()["experts_cached"]


def step(backend, start, count, pages=PAGES):
    return backend.step([Span(TOKENS[start:][:count], start, pages, 0, min(count, 8))]).copy()


@pytest.mark.parametrize("quant", ["Q8_0", pytest.param("F16", marks=pytest.mark.full)])
def test_a_growing_context_takes_every_page_back_and_its_answers_stay_right(lending, quant):
    model = mixture(quant)
    backend, reference, sizes = lending(model), ReferenceBackend(model, CAPACITY), []
    for start, count in [(0, 3), (3, 190), (193, 1), (194, 253), (447, 1)]:
        assert typical(step(backend, start, count), step(reference, start, count)) < INT8
        sizes.append(cached(backend))
    assert sizes == {"Q8_0": [3, 1, 1, 0, 0], "F16": [2, 1, 1, 0, 0]}[quant]
    assert backend.describe()["expert_cache_hits"] > 0


def test_a_page_is_taken_back_only_after_the_copy_that_is_on_its_way_there(lending):
    model, late, last = mixture(), LateCopies(), PAGES[::-1]
    backend, reference = lending(model, late), ReferenceBackend(model, CAPACITY)
    step(backend, 0, 1, last)
    backend.free_pages(last[:1])
    step(backend, 0, 1)
    assert late.queued, "no expert is on its way to the last page, so this proves nothing"
    for start, count in [(0, 4), (4, 1)]:
        found, expected = (step(each, start, count, last) for each in (backend, reference))
        assert errors(found, expected).max() < INT8
        late.synchronize("copy")


def test_pages_that_are_imported_or_copied_to_are_taken_back(lending):
    model = mixture()
    backend = lending(model)
    step(backend, 0, 4)
    expected, data = step(backend, 4, 1), np.empty(backend.page_bytes, np.uint8)
    backend.export_page(0, data)
    backend.copy_page(0, 6)
    backend.import_page(4, data)
    assert cached(backend) == 1
    for page in (4, 6):
        assert errors(step(backend, 4, 1, PAGES[page:]), expected).max() < INT8
    backend.free_pages(PAGES)
    assert cached(backend) == 4


def test_the_cache_works_while_the_gpu_finishes_a_step(lending):
    late = LateCopies()
    backend = lending(mixture(), late)
    step(backend, 0, 1, PAGES[::-1])
    step(backend, 0, 1)
    backend.free_pages(PAGES[-1:])
    late.log.clear()
    step(backend, 1, 1)
    assert late.log[:2] == ["copy compute"] * 2  # the step's own tables, with nothing before them
    sent = ["copy copy"] * 3  # one expert's matrices, to the staging buffers
    after_the_step = ["record compute", "wait copy", *["launch copy"] * 3]
    assert late.log[-10:] == [*sent, *after_the_step, "query copy", "synchronize compute"]


def test_no_two_entries_overlap_whatever_their_sizes(tiny, gpu_info):
    model, page_counts = tiny("tiny", "every"), replace(CAPACITY, pages=64)
    share = Share(gpu_info, len(model.mixers), expert_cache=1 << 19, lends_pages=True)
    (plan,) = plan_stages(model, page_counts, Placement((share,), 99), gpu.INTERPRETER)
    offload, sizes = plan.layout.offload, plan.arena_bytes()
    assert len({pool.entry_length for pool in offload.pools}) > 1
    taken = np.zeros((sizes["cache"] + sizes["pages"]) // PLACE_BYTES, int)
    for pool in offload.pools:
        for entry, place in enumerate(pool.places):
            units = np.arange(place, place + pool.entry_length)
            taken[units] += 1
            pages = (units * PLACE_BYTES - sizes["cache"]) // plan.layout.page_bytes
            assert set(offload.pages_under(pool, entry)) == set(pages[pages >= 0])
    assert taken.max() == 1 and taken[-1] == taken[0] == 1


@pytest.mark.full
def test_an_engine_fills_the_context_and_then_lends_it_again(lending):
    model, context = mixture(), CAPACITY.pages * PAGE_TOKENS
    backend = lending(model)
    config = EngineConfig(context, 1, 440, cache_ram_bytes=16 * backend.page_bytes)
    long, short = TOKENS[: context - 3].tolist(), TOKENS[1000:1004].tolist()
    ours, theirs = Engine(backend, config), Engine(ReferenceBackend(model, CAPACITY), config)
    with closing(ours), closing(theirs):
        for prompt, tokens, size in [(long, 2, 0), (short, 10, 2), (long, 2, 0)]:
            found, expected = (alone(each, greedy(prompt, tokens)) for each in (ours, theirs))
            assert (found.ids, cached(backend)) == (expected.ids, size)
        assert found.finish.cached_tokens == len(long) - 1
    assert_no_leaks(ours)


@pytest.mark.full
def test_pages_go_back_and_forth_under_graphs_and_streams_that_run_side_by_side(library, lending):
    model = mixture()
    backend, reference = lending(model, platform=COARSE_CUDA), ReferenceBackend(model, CAPACITY)
    for page in (6, 3, 6, 4, 0, 6):
        for start, count in [(0, 4), (4, 1)]:
            found, expected = (step(x, start, count, PAGES[page:]) for x in (backend, reference))
            assert errors(found, expected).max() < INT8
        backend.free_pages(PAGES)
    assert library.graph_launches >= 12 and backend.describe()["expert_cache_hits"] > 0


@pytest.mark.full
def test_a_draft_takes_back_the_page_that_it_is_the_first_to_write(lending, mtp_model):
    model, capacity = mtp_model("tiny", "f32", slice(2, 4)), replace(CAPACITY, pages=200)
    pages = np.array([0, 199], np.int32)
    backend = lending(model, layers=(1, 1), capacity=capacity)
    drafts, sizes = [], []
    for each in (ReferenceBackend(model, capacity), backend):
        step(each, 0, PAGE_TOKENS - 1, pages)
        sizes.append(cached(backend))
        drafts += each.draft([Span(TOKENS[:1], PAGE_TOKENS - 1, pages, 0)], [3])
    assert cached(backend) < sizes[-1]
    assert drafts[0].tokens.tolist() == drafts[1].tokens.tolist()
