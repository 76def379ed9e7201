"""Each weight type's kernels against numpy, on every instruction set that this CPU has.

A model may stray from float32 no further than in llama.cpp: see tests/oracles/test_accuracy.py. So
a product may err as llama.cpp's finest does, which rounds each 32 activations to int8.
"""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from pintpot.backends.cpu import CpuBackend, instruction_sets
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.core.step import EMBEDDED, SHORT_SPAN, Capacity, Span
from pintpot.core.tensor import Scales, Tensor
from pintpot.errors import ModelError
from pintpot.formats import dequantize, turboquant
from pintpot.formats.quants import FLOAT_TYPES, QUANT_TYPES, to_floats
from tests.support.levels import decode_with_levels
from tools import standin

every_type = pytest.mark.parametrize("kind", QUANT_TYPES)
every_set = pytest.mark.parametrize("isa", instruction_sets())
ROWS = 71  # no whole number of tiles
INT8_STEP = 3 / 127  # under the largest of 32 normal values


def random_matrix(kind, columns, rows=ROWS):
    if kind in ("FP8", "NVFP4"):  # with separate scales
        return RandomWeights().tensor(kind, rows, columns, gain=0.05 * columns**0.5)
    spec = standin.Tensor("w", (rows, columns), std=0.05)
    data = standin.random_data(np.random.default_rng(0), spec, standin.SINGLE[kind.lower()])
    # One byte in, so that nothing is aligned.
    shifted = np.concatenate([np.zeros(1, np.uint8), data.view(np.uint8).ravel()])[1:]
    return Tensor("w", kind, (rows, columns), shifted.reshape(rows, -1))


def run(forward, isa, tokens, embeddings=None):
    model = SimpleNamespace(forward=forward, vocab_size=ROWS, mtp=None)
    backend = CpuBackend(model, Capacity(4, 1, 256, 1, 256), 2, isa)
    pages = np.arange(4, dtype=np.int32)
    span = Span(np.asarray(tokens, np.int32), 0, pages, 0, len(tokens), embeddings=embeddings)
    return backend.step([span])


def multiply(matrix, x, isa):
    def forward(ops):
        return ops.project(ops.outputs(ops.embed(matrix)), matrix)[0]

    return run(forward, isa, [EMBEDDED] * len(x), x.astype(np.float32))


def awkward_columns(kind):
    block = 32 if kind == "FP8" else QUANT_TYPES[kind].block_weights
    return {1: 1101, 32: 35 * 32, 64: 17 * 64, 256: 5 * 256}[block]


@every_set
@every_type
def test_rows_decode_as_numpy_decodes_them(kind, isa):
    table = random_matrix(kind, awkward_columns(kind))
    found = run(lambda ops: ops.outputs(ops.embed(table)), isa, range(ROWS))
    np.testing.assert_allclose(found, to_floats(table), rtol=1e-6, atol=1e-7)


@every_set
@every_type
@pytest.mark.parametrize("tokens", [1, 3, SHORT_SPAN, 9, 77])
def test_matmuls_err_no_more_than_rounding_the_activations_must(monkeypatch, kind, isa, tokens):
    decode_with_levels(monkeypatch)
    matrix = random_matrix(kind, awkward_columns(kind))
    weights = to_floats(matrix).astype(np.float64)
    x = np.random.default_rng(1).standard_normal((tokens, matrix.shape[1]))
    exact = x @ weights.T
    if kind == "FP8" and tokens > SHORT_SPAN and isa.startswith("avx"):
        step = 0.01  # int16: weights and activations, with under half the error of int8
    else:
        step = 1e-5 if kind in (*FLOAT_TYPES, "FP8") else INT8_STEP
    deviation = step / 12**0.5 * exact.std()
    errors = multiply(matrix, x, isa) - exact
    assert errors.std() < deviation
    assert np.abs(errors).max() < 5 * deviation


@every_set
@every_type
def test_the_largest_possible_products_do_not_overflow(kind, isa):
    matrix = random_matrix(kind, 17408, rows=12)
    weights = to_floats(matrix)
    for x in (weights, -weights[:2]):  # parallel rows reach the Cauchy-Schwarz bound
        found = np.diag(multiply(matrix, x, isa))
        np.testing.assert_allclose(found, np.diag(x @ weights.T), rtol=5e-3)


