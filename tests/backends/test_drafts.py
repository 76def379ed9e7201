"""The MTP layer's part of `step.Backend`, on the reference and on the CPU."""

from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends import create_backend, measure
from pintpot.core.step import MTP_FORMAT, SHORT_SPAN
from pintpot.loader import load_model, open_checkpoint
from tests.backends.test_step import CAPACITY, TABLES, every_device, feed, span


@pytest.fixture
def start(standin):
    """By default, of one DeltaNet layer and one attention layer."""

    def create(device, size="tiny", mix="f32", mtp=True, layers=slice(2, 4), **capacity):
        model = load_model(open_checkpoint(standin(size, mix, mtp=True)), mtp=mtp)
        model.layers, model.mixers = model.layers[layers], model.mixers[layers]
        return create_backend(model, replace(CAPACITY, **capacity), device, 2)

    return create


def draft(backend, start, slot=0, count=3, **options):
    return backend.draft([span(start, 1, slot)], [count], **options)[0]


def assert_same(found, expected, within=0.0):
    assert found.tokens.tolist() == expected.tokens.tolist()
    np.testing.assert_allclose(found.probabilities, expected.probabilities, rtol=within)


def exported(backend, page, slot):
    parts = np.empty(backend.page_bytes, np.uint8), np.empty(backend.slot_bytes, np.uint8)
    backend.export_page(int(page), parts[0])
    backend.export_slot(slot, parts[1])
    return parts


@pytest.mark.parametrize(("device", "mix"), [("reference", "f32"), ("cpu", "every")])
def test_the_layer_and_its_drafts_change_no_bit_of_the_logits(start, device, mix):
    plain, drafting = start(device, mix=mix, mtp=False), start(device, mix=mix)
    for spans in (
        [span(0, 70, 0, 1), span(0, 3, 1), span(0, 20, 2, 0)],
        [span(70, 4), span(3, 1, 1)],
        [span(74, 5, 0, 2), replace(span(4, 2, 1), as_long=True), span(20, 12, 2)],
    ):
        logits = drafting.step(spans)
        ends = [span(each.start + len(each.tokens), 1, each.slot) for each in spans]
        drafting.draft(ends, [3] * len(ends), full_vocab=len(spans) == 2)
        np.testing.assert_array_equal(logits, plain.step(spans))


@pytest.mark.parametrize("size", ["tiny", "tiny-dense"])
@pytest.mark.parametrize("layers", [slice(2, 4), slice(3, 4)], ids=["hybrid", "attention only"])
@every_device
def test_rejected_drafts_leave_no_trace(start, device, size, layers):
    """Across a page's edge, and as far back as a slot can go."""
    backend, clean = (start(each, size, layers=layers) for each in (device, "reference"))
    feed(clean, [62])
    backend.step([span(0, 60, outputs=0)])
    for at, count, kept in ((60, 4, 1), (61, SHORT_SPAN, 0), (61, 9, 1)):
        draft(backend, at, count=6)
        wrong = span(at, count, shift=100)
        wrong = replace(wrong, tokens=np.r_[span(at, kept).tokens, wrong.tokens[kept:]])
        backend.step([wrong])
        backend.rewind(0, count - kept)
    with pytest.raises(ValueError, match="rewound"):
        backend.rewind(0, 1)
    assert_same(draft(backend, 62, count=5), draft(clean, 62, count=5), within=0.01)


def test_on_the_cpu_a_draft_does_not_depend_on_what_shares_its_steps_or_its_call(start):
    """Ten spans are more than one pass takes."""
    alone, together = (start("cpu", mix="every", slots=10, step_spans=10) for _ in range(2))
    pages, counts = np.arange(10, dtype=np.int32)[:, None], [3, 1, 0, 4, 2, 2, 3, 1, 4, 2]
    prompts = [replace(span(0, 4 + i, shift=9 * i), slot=i, pages=pages[i]) for i in range(10)]
    nexts = [replace(each, tokens=each.tokens[:1], start=len(each.tokens)) for each in prompts]
    together.step(prompts)
    found = together.draft(nexts, counts)
    assert [len(each.tokens) for each in found] == counts
    for prompt, then, count, shared in zip(prompts, nexts, counts, found, strict=True):
        alone.step([prompt])
        assert_same(shared, alone.draft([then], [count])[0])


