"""Types 42 and 43, which the gguf package does not know and which forks give other meanings."""

import numpy as np
import pytest

from pintpot.errors import ModelError
from pintpot.formats import dequantize
from pintpot.formats.quants import to_floats
from pintpot.loader import open_checkpoint
from tests.formats.gguf.test_damage import file, tensor


def opened(tmp_path, tensors, data):
    (path := tmp_path / "a.gguf").write_bytes(file(*tensors, data=0) + data)
    return open_checkpoint(path).tensors


def test_q2_0_has_four_codes_in_a_byte_lowest_first(tmp_path):
    block = np.float16(0.5).tobytes() + bytes([0b11_10_01_00, *[0b01_01_01_01] * 14, 0b00_01_01_11])
    found = opened(tmp_path, [tensor("a.weight", (64, 16), kind=42)], block * 16)["a.weight"]
    expected = [-0.5, 0, 0.5, 1, *[0] * 56, 1, 0, 0, -0.5]
    assert dequantize(found.data, found.type).tolist() == [expected] * 16


def test_fp8_is_multiplied_by_its_scale_for_each_expert_if_it_has_any(tmp_path):
    tensors = [
        tensor("a.weight", (32, 2, 2), kind=43),
        tensor("b.weight", (32, 4), kind=43, offset=128),
        tensor("a.scale", (2,), kind=0, offset=256),
    ]
    found = opened(tmp_path, tensors, bytes([0x38, 0xC4] * 128) + np.float32([2, 10]).tobytes())
    assert to_floats(found["a.weight"])[:, 0, :2].tolist() == [[2, -6], [10, -30]]
    assert to_floats(found["b.weight"])[0, :2].tolist() == [1, -3]
    assert found["b.weight"].scales  # which the GPU's kernels need


# The bytes that the forks' turbo2, turbo3 and turbo4 take for 128 values.
@pytest.mark.parametrize("size", [34, 50, 68])
@pytest.mark.parametrize("kind", [42, 43])
def test_a_forks_type_of_the_same_number_is_refused(tmp_path, kind, size):
    tensors = tensor("a.weight", (128, 32), kind), tensor("b.weight", offset=32 * size)
    with pytest.raises(ModelError, match=f"type {kind}.*another fork"):
        opened(tmp_path, tensors, bytes(32 * size + 68))
