"""TurboQuant's weight types: their values, and telling them apart in a file."""

import numpy as np
import pytest

from pintpot.errors import ModelError
from pintpot.formats import dequantize, turboquant
from pintpot.loader import open_checkpoint
from tests.formats.gguf.test_damage import file, tensor

each_type = pytest.mark.parametrize("name", turboquant.CENTROIDS)
TQ3, TQ4 = 16 * 16, 16 * 20  # bytes in 16 blocks


@each_type
def test_the_forks_own_vectors_decode(shared_dir, name):
    vectors = np.load(shared_dir / "data/turboquant/tq_vectors.npz")
    packed, expected = (vectors[f"{name.lower()}_{part}"] for part in ("packed", "dequant"))
    found = dequantize(packed, name)
    assert (found.dtype, found.shape) == (np.float32, expected.shape)
    assert (np.abs(found - expected) <= 1e-5 * np.abs(expected).max(-1, keepdims=True)).all()


@each_type
def test_one_rotated_value_spreads_by_the_signs(name):
    bits = int(name[2])
    indices = (1 << bits) - 1 << bits * 16  # the top centroid at 16, and the lowest elsewhere
    block = np.float16([0, 2]).tobytes() + indices.to_bytes(4 * bits, "little")
    weights = dequantize(np.frombuffer(block, np.uint8), name)
    low, *_, top = turboquant.CENTROIDS[name]
    signs = np.array([1 if c == "+" else -1 for c in "+-+-++-+--+-++-+--+-+--+-++-+--+"])
    half = np.array([top + 15 * low] + [top - low] * 15) * 2 / 32**0.5
    np.testing.assert_allclose(weights, signs * np.concatenate([half, -half]), rtol=1e-5)


@each_type
def test_the_kernels_levels_are_as_near_as_stated(name):
    centroids = np.array(turboquant.CENTROIDS[name])
    errors = np.array(turboquant.LEVELS[name]) * turboquant.LEVEL_UNITS[name] - centroids
    assert errors.std() / centroids.std() < 0.0032


def opened(tmp_path, *stored, cut=0):
    """Each is an id, and the room that its 16 blocks are given."""
    offsets = np.cumsum([0, *(room for _, room in stored)])
    entries = [tensor(f"t{n}", (64, 8), kind, offsets[n]) for n, (kind, _) in enumerate(stored)]
    (tmp_path / "m.gguf").write_bytes(file(*entries, data=offsets[-1] - cut))
    return [each.type for each in open_checkpoint(tmp_path / "m.gguf").tensors.values()]


@pytest.mark.parametrize("tq3_id", [44, 45, 46])
def test_each_release_of_the_fork_is_read_by_its_sizes(tmp_path, tq3_id):
    stored = (tq3_id, TQ3), (tq3_id + 1, TQ4), (3, TQ4), (tq3_id + 1, TQ4), (tq3_id, TQ3)
    assert opened(tmp_path, *stored) == ["TQ3_1S", "TQ4_1S", "Q4_1", "TQ4_1S", "TQ3_1S"]


def test_a_large_tensor_decides_for_one_that_fits_either_type(tmp_path):
    entries = tensor("small", (32, 1), 45), tensor("large", (64, 8), 45, 32)
    (tmp_path / "m.gguf").write_bytes(file(*entries, data=32 + TQ4))
    assert open_checkpoint(tmp_path / "m.gguf").tensors["small"].type == "TQ4_1S"


@pytest.mark.parametrize(
    "stored", [[(44, TQ4)], [(47, TQ3), (0, 2048)], [(45, TQ3), (45, TQ4)], [(46, 2 * TQ4)]]
)
def test_sizes_that_the_id_cannot_have_are_refused(tmp_path, stored):
    with pytest.raises(ModelError, match="do not show it to be TQ"):
        opened(tmp_path, *stored)


def test_a_file_cut_to_the_size_of_the_smaller_type_is_truncated(tmp_path):
    with pytest.raises(ModelError, match=r"truncated.* 64 are missing"):
        opened(tmp_path, (45, TQ4), (45, TQ4), cut=TQ4 - TQ3)
