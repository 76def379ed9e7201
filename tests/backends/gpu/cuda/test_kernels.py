"""Each kernel against the reference, on one-layer models in which its result dominates."""

from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends.gpu import INTERPRETER, check_gpu, platform_for, weight_layout
from pintpot.backends.gpu.cuda.interpreter import InterpreterDevice
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.backends.reference import ReferenceBackend
from pintpot.core.ops import FeedForward
from pintpot.formats.quants import QUANT_TYPES
from tests.backends.gpu.steps import CAPACITY, HALF, INT8, errors, feed, span, typical
from tests.support.levels import decode_with_levels
from tests.support.sample import sampled

QUANTISED = [name for name in QUANT_TYPES if name not in weight_layout.FLOAT_TYPES]
# One of each way to unpack. `make test-full` and `make test-gpu` take them all.
SAMPLE = ("Q4_K", "IQ3_S")


def with_experts(quant):
    make = RandomWeights()
    return make.model(make.attention(1, 1, 32, False), quant)


@pytest.mark.parametrize("quant", QUANTISED)
def test_a_tile_holds_each_bit_of_the_file_once(quant):
    bits = 8 * QUANT_TYPES[quant].row_bytes(256)
    expected = (4096 * np.arange(8)[:, None] + np.arange(bits)).ravel()
    np.testing.assert_array_equal(np.sort(weight_layout.tile_sources(quant)), expected)


@pytest.mark.parametrize("quant", sampled(QUANT_TYPES, (*SAMPLE, "Q8_0", "FP8", "TQ4_1S")))
def test_products_match_the_reference(start, monkeypatch, quant):
    decode_with_levels(monkeypatch)
    model, counts = with_experts(quant), [33, 3]
    found, expected = (
        feed(start(model, CAPACITY), counts),
        feed(ReferenceBackend(model, CAPACITY), counts),
    )
    assert typical(found[:33], expected[:33]) < HALF
    assert typical(found[33:], expected[33:]) < (INT8 if quant in QUANTISED else HALF)


@pytest.mark.full
@pytest.mark.parametrize("quant", sampled(QUANTISED, SAMPLE))
@pytest.mark.cuda
def test_the_portable_fallbacks_match_the_ptx(start, device, quant):
    if device == "cuda":
        pytest.skip("a GPU runs the PTX itself")
    model = with_experts(quant)
    portable = replace(INTERPRETER, open=lambda _: InterpreterDevice(arch=0))
    found = feed(start(model, CAPACITY, platform=portable), [33, 1])
    both = errors(found, feed(start(model, CAPACITY), [33, 1]))
    assert np.median(both) < HALF
    assert both[-1] < INT8


@pytest.mark.full
@pytest.mark.parametrize("quant", sampled(["Q5_0", "BF16", "FP8", "TQ4_1S", "NVFP4"], ["Q5_0"]))
def test_a_gpus_own_tiles_and_ragged_shapes(start, gpu_info, monkeypatch, quant):
    """Widths that fill no tile, heights that fill no block, and matrices unpacked whole."""
    decode_with_levels(monkeypatch)
    make, width = RandomWeights(), 320 if quant == "NVFP4" else 288
    model = make.model(make.attention(3, 1, 32, False))
    gate, up = (make.tensor(quant, width, 256) for _ in range(2))
    model.feed_forward = FeedForward(gate, up, make.tensor(quant, 256, width, gain=3))
    model = replace(
        model, head=make.tensor(quant, 259, 256), embedding=make.tensor("F32", 259, 256)
    )
    backend = start(model, CAPACITY, tiling=Tiling(gpu_info.multiprocessors, dequant_from=64))
    counts = [70, 33, 10, 2]
    found, expected = feed(backend, counts), feed(ReferenceBackend(model, CAPACITY), counts)
    assert errors(found[:103], expected[:103]).max() < HALF
    assert errors(found[103:], expected[103:]).max() < INT8