@every_set
@pytest.mark.parametrize("tokens", [2, 20])
def test_zeros_and_lone_spikes_are_exact_enough(isa, tokens):
    matrix = random_matrix("Q8_0", 512)
    x = np.zeros((tokens, 512))
    x[1, 7] = 1e6
    found = multiply(matrix, x, isa)
    assert not found[0].any()
    np.testing.assert_allclose(found[1] / 1e6, dequantize(matrix.data, "Q8_0")[:, 7], atol=1e-4)


@every_set
@pytest.mark.parametrize("signs", [[1, 1], [-1, -1], [1, -1]])
def test_the_largest_codes_times_equal_activations_do_not_saturate(isa, signs):
    matrix = random_matrix("Q8_0", 512, rows=4)
    extremes = np.array([[127, 127], [-128, -128], [127, -128], [-128, 127]], np.int8)
    matrix.data.reshape(4, -1, 34)[:, :, 2:] = np.tile(extremes, 16).view(np.uint8)[:, None]
    weights, x = dequantize(matrix.data, "Q8_0"), np.tile(signs, (1, 256))
    half_a_step = np.abs(weights).sum(axis=1).max() / 127
    np.testing.assert_allclose(multiply(matrix, x, isa), x @ weights.T, atol=1.01 * half_a_step)


@every_set
@pytest.mark.parametrize("byte", [0, 255])
def test_q6_ks_extreme_codes_times_equal_activations_do_not_wrap_round(isa, byte):
    matrix = random_matrix("Q6_K", 256, rows=4)
    matrix.data[:, :192], matrix.data[:, 192:208] = byte, 1
    x = np.tile([[1, 1, 1, 1], [-1, -1, -1, -1], [1, 1, -1, 0]], (4, 64))
    np.testing.assert_allclose(multiply(matrix, x, isa), x @ to_floats(matrix).T, rtol=1e-4)


@every_set
@pytest.mark.parametrize("kind", ["TQ3_1S", "TQ4_1S"])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_centroids_times_equal_rotated_activations_do_not_saturate(isa, kind, sign):
    matrix = random_matrix(kind, 256, rows=4)
    matrix.data.reshape(4, 8, -1)[:, :, 4:] = 255
    x = sign * np.tile(turboquant.rotation().sum(axis=0), (1, 8))  # all ones, once rotated
    np.testing.assert_allclose(multiply(matrix, x, isa), x @ to_floats(matrix).T, rtol=0.01)


@every_set
@pytest.mark.parametrize("kind", ["Q8_0", "Q5_1", "MXFP4", "TQ3_1S", "TQ4_1S", "FP8"])
@pytest.mark.parametrize("columns", [32, 224, 256, 288])
def test_rows_of_small_blocks_may_be_any_length(monkeypatch, kind, isa, columns):
    decode_with_levels(monkeypatch)
    matrix = random_matrix(kind, columns)
    x = np.random.default_rng(4).standard_normal((5, columns))
    exact = x @ to_floats(matrix).T
    assert (multiply(matrix, x, isa) - exact).std() < INT8_STEP / 12**0.5 * exact.std()


