"""The KV codecs: what the reference's rounding costs, and that the CPU rounds just so."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from pintpot.backends import create_backend, measure
from pintpot.backends.cpu import CpuBackend, instruction_sets
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.backends.reference import ReferenceBackend
from pintpot.backends.reference.codecs import round_trip
from pintpot.core.kv_codecs import CODECS
from pintpot.core.step import PAGE_TOKENS, Span
from pintpot.errors import ModelError
from tests.backends.gpu.steps import CAPACITY, TABLES, TOKENS, errors, feed, span
from tests.support.f16_rounding import with_and_without_f16

every_codec = pytest.mark.parametrize("codec", CODECS)
every_set = pytest.mark.parametrize("isa", instruction_sets())

# Bits for a value, and the squared error on Gaussian values, of the codecs as first published.
PUBLISHED = {
    "fp8": (8, 7.05e-4),
    "q8_0": (8.5, 2.87e-5),
    "q5_0": (5.5, 1.82e-3),
    "q4_0": (4.5, 7.40e-3),
    "had_q8_0": (8.5, 2.85e-5),
    "had_q5_0": (5.5, 1.82e-3),
    "had_q4_0": (4.5, 7.36e-3),
    "turbo8": (8.125, 4.14e-5),
    "turbo4": (4.125, 9.15e-3),
    "turbo3": (3.125, 3.38e-2),
    "turbo2": (2.125, 1.19e-1),
}


def layer(size, heads=4, kv_heads=2):
    make = RandomWeights()
    return make.model(make.attention(heads, kv_heads, size, True))


def with_codecs(keys, values=None):
    return replace(CAPACITY, key_codec=keys, value_codec=values or keys)


def squared_error(heads, codec):
    return np.square(round_trip(heads, codec) - heads).sum() / np.square(heads).sum()


def gaussian(size):
    return np.random.default_rng(0).standard_normal((2**17 // size, size), np.float32)


def expect_the_same_rounding(found, expected, capacity, products=0):
    """Rounding in any other way would cost the codecs' whole error. A few values on the edge of a
    level do go to the other side. `products` are the errors that the arithmetic may add."""
    whole = (CODECS[capacity.key_codec].error + CODECS[capacity.value_codec].error) ** 0.5
    assert errors(found, expected).max() < whole / 2 + np.max(products)
    assert np.median(errors(found, expected)) < whole / 8 + np.median(products)


def compare(model, capacity, counts, isa=None, ordinary=None):
    """`ordinary` is a like model to take float16's cost from, if this one's values saturate."""
    found, products = feed(CpuBackend(model, capacity, 2, isa), counts), 0
    if "f16" in (capacity.key_codec, capacity.value_codec):  # which prefill rounds once more
        products = errors(
            *with_and_without_f16(ordinary or model, capacity, lambda each: feed(each, counts))
        )
    expected = feed(ReferenceBackend(model, capacity), counts)
    expect_the_same_rounding(found, expected, capacity, products)


@pytest.mark.parametrize("size", [64, 128, 256])
@pytest.mark.parametrize("codec", PUBLISHED)
def test_a_codec_has_its_published_size_and_error(codec, size):
    bits, error = PUBLISHED[codec]
    page_bytes = measure(layer(size), with_codecs(codec), "cpu", 1).page_bytes
    assert page_bytes == 2 * 2 * PAGE_TOKENS * size * bits / 8
    assert CODECS[codec].head_bytes(size) == size * bits / 8
    # The largest of 64 values is less than the largest of 128, so turbo8 does better there.
    assert 0.92 * error < squared_error(gaussian(size), codec) < 1.05 * error


@pytest.mark.parametrize("codec", [name for name in CODECS if CODECS[name].rotated])
def test_a_rotated_codec_tolerates_outliers_offsets_and_scale(codec):
    heads = gaussian(64)
    outliers = heads * np.where(np.arange(64) % 31, 1, 20).astype(np.float32)
    for awkward in (outliers, heads + 3, heads * 1e-3, heads * 1e3):
        assert squared_error(awkward, codec) < 2 * CODECS[codec].error


def test_float_codecs_round_as_pytorch_does():
    torch = pytest.importorskip("torch")
    values = (gaussian(64) * np.logspace(-9, 2, 64, dtype=np.float32)).clip(-448, 448)
    for codec, kind in {"f16": "float16", "bf16": "bfloat16", "fp8": "float8_e4m3fn"}.items():
        expected = torch.from_numpy(values).to(getattr(torch, kind)).float().numpy()
        np.testing.assert_array_equal(round_trip(values, codec), expected)


@every_codec
def test_every_pair_matches_the_reference(codec):
    model = layer(64)
    for values in CODECS:
        compare(model, with_codecs(codec, values), [62, 5, 1])


@every_set
@every_codec
@pytest.mark.parametrize("size", [96, 192, 256])
def test_each_head_size_matches_the_reference_or_is_refused(codec, size, isa):
    model, capacity = layer(size, 3, 1), with_codecs(codec)
    if CODECS[codec].fits(size):
        compare(model, capacity, [1, 70, 55, 8, 1], isa)
        return
    for device, error in (("reference", ValueError), ("cpu", ModelError)):
        with pytest.raises(error, match=r"multiple of 64 wide.*use q8_0"):
            create_backend(model, capacity, device, 1)


@every_codec
@pytest.mark.parametrize("gain", [0, 1e-3, 1e7])
def test_values_of_any_size_are_kept_or_saturate(codec, gain):
    model = layer(64)
    model.inputs = [*model.inputs[:2], RandomWeights().tensor("F32", 128, 256, gain=gain)]
    compare(model, with_codecs(codec), [20, 1], ordinary=layer(64))


@every_set
@every_codec
def test_bits_depend_on_neither_threads_nor_batch_nor_stale_bytes(codec, isa):
    model, capacity = layer(64, 8, 2), with_codecs(codec)
    alone = feed(CpuBackend(model, capacity, 1, isa), [124] + [1] * 8)

    backend = CpuBackend(model, capacity, 5, isa)
    for page in TABLES[0, :3]:
        backend.import_page(int(page), np.full(backend.page_bytes, 255, np.uint8))
    np.testing.assert_array_equal(feed(backend, [21, 103]), alone[:124])
    batch = [span(0, 40, slot=1), span(124, 8), span(0, 3, slot=2)]
    np.testing.assert_array_equal(backend.step(batch)[40:48], alone[124:])


@pytest.mark.parametrize("pair", [("turbo8", "turbo4"), ("had_q5_0", "fp8")])
def test_a_deep_cache_matches_the_reference(pair):
    """Past 2,048 tokens a KV split gets a second run of pages."""
    model, capacity = layer(64, 2, 1), with_codecs(*pair)
    starts = [*range(0, 2400, 300), 2400, 2408, 2409]
    pages = TABLES.ravel()

    def logits(backend):
        steps = pairwise(starts)
        return np.concatenate(
            [backend.step([Span(TOKENS[a:b], a, pages, 0, min(b - a, 8))]).copy() for a, b in steps]
        )

    found = logits(CpuBackend(model, capacity, 2))
    expect_the_same_rounding(found, logits(ReferenceBackend(model, capacity)), capacity)


@every_codec
def test_saved_pages_carry_on_in_another_instruction_set(codec):
    model, capacity = layer(128), with_codecs(codec)
    source, target = (CpuBackend(model, capacity, 1, instruction_sets()[at]) for at in (0, -1))
    feed(source, [70])
    saved = np.empty(source.page_bytes, np.uint8)
    for page in TABLES[0, :2].tolist():
        source.export_page(page, saved)
        target.import_page(page, saved)
    expect_the_same_rounding(feed(target, [3], 70), feed(source, [3], 70), capacity)


@pytest.mark.parametrize("codec", ["f16", "q8_0"])
def test_saved_pages_keep_the_layout_of_cpu_1(codec):
    model, capacity = layer(64, 1, 1), with_codecs(codec)
    backend, reference = CpuBackend(model, capacity, 1), ReferenceBackend(model, capacity)
    for each in (backend, reference):
        feed(each, [PAGE_TOKENS])
    page, saved = int(TABLES[0, 0]), np.empty(backend.page_bytes, np.uint8)
    backend.export_page(page, saved)
    floats = np.empty(reference.page_bytes, np.uint8)
    reference.export_page(page, floats)

    expected = floats.view(np.float32).reshape(2, PAGE_TOKENS, 64)
    for side, block in enumerate(np.split(saved, 2)):
        elements = block.view(np.float16) if codec == "f16" else block[:4096].view(np.int8)
        matrix = elements.reshape(4, 64, 16).swapaxes(0, 1).reshape(64, 64).astype(np.float32)
        heads = matrix if side else matrix.T
        if codec == "q8_0":
            heads = heads * block[4096:].view(np.float16).reshape(2, 64).T.repeat(32, axis=1)
        np.testing.assert_allclose(heads, expected[side], atol=0.05)


def test_a_scaled_rope_is_exact_at_a_million_tokens():
    plain = layer(64)
    rope = replace(plain.mixer.rope, magnitude=1.14)
    model = replace(plain, mixer=replace(plain.mixer, rope=rope))
    near = np.random.default_rng(0).integers(0, 500, (30, 3), dtype=np.int32)
    # Only the distances between positions matter, so small angles say what large ones should give.
    expected = ReferenceBackend(model, CAPACITY).step([span(0, 30, positions=near)])
    far = [span(0, 30, positions=near + 1_009_500)]
    for device in ("reference", "cpu"):
        assert errors(create_backend(model, CAPACITY, device, 1).step(far), expected).max() < 1e-3
    assert errors(CpuBackend(plain, CAPACITY, 1).step(far), expected).max() > 0.02