@pytest.mark.full
@pytest.mark.parametrize("key_codec", ["f16", "q8_0"])
@pytest.mark.parametrize("value_codec", ["f16", "q8_0"])
def test_attention_matches_the_reference_in_each_codec(start, key_codec, value_codec):
    make = RandomWeights()
    model = make.model(make.attention(8, 2, 256 if key_codec == value_codec else 64, True))
    capacity = replace(CAPACITY, key_codec=key_codec, value_codec=value_codec)
    counts = [300, 250, 20, 8, 1]  # the last three split the depth
    found, expected = (
        feed(start(model, capacity), counts),
        feed(ReferenceBackend(model, capacity), counts),
    )
    # With q8_0, a key that differs in its last float16 bit may round to the next of 255 steps.
    assert errors(found, expected).max() < (HALF if key_codec == value_codec == "f16" else 0.01)


def test_rope_is_exact_at_the_end_of_the_context_on_each_axis(start):
    make = RandomWeights()
    model = make.model(make.attention(2, 1, 64, True))
    positions = np.random.default_rng(0).integers(261_000, 262_144, (30, 3), dtype=np.int32)
    spans = [span(0, 30, positions=positions)]
    found = start(model, CAPACITY).step(spans)
    assert errors(found, ReferenceBackend(model, CAPACITY).step(spans)).max() < HALF


@pytest.mark.parametrize("counts", [[200, 1, 8], [1, 2, 9, 10, 72, 73]])
def test_delta_net_matches_the_reference_stepped_and_chunked(start, counts):
    make = RandomWeights()
    model = make.model(make.delta_net(1, 2, 128))
    found, expected = (
        feed(start(model, CAPACITY), counts),
        feed(ReferenceBackend(model, CAPACITY), counts),
    )
    assert errors(found, expected).max() < HALF


def test_chunked_delta_net_stays_exact_on_one_token_repeated(start):
    """Equal keys with no decay are the worst case for the chunk's triangular inverse."""
    make = RandomWeights()
    mixer = make.delta_net(1, 2, 64)
    model = make.model(replace(mixer, decay_rate=mixer.decay_rate * 1e-4))
    spans = [replace(span(0, 200), tokens=np.full(200, 7, np.int32))]
    found, expected = (
        start(model, CAPACITY).step(spans),
        ReferenceBackend(model, CAPACITY).step(spans),
    )
    assert errors(found, expected)[3:].max() < HALF  # keys repeat once the convolution is full


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_tied_and_broken_routers_still_choose_real_experts(start):
    model, counts = with_experts("Q8_0"), [33, 3, 1]
    router = model.feed_forward.router
    model.feed_forward = replace(model.feed_forward, router=replace(router, data=router.data * 0))
    expected = feed(ReferenceBackend(model, CAPACITY), counts)
    assert errors(feed(start(model, CAPACITY), counts), expected).max() < INT8
    broken = replace(router, data=np.full_like(router.data, 255))
    model.feed_forward = replace(model.feed_forward, router=broken)
    assert feed(start(model, CAPACITY), counts).shape == expected.shape  # and no stray address


@pytest.mark.full
def test_the_doctors_checks_pass(gpu_info, device):
    checks = check_gpu(gpu_info, platform_for(device))
    assert len(checks) > len(QUANT_TYPES)
    assert [check for check in checks if not check.passed] == []


@pytest.mark.cuda
def test_a_step_reads_each_expert_once(start, device, monkeypatch):
    """Six tokens make twelve choices among four experts."""
    if device == "cuda":
        pytest.skip("needs the interpreter")
    model = with_experts("Q8_0")
    backend, reads = start(model, CAPACITY), []
    from pintpot.backends.gpu.cuda.emulation import _builder

    load = _builder.create_masked_load

    def noting(pointers, mask, *rest):
        reads.append(pointers.data[mask.data.astype(bool)])
        return load(pointers, mask, *rest)

    monkeypatch.setattr(_builder, "create_masked_load", noting)
    backend.step([span(0, 6)])
    (stage,), addresses = backend._stages, np.concatenate(reads)
    for stack in model.feed_forward.routed.matrices:
        first = stage.memory.address(stage.plan.layout.weights.tensors(stack))
        own = addresses[(first <= addresses) & (addresses < first + stack.data.nbytes)]
        assert len(own) == len(np.unique(own)) > stack.data.nbytes // 8
