"""The contract of `step.Backend`, on one DeltaNet layer and one attention layer."""

from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu.kernel_times import profile
from pintpot.backends.reference import ReferenceBackend
from pintpot.core.step import EMBEDDED, SHORT_SPAN
from pintpot.formats import dequantize
from tests.backends.gpu.steps import CAPACITY, HALF, TABLES, TOKENS, errors, feed, span

LIMIT = 3 * HALF
LAYOUTS = {
    "gpu-1": [131072, 504840, 8, 9, -2.08, -0.54, 0.54, 0.03, 2.61, 0.89],
    "vulkan-1": [131072, 575496, 8, 9, -2.08, -0.54, 0.54, -2.22, 0.08, 0.13],
}


@pytest.fixture
def model(tiny):
    """Dense and in floats, so that only float16 rounding sets it apart from the reference."""
    return tiny("tiny-dense", "f32", slice(2, 4))


def test_spans_of_every_kind_share_a_step_and_answer_in_order(start, model):
    steps = [
        [span(0, 80, 0, 12), span(0, 2, 1, 1), span(0, 30, 2, 0)],
        [span(30, 3, 2), span(80, 1, 0)],
        [span(2, 8, 1, 2), span(81, 5, 0, 5)],
    ]
    backend, reference = start(model, CAPACITY), ReferenceBackend(model, CAPACITY)
    for spans in steps:
        assert errors(backend.step(spans), reference.step(spans)).max() < LIMIT
    assert backend.step([span(33, 2, 2, 0)]).shape == (0, model.vocab_size)


@pytest.mark.parametrize("counts", [(1, 1), pytest.param((17, 29), marks=pytest.mark.full)])
def test_a_replayed_step_equals_a_freshly_recorded_one(start, model, counts):
    """The second step has other tokens, another depth, other pages and another slot."""
    first, second = counts
    replayed, fresh = start(model, CAPACITY), start(model, CAPACITY)
    replayed.step([span(0, first, outputs=1)])
    for backend in (replayed, fresh):
        backend.step([span(0, 70, slot=2, outputs=0)])
    (stage,), spans = replayed._stages, [span(70, second, slot=2, outputs=1)]
    recorded = list(stage._steps)
    np.testing.assert_array_equal(replayed.step(spans), fresh.step(spans))
    assert sorted(stage._steps) == sorted(recorded), "the step was recorded again"


@pytest.mark.full
def test_stale_scratch_space_reaches_no_result(start, tiny):
    model = tiny(layers=slice(2, 4))
    expected = feed(start(model, CAPACITY), [11, 3])
    backend = start(model, CAPACITY)
    (stage,) = backend._stages
    nans = np.full(stage.plan.arena_bytes()["scratch"], 255, np.uint8)
    stage.device.copy(stage.memory._bases["scratch"], nans.ctypes.data, nans.size, "compute")()
    np.testing.assert_array_equal(feed(backend, [11, 3]), expected)


@pytest.mark.full
@pytest.mark.parametrize(("last", "back"), [(1, 1), (5, 2), (30, 8)])
def test_rewinding_forgets_tokens(start, model, last, back):
    backend, keep = start(model, CAPACITY), 12 + last - back
    expected = feed(ReferenceBackend(model, CAPACITY), [keep, 2])[keep:]
    feed(backend, [12])
    drafted = TOKENS[12 : 12 + last].copy()
    drafted[last - back :] = 3
    backend.step([replace(span(12, last), tokens=drafted)])
    backend.rewind(0, back)
    with pytest.raises(ValueError, match="rewound"):
        backend.rewind(0, min(last, SHORT_SPAN) - back + 1)
    assert errors(feed(backend, [2], keep), expected).max() < LIMIT