@every_set
@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize(
    ("kind", "block"),
    [("FP8", (1, 320)), ("FP8", (7, 96)), ("FP8", (ROWS, 320)), ("Q5_1", (ROWS, 320))],
)
def test_separate_scales_apply_to_their_own_rows_and_columns(isa, tokens, kind, block):
    grid = -(-ROWS // block[0]), -(-320 // block[1])
    values = np.random.default_rng(5).uniform(1, 3, grid).astype(np.float32)
    matrix = replace(random_matrix(kind, 320), scales=Scales(values, *block))
    weights = dequantize(matrix.data, kind) * np.kron(values, np.ones(block))[:ROWS, :320]
    np.testing.assert_allclose(to_floats(matrix), weights, rtol=1e-6)
    np.testing.assert_array_equal(to_floats(matrix.rows(10, 40)), to_floats(matrix, slice(10, 40)))
    x = np.random.default_rng(4).standard_normal((tokens, 320))
    exact = x @ weights.T
    assert (multiply(matrix, x, isa) - exact).std() < INT8_STEP / 12**0.5 * exact.std()


@pytest.mark.parametrize(
    ("kind", "grid", "block"),
    [("FP8", (1, 3), (128, 64)), ("FP8", (1, 16), (128, 16)), ("NVFP4", (1, 2), (ROWS, 128))],
)
def test_scales_that_do_not_fit_are_refused(kind, grid, block):
    matrix = replace(random_matrix(kind, 256), scales=Scales(np.ones(grid, np.float32), *block))
    with pytest.raises(ModelError, match="scales"):
        multiply(matrix, np.zeros((1, 256)), instruction_sets()[0])


@every_set
def test_an_outlier_does_not_drown_the_other_activations(isa):
    """The worst case: the outlier meets weights of zero, so all that counts is the rest."""
    matrix = random_matrix("Q8_0", 2048)
    matrix.data[:, 2] = 0
    x = np.random.default_rng(3).standard_normal((20, 2048))
    x[:, 0] = 1000
    exact = x @ dequantize(matrix.data, "Q8_0").T
    # Plain int8 would lose its 31 neighbours, sqrt(31 / 2048) = 0.12. int16 steps by 1000 / 32000.
    assert (multiply(matrix, x, isa) - exact).std() < 0.012 * exact.std()


@every_set
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_0", "Q3_K", "Q6_K", "IQ3_S"])
@pytest.mark.parametrize("rows", [1, 15, 16, 17, 47, 515])
def test_a_row_gives_the_same_bits_wherever_it_lies(kind, isa, rows):
    matrix = random_matrix(kind, 512, rows=520)
    x = np.random.default_rng(6).standard_normal((20, 512))
    x[::2, 300] = 50  # these get a residual
    for tokens in (x[:3], x):
        found = multiply(matrix.rows(3, 3 + rows), tokens, isa)
        np.testing.assert_array_equal(found, multiply(matrix, tokens, isa)[:, 3 : 3 + rows])


@every_set
def test_the_extremes_of_q3_k_fit_a_byte(isa):
    matrix = random_matrix("Q3_K", 256, rows=4)
    matrix.data[:, :96] = np.uint8([0, 0, 255, 255])[:, None]  # codes of -4 or 3
    matrix.data[:, 96:108] = np.uint8([0, 255, 0, 255])[:, None]  # scales of -32 or 31
    for x in (np.ones((1, 256)), np.ones((9, 256))):
        np.testing.assert_allclose(multiply(matrix, x, isa), x @ to_floats(matrix).T, rtol=0.01)


@every_set
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize("kind", ["Q8_0", "Q5_1", "TQ4_1S"])
def test_one_nan_among_the_activations_reaches_the_results(isa, tokens, kind):
    x = np.ones((tokens, 512))
    x[:, 100] = np.nan
    assert np.isnan(multiply(random_matrix(kind, 512), x, isa)).all()


@every_set
@every_type
def test_a_token_gives_the_same_bits_in_any_tile(kind, isa):
    matrix = random_matrix(kind, awkward_columns(kind))
    x = np.random.default_rng(2).standard_normal((70, matrix.shape[1]))
    alone = np.concatenate([multiply(matrix, row[None], isa) for row in x[:7]])
    np.testing.assert_array_equal(multiply(matrix, x[:7], isa), alone)
    np.testing.assert_array_equal(multiply(matrix, x, isa)[5:16], multiply(matrix, x[5:16], isa))


@every_set
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q3_K"])
@pytest.mark.parametrize("columns", [256, 2304, 5120])
def test_a_tokens_bits_depend_on_neither_its_neighbours_nor_their_number(kind, isa, columns):
    """The GEMM picks its inner loop by the number of tokens and by their peaks."""
    matrix = random_matrix(kind, columns, rows=135)
    random = np.random.default_rng(5)
    x = random.standard_normal((131, columns))
    x[::5, 3] = 1e4  # adding a weight to this would leave int16
    x[2::10, 11] = -0.59 * columns**0.5  # and this, only just not
    together = multiply(matrix, x, isa)
    for order in (np.arange(1, 131, 10), np.arange(0, 131, 5), random.permutation(131)[:70]):
        np.testing.assert_array_equal(multiply(matrix, x[order], isa), together[order])
    exact = x @ to_floats(matrix).T
    assert (np.abs(together - exact).max(1) < 0.03 * np.abs(exact).max(1)).all()
