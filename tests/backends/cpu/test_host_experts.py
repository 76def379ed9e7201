"""Experts in RAM against numpy, with a thread playing the GPU."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends.cpu.host_experts import HostExperts, StagingBuffers
from pintpot.backends.reference.ops import ReferenceOps
from pintpot.core.ops import FeedForward, Glu
from pintpot.core.tensor import Tensor
from pintpot.errors import ModelError
from pintpot.formats import dequantize
from tools import standin

EXPERTS, USED, HIDDEN, MOST_ROWS = 12, 3, 256, 200


def stack(kind, rows, columns, seed, experts=EXPERTS):
    spec = standin.Tensor("w", (experts * rows, columns), std=0.05)
    data = standin.random_data(np.random.default_rng(seed), spec, standin.T[kind])
    shape = experts, rows, columns
    return Tensor("w", kind, shape, data.view(np.uint8).reshape(experts, rows, -1))


def block(inward, outward, width, experts=EXPERTS):
    gate, up = (stack(inward, width, HIDDEN, seed, experts) for seed in (0, 1))
    return FeedForward(gate, up, stack(outward, HIDDEN, width, 2, experts))


@pytest.fixture(scope="module")
def blocks():
    return [block("F32", "F16", 50), block("Q4_K", "Q8_0", 96), block("IQ3_S", "IQ4_XS", 256)]


@pytest.fixture
def staging(blocks):
    return StagingBuffers(
        flags=np.zeros((len(blocks), 2, 32), np.uint32),
        inputs=np.zeros((MOST_ROWS, HIDDEN), np.float32),
        choices=np.zeros((len(blocks), MOST_ROWS, USED), np.int32),
        shares=np.zeros((MOST_ROWS, USED), np.float32),
        places=np.full((len(blocks), EXPERTS), -1, np.int32),
        results=np.zeros((MOST_ROWS, HIDDEN), np.float32),
    )


def post(staging, layer, rng, ids=None):
    staging.inputs[:] = rng.standard_normal(staging.inputs.shape)
    staging.shares[:] = rng.random(staging.shares.shape)
    # Skewed, so that one expert has several groups of tokens and another only a few tokens.
    skewed = (rng.random(staging.shares.shape) ** 4 * EXPERTS).astype(np.int32)
    staging.choices[layer] = skewed if ids is None else ids
    staging.results[:] = np.nan
    staging.flags[layer, 0, 0] = 1


def as_int8(x):
    """As llama.cpp rounds the input of its finest quantised products."""
    groups = x.reshape(-1, 32)
    steps = np.abs(groups).max(1, keepdims=True, initial=1e-30) / 127
    return (np.rint(groups / steps) * steps).reshape(x.shape)


def answer(staging, block, layer, rows, rounded=np.asarray):
    x, total = rounded(staging.inputs[:rows].astype(np.float64)), np.zeros((rows, HIDDEN))
    for expert in np.flatnonzero(staging.places[layer] < 0):
        gate, up, down = (dequantize(each.data[expert], each.type) for each in block.matrices)
        share = (staging.shares * (staging.choices[layer] == expert))[:rows].sum(1, keepdims=True)
        total += share * rounded((x @ gate.T) / (1 + np.exp(-x @ gate.T)) * (x @ up.T)) @ down.T
    return total


def check_answer(staging, blocks, layer, rows):
    expected = answer(staging, blocks[layer], layer, rows)
    bounds = 1e-5 * np.linalg.norm(expected, axis=1)
    if layer:  # quantised; one row's error is chance, and may be twice that of another rounding
        rounded = answer(staging, blocks[layer], layer, rows, as_int8)
        bounds = 2 * np.linalg.norm(rounded - expected, axis=1)
    assert (np.linalg.norm(staging.results[:rows] - expected, axis=1) <= bounds).all()
    assert np.isnan(staging.results[rows:]).all()


@pytest.mark.parametrize("rows", [2, 20])
def test_biases_and_another_activation_are_applied(blocks, staging, rows):
    rng = np.random.default_rng(0)
    biased = (
        replace(each, bias=rng.standard_normal(each.shape[:-1], np.float32))
        for each in blocks[0].matrices
    )
    block = FeedForward(*biased, Glu(slope=1.7, cubic=0.1, limit=1, offset=1))
    post(staging, 0, rng)
    experts = HostExperts([block] * len(blocks), staging, 2)
    assert experts.serve(0, [rows], 1) == 1
    experts.close()

    x, expected = staging.inputs[:rows], np.zeros((rows, HIDDEN))
    for expert in range(EXPERTS):
        share = (staging.shares * (staging.choices[0] == expert))[:rows].sum(1, keepdims=True)
        expected += share * ReferenceOps(None, None)._feed_forward(x, block, expert)
    np.testing.assert_allclose(staging.results[:rows], expected, atol=1e-5)


@pytest.mark.parametrize("threads", [1, 16])
@pytest.mark.parametrize("rows", [[1, 1, 1], [8, 3, 0], [9, 20, 9], [MOST_ROWS] * 3])
def test_each_layer_is_answered_as_it_is_posted(blocks, staging, rows, threads):
    rng = np.random.default_rng(0)
    staging.places[:, 2::3] = np.arange(4)

    def play_the_gpu():
        for layer, count in enumerate(rows):
            assert not staging.flags[layer:].any()
            post(staging, layer, rng)
            deadline = time.monotonic() + 60
            while not staging.flags[layer, 1, 0]:
                assert time.monotonic() < deadline
                time.sleep(0.001)
            check_answer(staging, blocks, layer, count)

    experts = HostExperts(blocks, staging, threads)
    experts.preload()
    with ThreadPoolExecutor(1) as pool:
        for _ in range(2):
            staging.flags[:] = 0
            gpu, served = pool.submit(play_the_gpu), 0
            while served < len(rows) and not gpu.done():
                served += experts.serve(served, rows[served:], 0.1)
            gpu.result()
    experts.close()


@pytest.mark.parametrize("rows", [2, 30])
@pytest.mark.parametrize("ids", [[-1, EXPERTS, 2**31 - 1], [-(2**31), 5, 1 << 20], [0, 0, 0]])
def test_bad_ids_and_the_gpus_own_experts_are_skipped(blocks, staging, ids, rows):
    staging.places[1, 0] = 0
    post(staging, 1, np.random.default_rng(1), ids)
    assert HostExperts(blocks, staging, 2).serve(1, [rows], 0) == 1
    check_answer(staging, blocks, 1, rows)


def test_serving_stops_at_a_wait_that_times_out_and_can_go_on_from_there(blocks, staging):
    experts, rng = HostExperts(blocks, staging, 2), np.random.default_rng(2)
    post(staging, 0, rng)
    assert experts.serve(0, [1, 1, 1], 0.01) == 1
    assert staging.flags[:, 1, 0].tolist() == [1, 0, 0]
    post(staging, 1, rng)
    assert experts.serve(1, [1, 1], 0.01) == 1
    check_answer(staging, blocks, 1, 1)


@pytest.mark.parametrize(
    ("first", "rows", "timeout"),
    [(-1, [1], 0), (2, [1, 1], 0), (0, [MOST_ROWS + 1], 0), (0, [-1], 0), (0, [1], np.nan)],
)
def test_a_bad_request_is_refused(blocks, staging, first, rows, timeout):
    with pytest.raises(ValueError, match=r"layer|rows|timeout"):
        HostExperts(blocks, staging, 1).serve(first, rows, timeout)


@pytest.mark.parametrize("name", ["flags", "inputs", "choices", "shares", "places", "results"])
def test_staging_buffers_that_are_too_small_or_would_need_copying_are_refused(
    blocks, staging, name
):
    array = getattr(staging, name)
    for bad in (array[1:], array.astype(np.float64), np.asfortranarray(array)):
        with pytest.raises(ValueError, match="staging"):
            HostExperts(blocks, replace(staging, **{name: bad}), 1)


def test_layers_must_have_as_many_experts_as_each_other(blocks):
    with pytest.raises(ModelError, match="number of experts"):
        HostExperts.scratch_bytes([blocks[0], block("F32", "F32", 8, experts=5)], USED, 8, 1)


def test_layers_share_their_scratch_space(blocks):
    widest = HostExperts.scratch_bytes(blocks[2:], USED, MOST_ROWS, 4)
    assert HostExperts.scratch_bytes(blocks * 10, USED, MOST_ROWS, 4) == widest
    assert widest > MOST_ROWS * USED * 256 * 4
