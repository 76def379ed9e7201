"""The MTP layer on a GPU, and the steps that check drafts."""

import numpy as np
import pytest

from pintpot.backends import gpu
from pintpot.backends.gpu import CUDA
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.executor.stage_plan import plan_stages
from pintpot.backends.reference import ReferenceBackend
from pintpot.core.placement import Placement, Share
from pintpot.core.step import SHORT_SPAN
from tests.backends.gpu.cuda.fake_driver import COARSE_CUDA
from tests.backends.gpu.cuda.test_compiled import TARGETS, faults, kernels_of
from tests.backends.gpu.executor.test_memory import GIB, RTX_3090, WHOLE_CONTEXT
from tests.backends.gpu.steps import CAPACITY, HALF, INT8, TABLES, errors, feed, span
from tests.backends.test_drafts import exported

LIMIT = 3 * HALF
full = pytest.mark.full


def guesses(backend, spans, full_vocab=False):
    """All that one pass gives: unlike its likeliest token, that cannot flip on a near tie."""
    previous = np.stack([backend.last_hidden(each.slot) for each in spans])
    return np.hstack(backend.mtp_forward(spans, previous, full_vocab))


@pytest.mark.full
@pytest.mark.parametrize(
    ("size", "placement"),
    [
        ("tiny", {"layers": (1, 1), "cpu_moe": 2, "cache": 1 << 22}),
        pytest.param("tiny", {}, marks=full),
        pytest.param("tiny", {"cpu_moe": 1}, marks=full),
        pytest.param("tiny", {"cpu_moe": 2}, marks=full),
        pytest.param("tiny-dense", {"layers": (1,)}, marks=full),
    ],
    ids=["two GPUs, experts in RAM", "whole", "some in RAM", "no cache", "first layer on the CPU"],
)
def test_the_layer_matches_the_reference_in_each_placement(start, mtp_model, size, placement):
    both = mtp_model(size, layers=slice(2, 4))
    backend, reference = start(both, CAPACITY, **placement), ReferenceBackend(both, CAPACITY)
    for each in (backend, reference):
        each.step([span(0, 20, 0, 1), span(0, 2, 1, 0)])
        each.rewind(0, SHORT_SPAN)
        each.step([span(2, 3, 1)])
        each.rewind(1, 2)
    spans, full_vocab = [span(12, 1), span(3, 1, 1)], size == "tiny"
    assert (
        errors(guesses(backend, spans, full_vocab), guesses(reference, spans, full_vocab)).max()
        < LIMIT
    )


@full
def test_a_quantised_head_is_cut_where_it_lies(start, mtp_model):
    quantised = mtp_model("tiny", "ud_iq4_xs")
    backend, reference = start(quantised, CAPACITY), ReferenceBackend(quantised, CAPACITY)
    for each in (backend, reference):
        feed(each, [12])
    assert (
        errors(guesses(backend, [span(12, 1)]), guesses(reference, [span(12, 1)])).max() < 2 * INT8
    )


@full
@pytest.mark.parametrize("size", ["tiny-dense", "tiny"])
def test_the_layer_changes_no_bit_of_the_logits_or_of_the_saved_state(start, mtp_model, size):
    layers = slice(2, 4) if size == "tiny" else slice(3, 4)
    plain, drafting = (
        start(mtp_model(size, layers=layers, mtp=mtp), CAPACITY) for mtp in (False, True)
    )
    assert drafting.state_format == f"{plain.state_format}+mtp-1"
    for spans in ([span(0, 20, outputs=1)], [span(20, 10)], [span(30, 3, 0, 1)], [span(33, 2)]):
        np.testing.assert_array_equal(drafting.step(spans), plain.step(spans))
    states = (exported(each, TABLES[0, 0], 0) for each in (plain, drafting))
    for short, long in zip(*states, strict=True):
        np.testing.assert_array_equal(long[: short.size], short)