@pytest.mark.parametrize("layers", [(2,), (1,), (1, 1)])
def test_copied_and_exported_state_carries_on_as_the_original(start, model, layers):
    backend, other = (
        start(model, CAPACITY, layers),
        start(model, replace(CAPACITY, slots=3), layers),
    )
    feed(backend, [20])
    page, slot = np.empty(backend.page_bytes, np.uint8), np.empty(backend.slot_bytes, np.uint8)
    backend.copy_slot(0, 1)
    backend.copy_page(int(TABLES[0, 0]), int(TABLES[1, 0]))
    backend.export_slot(1, slot)
    backend.export_page(int(TABLES[1, 0]), page)
    other.import_slot(2, slot)
    other.import_page(int(TABLES[2, 0]), page)
    backend.rewind(0, 2)
    other.rewind(2, 2)
    moved = replace(span(18, 3), slot=2, pages=TABLES[2])
    np.testing.assert_array_equal(other.step([moved]), backend.step([span(18, 3)]))
    slot[-8:] = 99
    with pytest.raises(ValueError, match="damaged"):
        other.import_slot(2, slot)
    with pytest.raises(ValueError, match="contiguous bytes"):
        other.import_page(0, page[1:])


def test_state_is_laid_out_as_its_format_name_says(start, model):
    """Saved caches depend on it. Another layout moves each projection by about 1."""
    backend = start(model, CAPACITY)
    feed(backend, [64])
    page, slot = np.empty(backend.page_bytes, np.uint8), np.empty(backend.slot_bytes, np.uint8)
    backend.export_page(int(TABLES[0, 0]), page)
    backend.export_slot(0, slot)
    found = [page.size, slot.size, *slot[-8:].view("<i4")]
    for values in (page.view(np.float16).astype(float), slot[:-8].view(np.float32)):
        vectors = np.random.RandomState(0).standard_normal((3, values.size))
        found += (vectors @ values / np.linalg.norm(values)).tolist()
    assert found == pytest.approx(LAYOUTS[backend.state_format], abs=0.05)


def test_snapshots_are_taken_inside_a_span(start, model):
    backend = start(model, CAPACITY)
    expected = feed(ReferenceBackend(model, CAPACITY), [139])
    feed(backend, [3])
    backend.step([span(3, 136, outputs=0, snapshots=((64, 3), (128, 4)))])
    for at, slot in ((131, 4), (67, 3)):
        found = backend.step([replace(span(at, 2), slot=slot)])
        assert errors(found, expected[at : at + 2]).max() < LIMIT


def test_a_profile_repeats_every_launch_safely(start, tiny):
    backend = start(tiny(mix="every", layers=slice(2, 4)), CAPACITY)
    times = profile(backend, [span(0, 1)])
    assert sum(kind.launches for kind in times) == backend.kernel_launches
    assert all(kind.seconds > 0 for kind in times)


def test_embeddings_stand_in_for_tokens(start, model):
    backend, tokens = start(model, CAPACITY), TOKENS[:4].copy()
    embeddings = dequantize(model.embedding.data[tokens[1:3]], model.embedding.type)
    tokens[1:3] = EMBEDDED
    expected = feed(backend, [4])
    found = backend.step([replace(span(0, 4), tokens=tokens, embeddings=embeddings)])
    np.testing.assert_array_equal(found, expected)


def test_bad_steps_are_refused_before_any_launch(start, model):
    backend = start(model, CAPACITY)
    for spans in (
        [],
        [span(0, 321)],
        [span(0, 1), span(0, 1)],
        [replace(span(0, 1), pages=np.array([48], np.int32))],
        [replace(span(64 * 50, 1), pages=np.zeros(51, np.int32))],
        [span(0, 100, snapshots=((60, 1),))],
        [span(0, 70, snapshots=((64, 1),))],
        [span(0, 100, snapshots=((64, 0),))],
        [span(0, 100, snapshots=((64, 5),))],
    ):
        with pytest.raises(ValueError, match="invalid step"):
            backend.step(spans)
    assert backend.kernel_launches == 0
