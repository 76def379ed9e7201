"""Each KV codec, as keys and as values: against the reference, and compiled for each GPU."""

from dataclasses import replace

import numpy as np
import pytest

from pintpot.backends.gpu.cuda.compiler import CompileTarget
from pintpot.backends.gpu.cuda.tiling import Tiling
from pintpot.backends.gpu.executor.batch import StepShape
from pintpot.backends.gpu.selfcheck.models import RandomWeights
from pintpot.backends.reference import ReferenceBackend
from pintpot.core.kv_codecs import CODECS
from pintpot.core.ops import Norm
from pintpot.core.step import Capacity
from pintpot.core.tensor import Tensor
from pintpot.formats.quants import to_floats
from tests.backends.gpu.cuda.test_compiled import NVIDIA, faults, kernels_of
from tests.backends.gpu.steps import CAPACITY, HALF, errors, feed, span

NAMES = list(CODECS)
PAIRS = list(zip(NAMES, NAMES[1:] + NAMES[:1], strict=True))
full = pytest.mark.full


def layer(size, heads=4):
    """Its inputs are all of one size, so that rounding them to float16 loses nothing."""
    make = RandomWeights()
    model = make.model(make.attention(heads, 2, size, True))
    signs = Tensor.from_floats("signs", np.sign(to_floats(model.embedding)))
    return replace(model, embedding=signs, norm=Norm(np.ones(model.hidden_size, np.float32), 1e-6))


def compare(start, model, pair, counts, **options):
    capacity = replace(CAPACITY, key_codec=pair[0], value_codec=pair[1])
    found = feed(start(model, capacity, **options), counts)
    apart = errors(found, feed(ReferenceBackend(model, capacity), counts))
    # The first span is short, so its keys and values are exact, and round as the reference's do.
    assert np.median(apart[: counts[0]]) < HALF
    # A long span's come from float16 products, and up to one in a hundred goes to the next level.
    # Rounding them all in another way would cost the codecs' whole error.
    whole = sum(CODECS[name].error for name in pair) ** 0.5
    assert np.median(apart[counts[0] :]) < HALF + whole / 3
    assert apart.max() < HALF + whole


@pytest.mark.parametrize("size", [64, pytest.param(128, marks=full), pytest.param(256, marks=full)])
@pytest.mark.parametrize("pair", PAIRS, ids="/".join)
def test_each_codec_matches_the_reference_on_both_sides(start, pair, size):
    compare(start, layer(size), pair, [8, 60, 3])


@pytest.mark.full
def test_a_gpus_own_tiles_merge_whole_rotated_heads(start, gpu_info):
    tiling = Tiling(gpu_info.multiprocessors)
    compare(start, layer(256, 2), ("turbo8", "turbo4"), [2, 9, 1], tiling=tiling)


@pytest.mark.parametrize("codec", ["bf16", "fp8", "q8_0", "had_q5_0", "turbo8", "turbo3"])
@pytest.mark.parametrize("gain", [0, 1e7])
def test_values_of_any_size_stay_finite(start, codec, gain):
    model = layer(64, 2)
    model.inputs = [*model.inputs[:2], RandomWeights().tensor("F32", 128, 256, gain=gain)]
    assert np.isfinite(feed(start(model, replace(CAPACITY, value_codec=codec)), [2])).all()


def test_a_turbo_codec_refuses_narrow_heads(start):
    with pytest.raises(ValueError, match=r"multiple of 64 wide.*use q8_0"):
        start(layer(32), replace(CAPACITY, value_codec="turbo4"))


def test_a_scaled_rope_is_exact_at_a_million_tokens(start):
    plain = layer(64)
    rope = replace(plain.mixer.rope, magnitude=1.14)
    model = replace(plain, mixer=replace(plain.mixer, rope=rope))
    positions = np.random.default_rng(0).integers(1_000_000, 1_010_000, (30, 3), dtype=np.int32)
    spans = [span(0, 30, positions=positions)]
    found = start(model, CAPACITY).step(spans)
    assert errors(found, ReferenceBackend(model, CAPACITY).step(spans)).max() < HALF
    assert errors(found, ReferenceBackend(plain, CAPACITY).step(spans)).max() > 0.02


def attention_faults(pairs, size, target, shapes):
    model, capacities = layer(size, 16), [Capacity(4, 1, 128, 1, 128, *pair) for pair in pairs]
    kernels = {k for each in capacities for k in kernels_of(model, each, target, shapes=shapes)}
    return faults([each for each in kernels if each.name.startswith("attention.")], target)


DECODE, DRAFTS, PREFILL = (
    StepShape(1, 1, 1, 2, 0),
    StepShape(4, 4, 1, 4, 0),
    StepShape(128, 128, 0, 2, 1),
)


def test_a_rotated_pair_compiles(device):
    assert attention_faults([("turbo8", "turbo4")], 256, NVIDIA[0], [DECODE]) == []


@pytest.mark.parametrize(("arch", "size", "shape"), [(90, 256, DRAFTS), (120, 64, DECODE)])
def test_the_tightest_configurations_do_not_spill(device, arch, size, shape):
    assert attention_faults([("q8_0", "q5_0")], size, CompileTarget("cuda", arch), [shape]) == []


@full
@pytest.mark.parametrize("target", NVIDIA, ids=lambda target: str(target.arch))
@pytest.mark.parametrize("size", [64, 256])
def test_each_codec_fits_each_gpu(device, size, target):
    assert attention_faults(PAIRS, size, target, [DECODE, DRAFTS, PREFILL]) == []
