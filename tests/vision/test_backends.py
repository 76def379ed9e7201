"""The fast encoders against the numpy one."""

import threading
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

from pintpot import _native, vision
from pintpot.backends.cpu.vision_program import CpuVisionBackend
from pintpot.core.vision_ops import Linear, VisionSizes
from pintpot.errors import ModelError, SettingsError
from pintpot.vision import PreparedImage
from pintpot.vision.encoder import check_gpu
from tests.vision.images import random_image, worst_error

# The CPU rounds both sides of each product to int16, and the GPU to float16: each errs by about
# 3e-4, and a dozen products lie between pixels and embeddings.
TOLERANCE = 0.003
TYPES = ("F32", "F16", "BF16", "Q8_0")
# Wide enough that Q8_0 applies to every matrix but ffn_down, as in the real one.
REAL_HEADS = {"hidden_size": 288, "num_heads": 4, "depth": 1}


def on_cpu(model, instruction_set=None, threads=2):
    backend = CpuVisionBackend(VisionSizes(model), 256, threads, instruction_set)
    return vision.VisionEncoder(model, vision.TokenRange(1, 256), backend)


@pytest.mark.parametrize("instruction_set", _native.instruction_sets())
@pytest.mark.parametrize("type", TYPES)
def test_each_instruction_set_reads_each_type(tiny_encoder, start, type, instruction_set):
    model, image = tiny_encoder(type, **REAL_HEADS), random_image(5, 7)
    # Except on AVX2, Q8_0 meets activations of eight bits.
    eight_bits = type == "Q8_0" and instruction_set != "avx2"
    error = worst_error(
        on_cpu(model, instruction_set).encode(image), start(model, "reference").encode(image)
    )
    assert error < (0.03 if eight_bits else TOLERANCE)


@pytest.mark.parametrize("type", ["BF16", "Q8_0"])  # the other tests use F16 and F32
def test_the_gpu_reads_each_type(tiny_encoder, start, type):
    model, image = tiny_encoder(type, depth=1), random_image(2, 3)
    error = worst_error(start(model, "gpu").encode(image), start(model, "reference").encode(image))
    assert error < TOLERANCE


@pytest.mark.parametrize("grid", [(1, 1), (1, 18), (19, 1), (4, 8), (3, 11), (14, 15)], ids=str)
def test_grids_on_each_side_of_a_blocks_edge(tiny_encoder, start, grid):
    model, image = tiny_encoder(), random_image(*grid)
    expected = start(model, "reference", vision.TokenRange(1, 256)).encode(image)
    assert worst_error(on_cpu(model).encode(image), expected) < TOLERANCE


@pytest.mark.parametrize("where", ["cpu", "gpu"])
@pytest.mark.parametrize("head", [8, pytest.param(64, marks=pytest.mark.full), 128])
def test_other_sizes_of_head(tiny_encoder, start, where, head):
    model = tiny_encoder(hidden_size=head, num_heads=1, depth=1, intermediate_size=37)
    image = random_image(3, 6)
    error = worst_error(start(model, where).encode(image), start(model, "reference").encode(image))
    assert error < TOLERANCE


def test_neither_threads_nor_an_earlier_image_change_a_bit(tiny_encoder):
    alone, busy = on_cpu(tiny_encoder(), threads=1), on_cpu(tiny_encoder(), threads=3)
    busy.encode(random_image(9, 9, seed=1))
    next(busy.encode_in_parts(random_image(8, 8, seed=2)))
    assert np.array_equal(busy.encode(random_image(5, 7)), alone.encode(random_image(5, 7)))


def with_block(model, **changes):
    return replace(model, blocks=(replace(model.blocks[0], **changes),))


@pytest.mark.parametrize("where", ["cpu", "gpu"])
def test_values_beyond_float16_are_kept(tiny_encoder, start, where):
    """Two large values that nearly cancel: saturating either would change every result."""
    model = tiny_encoder("F32")
    up, down = model.blocks[0].up, model.blocks[0].down
    bias, weights = up.bias.copy(), down.weight.data.view(np.float32).copy()
    bias[:2], weights[:, 1] = (300_000, 100_000), -2 * weights[:, 0]
    down = Linear(replace(down.weight, data=weights.view(np.uint8)), down.bias)
    model, image = with_block(model, up=Linear(up.weight, bias), down=down), random_image(2, 2)
    error = worst_error(start(model, where).encode(image), start(model, "reference").encode(image))
    assert error < TOLERANCE