def test_a_page_depends_only_on_the_tokens_up_to_its_end(start):
    backend, other = start("cpu"), replace(span(0, 80, 1), tokens=span(0, 80).tokens.copy())
    other.tokens[64:] = 5
    backend.step([span(0, 80), other])
    first, second = (exported(backend, TABLES[slot, 0], slot)[0] for slot in (0, 1))
    np.testing.assert_array_equal(first, second)


@every_device
def test_copied_and_exported_state_drafts_as_the_original(start, device):
    backend, other = start(device), start(device, slots=3)
    feed(backend, [30])
    backend.copy_slot(0, 1)
    backend.copy_page(int(TABLES[0, 0]), int(TABLES[1, 0]))
    page, slot = exported(backend, TABLES[1, 0], 1)
    other.import_page(int(TABLES[2, 0]), page)
    other.import_slot(2, slot)
    backend.rewind(0, 2)
    other.rewind(2, 2)
    assert_same(draft(other, 28, 2), draft(backend, 28))


@every_device
def test_state_saved_without_the_layer_is_the_start_of_state_with_it(start, device):
    plain, drafting, padded = start(device, mtp=False), start(device), start(device)
    assert drafting.state_format == plain.state_format + MTP_FORMAT == f"{device}-1+mtp-1"
    for backend in (plain, drafting):
        feed(backend, [30])
    page, slot = exported(plain, TABLES[0, 0], 0)
    for short, long in zip((page, slot), exported(drafting, TABLES[0, 0], 0), strict=True):
        np.testing.assert_array_equal(long[: short.size], short)
    padded.import_page(int(TABLES[0, 0]), np.pad(page, (0, padded.page_bytes - page.size)))
    padded.import_slot(0, np.pad(slot, (0, padded.slot_bytes - slot.size)))
    for backend in (plain, padded):
        backend.rewind(0, 3)
    assert (draft(padded, 27).probabilities > 0).all()
    np.testing.assert_array_equal(feed(padded, [4], 27), feed(plain, [4], 27))


def test_the_cut_vocabulary_has_the_special_tokens_and_a_wide_draft_has_the_rest(start):
    backend = start("cpu")
    assert backend.rare_tokens == range(256, 704)
    feed(backend, [20])
    cut, full_vocab = (
        draft(backend, 20, count=30, full_vocab=full_vocab).tokens for full_vocab in (False, True)
    )
    assert set(np.digitize(cut, [256, 704])) == {0, 2}
    assert set(np.digitize(full_vocab, [256, 704])) == {0, 1, 2}


def test_a_draft_ends_once_it_is_too_unlikely(start):
    backend = start("cpu")
    feed(backend, [20])
    whole = draft(backend, 20, count=6)
    cut = draft(backend, 20, count=6, floor=1.01 * whole.probabilities[:3].prod())
    assert cut.tokens.tolist() == whole.tokens[:3].tolist()


@every_device
def test_bad_drafts_are_refused(start, device):
    backend, good = start(device), span(20, 1)
    feed(backend, [20])
    for bad in (
        span(20, 2),
        span(0, 1),
        replace(good, start=62, pages=TABLES[0, :1]),
        replace(good, slot=4),
        replace(good, pages=np.array([128], np.int32)),
        replace(good, tokens=np.array([1024], np.int32)),
    ):
        with pytest.raises(ValueError, match=r"invalid|no such"):
            backend.draft([bad], [3])
    with pytest.raises(ValueError, match="no MTP layer"):
        draft(start(device, mtp=False), 20)


def test_the_layer_costs_one_layer_of_pages_and_little_else(standin):
    checkpoint = open_checkpoint(standin("full", sparse=True, mtp=True))
    plain, drafting = load_model(checkpoint), load_model(checkpoint, mtp=True)
    before, after = (measure(model, CAPACITY, "cpu", 2) for model in (plain, drafting))
    assert after.page_bytes == before.page_bytes * 11 // 10
    assert after.slot_bytes == before.slot_bytes + (SHORT_SPAN + 1) * 2048 * 4
    assert 1 < drafting.decode_bytes / plain.decode_bytes < 1.005
    assert drafting.mtp.rare == range(62_080, 248_000)
