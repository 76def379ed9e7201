"""The GEMM picks its inner loop by the number of tokens and by their peaks. All give equal bits."""

import numpy as np
import pytest

from pintpot.formats.quants import to_floats
from tests.backends.cpu.test_products import every_set, multiply, random_matrix


@every_set
@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "Q3_K"])
@pytest.mark.parametrize("columns", [256, 2304, 5120])
def test_a_tokens_bits_depend_on_neither_its_neighbours_nor_their_number(kind, isa, columns):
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