@pytest.mark.parametrize("where", ["cpu", "gpu"])
@pytest.mark.parametrize("bias", [-12, 12])
def test_scores_far_from_zero(tiny_encoder, start, where, bias):
    """The slowest pair hardly turns, so all of a head's scores move by about 50, up or down."""
    model = tiny_encoder()
    qkv = model.blocks[0].qkv
    biases = qkv.bias.copy()
    biases[[17, 35, 53]], biases[[144 + 17, 144 + 35, 144 + 53]] = 12, bias
    model, image = with_block(model, qkv=Linear(qkv.weight, biases)), random_image(3, 7)
    error = worst_error(start(model, where).encode(image), start(model, "reference").encode(image))
    assert error < 4 * TOLERANCE  # queries and keys are twice as long


@pytest.mark.parametrize("where", ["reference", "cpu", "gpu"])
def test_a_weight_that_is_no_number_is_reported(tiny_encoder, start, where):
    model = tiny_encoder()
    out = model.blocks[0].out
    data = out.weight.data.copy()
    data.view(np.float16)[3, 5] = np.nan
    model = with_block(model, out=Linear(replace(out.weight, data=data), out.bias))
    with pytest.raises(ModelError, match=r"mmproj\.gguf is probably damaged"):
        start(model, where).encode(random_image(1, 1))


def test_an_image_beyond_the_buffers_is_refused(tiny_encoder, start):
    with pytest.raises(ValueError, match="no room"):
        start(tiny_encoder(), "cpu", vision.TokenRange(1, 8)).encode(random_image(3, 3))


def test_native_code_checks_sizes():
    encoder = _native.VisionProgram("portable", 4, 2, 8, 16, 1)
    qkv, cos_sin, out = (np.zeros((4, width), np.float32) for width in (48, 8, 16))
    with pytest.raises(ValueError, match="not been started"):
        encoder.attention(qkv, cos_sin, out)
    encoder.start()
    for arguments in (
        (qkv, cos_sin[:3], out),
        (qkv, cos_sin, out[:3]),
        (np.tile(qkv, 2), cos_sin, out),
    ):
        with pytest.raises(ValueError, match=r"do not match|too many"):
            encoder.attention(*arguments)


def test_an_idle_encoder_uses_no_cpu(tiny_encoder):
    process = psutil.Process()
    others = {thread.id for thread in process.threads()}
    encoder = on_cpu(tiny_encoder(), threads=3)
    encoder.encode(random_image(4, 4))

    def used():
        time.sleep(0.15)
        return [t.user_time + t.system_time for t in process.threads() if t.id not in others]

    before = used()
    assert len(before) == 3  # two workers, and the one that decodes files
    assert used() == pytest.approx(before, abs=0.015)  # a tick of the clock


def test_the_check_at_start_passes_a_sound_gpu_and_fails_another(
    tiny_encoder, gpu_device, monkeypatch
):
    (device, gpu), model = gpu_device, tiny_encoder(hidden_size=72, num_heads=1)
    check_gpu(model, gpu, device, threads=1)
    monkeypatch.setattr(
        "pintpot.backends.gpu.cuda.vision.VisionRecorder.set_rotation",
        lambda *_: None,
    )
    with pytest.raises(SettingsError, match="--no-mmproj-offload"):
        check_gpu(model, gpu, device, threads=1)


def test_the_caller_goes_on_while_a_file_is_decoded(tiny_encoder, start):
    encoder, decoded = start(tiny_encoder(), "cpu"), threading.Event()
    pixels = np.zeros((64, 64, 3), np.uint8)
    parts = encoder.encode_in_parts(
        PreparedImage(b"", 2, 2, lambda: pixels if decoded.wait(5) else None)
    )
    assert [next(parts) for _ in range(20)] == [None] * 20
    decoded.set()
    assert np.array_equal(list(parts)[-1], encoder.encode(PreparedImage(b"", 2, 2, lambda: pixels)))
