"""What Gemma 4 and gpt-oss ask of the operations, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.backends.reference import ReferenceBackend
from tests.backends.gpu.steps import CAPACITY, HALF, INT8, errors, feed, span, typical
from tests.support.sample import sampled

MODELS = {
    "sinks and biases": lambda make: make.with_sinks(window=20),
    "norms after each block": lambda make: make.with_post_norms(512, window=0),
}
PLACEMENTS = {"on the GPU": {}, "in RAM and cached": {"cpu_moe": 1, "cache": 450_000}}


def sliding(window, **changes):
    make = RandomWeights()
    return make.model(replace(make.attention(2, 1, 64, False), window=window, **changes))


@pytest.mark.parametrize("experts", sampled(PLACEMENTS, ["in RAM and cached"]))
@pytest.mark.parametrize("kind", MODELS)
def test_logits_match(start, kind, experts):
    model, counts = MODELS[kind](RandomWeights()), [40, 4, 1]
    found = feed(start(model, CAPACITY, **PLACEMENTS[experts]), counts)
    expected = feed(ReferenceBackend(model, CAPACITY), counts)
    assert typical(found[:40], expected[:40]) < (INT8 if PLACEMENTS[experts] else HALF)
    assert typical(found[40:], expected[40:]) < INT8


@pytest.mark.parametrize("codec", sampled(["f16", "q8_0"], ["f16"]))
def test_a_window_slides_through_long_and_short_spans_that_share_steps(start, codec):
    """The ring has three pages, so the first span goes round it, and so do later ones."""
    model, capacity = sliding(70), replace(CAPACITY, key_codec=codec, value_codec=codec)
    steps = [
        [span(0, 250, outputs=100), span(0, 60, slot=1)],
        [span(60, 8, slot=1), span(250, 130, outputs=80), span(0, 70, slot=2)],
        [span(380, 6), span(68, 1, slot=1)],
        [span(386, 1)],
    ]
    ours, reference = start(model, capacity), ReferenceBackend(model, capacity)
    assert ours.page_bytes == 0 and ours.snapshot_alignment == 0
    for spans in steps:
        assert errors(ours.step(spans), reference.step(spans)).max() < (
            HALF if codec == "f16" else 0.01
        )


def test_a_window_can_be_rewound_copied_and_saved(start):
    backend = start(sliding(58), CAPACITY)
    backend.step([span(0, 130, outputs=1)])
    backend.rewind(0, 8)
    expected = backend.step([span(122, 2)]).copy()
    backend.rewind(0, 2)
    backend.export_slot(0, saved := np.empty(backend.slot_bytes, np.uint8))
    backend.import_slot(1, saved)
    backend.copy_slot(1, 2)
    np.testing.assert_array_equal(backend.step([replace(span(122, 2), slot=2)]), expected)
    fresh = feed(ReferenceBackend(sliding(58), CAPACITY), [124])[-2:]
    assert errors(expected, fresh).max() < HALF