def test_snapshots_copies_and_exports_carry_the_hidden_state(start, mtp_model):
    one = mtp_model()
    backend, other, reference = (
        start(one, CAPACITY),
        start(one, CAPACITY),
        ReferenceBackend(one, CAPACITY),
    )
    backend.step([span(0, 75, outputs=0, snapshots=((64, 3),))])
    backend.copy_slot(0, 1)
    other.import_slot(2, exported(backend, 0, 1)[1])
    other.rewind(2, 5)
    for found, (first, count) in (
        (backend.last_hidden(3), (0, 64)),
        (other.last_hidden(2), (64, 6)),
    ):
        feed(reference, [count], first)
        assert errors(found[None], reference.last_hidden(0)[None]).max() < LIMIT


def test_drafting_checking_and_rewinding_replay_as_graphs(library, start, mtp_model):
    one = mtp_model()
    backend, reference = (
        start(one, CAPACITY, platform=COARSE_CUDA),
        ReferenceBackend(one, CAPACITY),
    )
    for at in (0, 2):
        assert errors(backend.step([span(at, 3)]), reference.step([span(at, 3)])).max() < LIMIT
        for each in (backend, reference):
            each.rewind(0, 1)
    (found,), (expected,) = (each.draft([span(4, 1)], [2]) for each in (backend, reference))
    assert found.tokens.tolist() == expected.tokens.tolist()
    assert found.probabilities == pytest.approx(expected.probabilities, rel=0.03)
    assert (library.graph_launches, len(backend._stages[0]._steps)) == (4, 2)


@full
def test_drafts_of_every_length_are_checked_as_graphs(library, start, mtp_model):
    both, at = mtp_model("tiny", layers=slice(2, 4)), 0
    backend = start(both, CAPACITY, cpu_moe=2, platform=COARSE_CUDA)
    reference = ReferenceBackend(both, CAPACITY)
    for count in range(2, SHORT_SPAN + 1):
        checked = [span(at, count)]
        assert errors(backend.step(checked), reference.step(checked)).max() < LIMIT
        for each in (backend, reference):
            each.rewind(0, count // 2)
        at += count - count // 2
    assert errors(guesses(backend, [span(at, 1)]), guesses(reference, [span(at, 1)])).max() < LIMIT
    assert library.graph_launches == SHORT_SPAN


@pytest.mark.parametrize("cpu_moe", [0, 40])
def test_at_full_size_the_plan_holds_and_checking_drafts_compiles_nothing_new(mtp_model, cpu_moe):
    whole = mtp_model("full", "ud_iq4_xs", slice(None), sparse=True)
    placement = Placement((Share(RTX_3090, 40, GIB),), cpu_moe)
    ram, vram = gpu.measure(whole, WHOLE_CONTEXT, placement, CUDA, 8)
    assert vram.weights + ram.weights == pytest.approx(whole.weight_bytes, rel=5e-4)
    (plan,) = plan_stages(whole, WHOLE_CONTEXT, placement, CUDA)
    sizes, usual = plan.arena_bytes(), plan.kernels()
    checks = [StepShape.of([span(9, count)], WHOLE_CONTEXT) for count in range(1, SHORT_SPAN + 1)]
    drafts = [
        StepShape.of_draft(rows, full_vocab)
        for rows in (1, 2, 3, 4)
        for full_vocab in (False, True)
    ]
    assert plan.kernels([*checks, *drafts]) <= usual
    for rows in (3, 8, 32, 256, 2080):
        for outputs in {0, 1, min(rows, 16), min(rows, 32)}:
            plan.record(StepShape(rows, outputs, 3, 8, int(rows > 8)), plan.distinct_layers)
    assert plan.arena_bytes() == sizes


@pytest.mark.parametrize(
    "target", [TARGETS[0], *(pytest.param(each, marks=full) for each in TARGETS[1:])], ids=str
)
def test_its_kernels_fit_each_gpu(device, mtp_model, target):
    whole = mtp_model("full", "ud_iq4_xs", slice(None), sparse=True)
    kernels = [k for k in kernels_of(whole, WHOLE_CONTEXT, target) if "mtp." in k.name]
    assert len({kernel.name for kernel in kernels}) == 3
    assert faults(kernels, target) == []
