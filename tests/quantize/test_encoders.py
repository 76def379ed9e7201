"""The native encoders, read back by the gguf package's decoders."""

import numpy as np
import pytest

from pintpot import _native
from pintpot.formats import dequantize
from pintpot.quantize.encode import TYPES, BadWeightError, encode

BLOCK_TYPES = _native.encoded_types()
# Relative squared error, on `gaussian()`, of llama.cpp's encoders (b9222).
THEIR_ERRORS = {
    "Q8_0": 2.862e-05,
    "Q6_K": 3.115e-04,
    "Q5_1": 1.429e-03,
    "Q5_0": 1.836e-03,
    "Q5_K": 1.289e-03,
    "Q4_K": 5.074e-03,
    "IQ4_NL": 5.773e-03,
    "IQ4_XS": 5.869e-03,
    "Q3_K": 2.256e-02,
}


def gaussian(rows=37, columns=768):
    return np.random.default_rng(0).standard_normal((rows, columns), np.float32) * 0.02


def error(rows, kind, importance=None, judged_by=1):
    misses = dequantize(encode(rows, kind, importance), kind) - rows
    return (misses**2 * judged_by).sum() / (rows**2 * judged_by).sum()


@pytest.mark.parametrize("kind", THEIR_ERRORS)
def test_no_more_error_than_llama_cpp(kind):
    assert error(gaussian(), kind) <= THEIR_ERRORS[kind]


def test_tq4_1s_reproduces_the_published_vectors(shared_dir):
    vectors = np.load(shared_dir / "data" / "turboquant" / "tq_vectors.npz")
    for rows, packed in zip(vectors["weight_input"], vectors["tq4_1s_packed"], strict=True):
        np.testing.assert_array_equal(encode(rows, "TQ4_1S"), packed)


def test_tq4_1s_has_its_formats_error():
    assert error(gaussian(), "TQ4_1S") == pytest.approx(5.27e-3, rel=0.03)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_bytes_depend_on_neither_the_cpu_nor_the_other_rows(kind):
    rows, importance = gaussian(19, 256) ** 3 * 500, np.linspace(0.1, 9, 256, dtype=np.float32)
    alone = np.concatenate([encode(row[None], kind, importance) for row in rows])
    for instruction_set in _native.instruction_sets():
        out = np.empty_like(alone)
        assert _native.encode(instruction_set, kind, rows, importance, out)
        np.testing.assert_array_equal(out, alone)


@pytest.mark.parametrize("kind", sorted(set(BLOCK_TYPES) - {"Q8_0", "TQ4_1S"}))
def test_importance_moves_error_to_where_it_is_cheap(kind):
    rows, importance = gaussian(), np.where(np.arange(768) % 11, 1, 100).astype(np.float32)
    assert error(rows, kind, importance, importance) < 0.8 * error(rows, kind, None, importance)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_odd_blocks(kind):
    noise, spike = gaussian(1, 256)[0], np.eye(256, dtype=np.float32)[77]
    level = np.ones(256, np.float32)
    for row in (level, -level, spike, -spike, noise + 1, noise - 1, -abs(noise), noise * 1e5):
        assert error(row[None], kind) < 0.06
    for row in (0 * noise, noise * 1e-12, noise * 1e-38):
        assert np.abs(dequantize(encode(row[None], kind), kind)).max() < 1e-10


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_bad_weights_are_refused(kind, bad):
    rows = gaussian(5, 256)
    rows[4, 200] = bad
    with pytest.raises(BadWeightError):
        encode(rows, kind)


def test_bf16_rounds_to_the_nearest_and_ties_to_even():
    rows = 1 + np.array([[0.4, 0.5, 0.6, 1.5]], np.float32) / 128
    assert ((dequantize(encode(rows, "BF16"), "BF16") - 1) * 128).tolist() == [[0, 0, 1, 2]]


@pytest.mark.parametrize(("columns", "costs", "size"), [(48, 48, 34), (32, 31, 34), (32, 32, 33)])
def test_native_code_checks_its_shapes(columns, costs, size):
    importance, out = np.ones(costs, np.float32), np.empty(size, np.uint8)
    with pytest.raises(ValueError, match="the "):
        _native.encode("portable", "Q8_0", gaussian(1, columns), importance, out)
