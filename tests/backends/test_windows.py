"""Sliding windows, whose keys and values lie in a ring in the slot."""

from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends import create_backend, measure
from pintpot.backends.cpu import CpuBackend
from pintpot.core.kv_codecs import CODECS
from pintpot.core.step import PAGE_TOKENS, SHORT_SPAN
from pintpot.loader import load_model, open_checkpoint
from tests.backends.test_saved_state import move
from tests.backends.test_step import CAPACITY, every_device, every_set, feed, span, typical_error


@pytest.fixture
def model(standin):
    def load(window, size="tiny-gpt-oss", layers=slice(2)):
        checkpoint = open_checkpoint(standin(size, "f32"))
        # With every expert in use, no near-tie in a router sends a token far off.
        changes = {"attention.sliding_window": window, "expert_used_count": 8}
        model = load_model(checkpoint.with_hyperparameters(changes))
        model.layers, model.mixers = model.layers[layers], model.mixers[layers]
        return model

    return load


@every_set
@pytest.mark.parametrize("size", ["tiny-gpt-oss", "tiny-gemma4"])
def test_the_cpu_matches_the_reference(model, size, isa):
    chunks, whole = [1, 150, 5, 30, 8, 9, 1], model(40, size, slice(3))
    expected = feed(create_backend(whole, CAPACITY, "reference", 1), chunks)
    assert np.abs(feed(CpuBackend(whole, CAPACITY, 2, isa), chunks) - expected).max() < 0.01


# At 58, the ring has no token to spare. From 256, a decoded token's pages are split.
@pytest.mark.parametrize("window", [1, 58, 59, 128, 300])
def test_a_ring_wraps_under_spans_of_any_length(model, window):
    chunks, sliding = [250, 7, 63, 8, 256, 9, 47, 3, 1, 1], model(window, layers=slice(1))
    expected = feed(create_backend(sliding, CAPACITY, "reference", 1), chunks)
    assert np.abs(feed(CpuBackend(sliding, CAPACITY, 2), chunks) - expected).max() < 0.01


@pytest.mark.parametrize("codec", ["fp8", "q8_0", "had_q5_0", "turbo3"])
def test_a_ring_takes_the_caches_codec_on_heads_of_any_width(model, codec):
    capacity = replace(CAPACITY, key_codec=codec, value_codec=codec)
    for layer in (0, 2):  # one at a time, so that both back ends round the same keys
        single, chunks = model(40, "tiny-gemma4", slice(layer, layer + 1)), [140, 3, 1]
        expected = feed(create_backend(single, capacity, "reference", 1), chunks)
        assert typical_error(feed(CpuBackend(single, capacity, 2), chunks), expected) < 0.003


def test_a_window_takes_room_in_the_slot_and_none_in_the_pages(model):
    both = model(1024)
    page = 2 * PAGE_TOKENS * 2 * CODECS["f16"].head_bytes(64)
    for tokens in (8, 4096):
        footprint = measure(both, replace(CAPACITY, step_tokens=tokens), "cpu", 1)
        assert footprint.page_bytes == page
        assert footprint.slot_bytes == both.mixers[0].ring_pages * page
    assert both.mixers[0].ring_pages == 18


@every_device
@pytest.mark.parametrize("end", [128, 129, 135, 136])
@pytest.mark.parametrize("last", [SHORT_SPAN, 100])
def test_a_rewind_finds_the_tokens_that_had_left_the_window(model, device, last, end):
    backend = create_backend(model(58), CAPACITY, device, 1)
    feed(backend, [end - last, last])
    backend.rewind(0, SHORT_SPAN)
    with pytest.raises(ValueError, match="rewound"):
        backend.rewind(0, 1)
    at = end - SHORT_SPAN
    found = backend.step([span(at, 2, shift=7)]).copy()
    feed(backend, [end - last, last - SHORT_SPAN] if last > SHORT_SPAN else [at], slot=1)
    np.testing.assert_allclose(found, backend.step([span(at, 2, slot=1, shift=7)]), atol=0.003)


@pytest.mark.parametrize("window", [40, 300])
def test_a_span_gives_the_same_bits_however_it_is_cut_and_whatever_shares_its_step(model, window):
    alone = feed(CpuBackend(model(window), CAPACITY, 1), [250, 130] + [1] * 8)
    backend = CpuBackend(model(window), CAPACITY, 3)
    feed(backend, [30, 220])
    others = span(0, 65, slot=1, shift=9), span(0, 60, slot=2, shift=99)
    found = backend.step([others[0], span(250, 130), others[1]])
    np.testing.assert_array_equal(found[65:195], alone[250:380])
    np.testing.assert_array_equal(backend.step([*others, span(380, 8)])[-8:], alone[380:])


@every_device
def test_a_copied_or_exported_slot_carries_on(model, device):
    source = create_backend(model(40), CAPACITY, device, 2)
    target = create_backend(model(40), replace(CAPACITY, slots=2, step_tokens=80), device, 1)
    feed(source, [110])
    source.copy_slot(0, 3)
    move(source, target)
    source.rewind(0, 5)
    expected = feed(source, [75, 1], 105)

    source.copy_slot(3, 0)
    for backend, slot in ((source, 0), (target, 1)):
        backend.rewind(slot, 5)
        np.testing.assert_array_equal(feed(backend, [75, 1], 105, slot), expected)


def test_garbage_in_a_ring_does_not_outlast_its_sequence(model):
    backend = CpuBackend(model(40), replace(CAPACITY, value_codec="q8_0"), 2)
    expected = feed(backend, [3, 70, 1])
    garbage = np.full(backend.slot_bytes, 255, np.uint8)  # all NaN
    garbage[-1] = SHORT_SPAN
    backend.import_slot(0, garbage)
    np.testing.assert_array_equal(feed(backend, [3, 70, 1]), expected)
