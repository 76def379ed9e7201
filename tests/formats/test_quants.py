import gguf
import numpy as np
import pytest

from pintpot.formats import dequantize
from pintpot.formats.quants import MAINLINE_TYPES, QUANT_TYPES
from tools import standin


def random_rows(name: str) -> np.ndarray:
    tensor = standin.Tensor("x", (3, 50, 768), std=0.5)
    data = standin.random_data(np.random.default_rng(0), tensor, standin.SINGLE[name.lower()])
    return data.view(np.uint8).reshape(3, 50, -1)


@pytest.mark.parametrize("name", MAINLINE_TYPES)
def test_sizes_and_values_are_those_of_the_gguf_package(name):
    ours, theirs = QUANT_TYPES[name], gguf.GGMLQuantizationType[name]
    assert (ours.ggml_id, (ours.block_weights, ours.block_bytes)) == (
        theirs.value,
        gguf.GGML_QUANT_SIZES[theirs],
    )
    data = random_rows(name)[:, 1:8]  # strided, like half of a fused tensor
    weights = dequantize(data, name)
    assert (weights.dtype, weights.shape) == (np.float32, (3, 7, 768))
    np.testing.assert_array_equal(weights, gguf.dequantize(data.copy(), theirs))
    assert dequantize(data[:0], name).shape == (0, 7, 768)


@pytest.mark.parametrize("name", [name for name in QUANT_TYPES if name != "FP8"])
def test_stand_in_weights_have_the_mean_and_spread_asked_for(name):
    weights = dequantize(random_rows(name), name)
    assert abs(weights.mean()) < 0.015
    assert weights.std() == pytest.approx(0.5, rel=0.05)


def test_bad_arguments_are_named():
    with pytest.raises(ValueError, match="Unknown tensor type 'Q9'"):
        dequantize(np.zeros(34, np.uint8), "Q9")
    with pytest.raises(ValueError, match="34-byte blocks"):
        dequantize(np.zeros(35, np.uint8), "Q8_0")
