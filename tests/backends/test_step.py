"""The contract of `step.Backend`, on the reference and on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

from pintpot import _native
from pintpot.backends import create_backend, measure
from pintpot.backends.cpu import CpuBackend, instruction_sets
from pintpot.core.step import EMBEDDED, PAGE_TOKENS, SHORT_SPAN, Capacity, Span
from pintpot.formats import dequantize
from pintpot.loader import load_model, open_checkpoint
from tests.support.f16_rounding import with_and_without_f16

PLAIN_CODECS = ("f16", "q8_0")
CAPACITY = Capacity(pages=128, slots=4, step_tokens=256, step_spans=3, step_outputs=256)
TOKENS = np.random.default_rng(0).integers(0, 700, 2600, dtype=np.int32)
TABLES = np.random.default_rng(1).permutation(126).astype(np.int32).reshape(3, 42)
every_device = pytest.mark.parametrize("device", ["reference", "cpu"])
every_set = pytest.mark.parametrize("isa", instruction_sets())


@pytest.fixture
def model(standin):
    return lambda size="tiny", mix="f32": load_model(open_checkpoint(standin(size, mix)))


def span(start, count, slot=0, outputs=None, shift=0):
    tokens = TOKENS[start + shift : start + shift + count]
    return Span(tokens, start, TABLES[slot], slot, count if outputs is None else outputs)


def feed(backend, chunks, start=0, slot=0):
    starts = start + np.cumsum([0, *chunks[:-1]])
    steps = [span(int(at), count, slot) for at, count in zip(starts, chunks, strict=True)]
    return np.concatenate([backend.step([each]).copy() for each in steps])


def typical_error(found, expected):
    return np.median(np.abs(found - expected).max(axis=1))


def test_python_and_native_code_agree_on_their_constants():
    assert (_native.PAGE_TOKENS, _native.SHORT_SPAN) == (PAGE_TOKENS, SHORT_SPAN)


@every_set
@pytest.mark.parametrize("size", ["tiny", "tiny-dense", "tiny-llama"])
def test_the_cpu_matches_the_reference(model, size, isa):
    chunks = [1, 60, 5, 70, 8, 9, 1, 1]
    expected = feed(create_backend(model(size), CAPACITY, "reference", 1), chunks)
    found = feed(CpuBackend(model(size), CAPACITY, 2, isa), chunks)
    # Logits spread by 3. All that differs is which keys and values round up to the next half.
    assert np.abs(found - expected).max() < 0.01


@every_set
@pytest.mark.parametrize("key_codec", PLAIN_CODECS)
@pytest.mark.parametrize("value_codec", PLAIN_CODECS)
def test_deep_attention_matches_the_reference_in_each_codec(model, isa, key_codec, value_codec):
    """One layer, so that both round the same keys. Past 2,048 tokens a split gets a second run."""
    shallow = model("tiny-llama")
    shallow.layers, shallow.mixers = shallow.layers[:1], shallow.mixers[:1]
    capacity = replace(CAPACITY, key_codec=key_codec, value_codec=value_codec)
    chunks = [250] * 9 + [50, 8, 1]
    expected = feed(create_backend(shallow, capacity, "reference", 1), chunks)
    found = feed(CpuBackend(shallow, capacity, 2, isa), chunks)
    products = 0
    if "f16" in (key_codec, value_codec):  # which prefill rounds once more
        products = typical_error(
            *with_and_without_f16(shallow, capacity, lambda x: feed(x, chunks))
        )
    assert typical_error(found[:-9], expected[:-9]) < max(2e-4, products)
    assert typical_error(found[-9:], expected[-9:]) < 2e-4


@every_set
@pytest.mark.parametrize("codec", PLAIN_CODECS)
def test_a_short_span_gives_the_same_bits_whatever_shares_its_step(model, isa, codec):
    capacity = replace(CAPACITY, key_codec=codec, value_codec=codec)
    quantised = model(mix="every")
    alone = feed(CpuBackend(quantised, capacity, 1, isa), [124] + [1] * 8)[124:]

    backend = CpuBackend(quantised, capacity, 3, isa)
    feed(backend, [124])
    batch = [span(0, 40, slot=1, shift=9), span(124, 8), span(0, 3, slot=2, shift=99)]
    np.testing.assert_array_equal(backend.step(batch)[40:48], alone)


def test_a_chunk_gives_the_same_bits_whatever_shares_its_step(model):
    alone = feed(CpuBackend(model(mix="every"), CAPACITY, 1), [200])
    batch = [span(0, 2, slot=1, shift=9), span(0, 200), span(0, 30, slot=2, shift=99)]
    found = CpuBackend(model(mix="every"), CAPACITY, 5).step(batch)
    np.testing.assert_array_equal(found[2:202], alone)


@every_device
def test_logits_come_in_the_order_of_the_spans(model, device):
    backend = create_backend(model(), CAPACITY, device, 2)
    spans = [span(0, 20, 0, 12), span(0, 30, 1, 0, shift=5), span(0, 2, 2, 1, shift=50)]
    expected = np.concatenate([backend.step([each]).copy() for each in spans])
    assert expected.shape == (13, backend.vocab_size)
    np.testing.assert_array_equal(backend.step(spans), expected)


@every_device
@pytest.mark.parametrize(("last", "back"), [(1, 1), (5, 2), (8, 8), (30, 3), (30, 8)])
def test_rewinding_forgets_tokens(model, device, last, back):
    backend = create_backend(model(), CAPACITY, device, 2)
    keep = 60 + last - back
    expected = feed(backend, [keep, 4, 1])[keep:]
    feed(backend, [60])
    drafted = TOKENS[60 : 60 + last].copy()
    drafted[last - back :] = 3
    backend.step([replace(span(60, last), tokens=drafted)])
    backend.rewind(0, back - 1)
    backend.rewind(0, 1)
    np.testing.assert_allclose(feed(backend, [4, 1], keep), expected, atol=0.01)


def test_rejected_drafts_leave_no_trace_in_the_bits(model):
    backend = CpuBackend(model(mix="every"), CAPACITY, 2)
    expected = feed(backend, [120] + [1] * 20)[120:]
    feed(backend, [120])
    at = 120
    for drafted, accepted in ((8, 3), (4, 4), (8, 1), (5, 4), (8, 8)):
        tokens = TOKENS[at : at + drafted].copy()
        tokens[accepted:] = 3
        found = backend.step([replace(span(at, drafted), tokens=tokens)])[:accepted]
        np.testing.assert_array_equal(found, expected[at - 120 :][:accepted])
        backend.rewind(0, drafted - accepted)
        at += accepted


@every_device
def test_rewinding_stops_at_the_journals_start(model, device):
    backend = create_backend(model(), CAPACITY, device, 2)
    for count, too_far in ((30, SHORT_SPAN + 1), (3, 4), (3, -1)):
        feed(backend, [count])
        with pytest.raises(ValueError, match="rewound"):
            backend.rewind(0, too_far)


@every_device
def test_a_snapshot_carries_on_as_the_original_does(model, device):
    backend = create_backend(model(), CAPACITY, device, 2)
    feed(backend, [70])
    backend.copy_slot(0, 1)
    for source, target in zip(TABLES[0, :2], TABLES[1, :2], strict=True):
        backend.copy_page(int(source), int(target))
    for slot in (0, 1):
        backend.rewind(slot, 2)
    np.testing.assert_array_equal(feed(backend, [12, 1], 68), feed(backend, [12, 1], 68, slot=1))


@every_device
def test_embeddings_stand_in_for_tokens(model, device):
    loaded = model()
    backend = create_backend(loaded, CAPACITY, device, 2)
    expected = feed(backend, [20])
    tokens = TOKENS[:20].copy()
    embeddings = dequantize(loaded.embedding.data[tokens[3:11]], loaded.embedding.type)
    tokens[3:11] = EMBEDDED
    found = backend.step([replace(span(0, 20), tokens=tokens, embeddings=embeddings)])
    np.testing.assert_array_equal(found, expected)


def ints(*values):
    return np.array(values, np.int32)


BAD_STEPS = {
    "no spans": [],
    "too many spans": [replace(span(0, 1), slot=slot) for slot in range(4)],
    "too many tokens": [span(0, 257, outputs=0)],
    "an empty span": [span(0, 0)],
    "more outputs than tokens": [span(0, 2, outputs=3)],
    "an id past the vocabulary": [replace(span(0, 1), tokens=ints(1024))],
    "a negative id": [replace(span(0, 1), tokens=ints(-2))],
    "no embedding": [replace(span(0, 1), tokens=ints(EMBEDDED))],
    "too few pages": [replace(span(60, 5), pages=ints(0))],
    "a negative start": [replace(span(0, 1), start=-1)],
    "a page past the pool": [replace(span(0, 1), pages=ints(128))],
    "a slot past the pool": [replace(span(0, 1), slot=4)],
    "a shared slot": [span(0, 1), span(0, 1)],
    "too few positions": [replace(span(0, 2), positions=ints([0, 0, 0]))],
}


@every_device
@pytest.mark.parametrize("case", BAD_STEPS)
def test_a_bad_step_is_refused(model, device, case):
    with pytest.raises(ValueError, match="invalid step"):
        create_backend(model(), CAPACITY, device, 1).step(BAD_STEPS[case])


@every_device
def test_snapshots_inside_a_span_are_refused_where_they_have_no_alignment(model, device):
    backend = create_backend(model(), CAPACITY, device, 1)
    assert backend.snapshot_alignment == 0
    with pytest.raises(ValueError, match="snapshots"):
        backend.step([replace(span(0, 100), snapshots=((64, 1),))])


def test_scratch_space_does_not_grow_with_depth(model):
    shallow = measure(model(), CAPACITY, "cpu", 2)
    assert measure(model(), replace(CAPACITY, pages=4096), "cpu", 2) == shallow
    assert shallow.page_bytes == 2 * PAGE_TOKENS * 2 * 256 * 2 * 2  # 2 layers of 2 heads, in f16


def test_logits_outlive_their_back_end(model):
    backend = CpuBackend(model(), CAPACITY, 2)
    logits = backend.step([span(0, 2)])
    expected = logits.copy()
    backend.close()
    del backend
    np.testing.assert_array_equal(logits, expected)
