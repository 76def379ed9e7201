"""What the encoder takes against what `measure_encoder` promised."""

import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from pintpot import vision
from pintpot.vision.image_file import DECODING_BYTES, MAX_COSTLY_PIXELS, MAX_PIXELS
from tests.vision.images import random_image, saved

linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

PEAK = """
import json, re, sys
from pathlib import Path
import numpy as np, PIL.Image
from pintpot import _native, vision
from pintpot.formats.mmproj import open_mmproj
from pintpot.models.families.qwen35_vision import load_vision

def resident(key):
    return 1024 * int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

path, before = Path(sys.argv[1]), resident("VmRSS")
{}
print(resident("VmHWM") - before)
"""


def peak(code, path):
    return json.loads(subprocess.check_output([sys.executable, "-c", PEAK.format(code), path]))


@linux
def test_the_largest_image_fits_the_cpus_promise(mmproj, tiny_encoder):
    wide = {"depth": 1, "intermediate_size": 4304}
    found = peak(
        "model, tokens = load_vision(open_mmproj(path)), vision.TokenRange(1, 2048)\n"
        "encoder = vision.start_encoder(model, tokens, 'cpu', 2)\n"
        "pixels = lambda: np.ones((1024, 2048, 3), np.uint8)\n"
        "encoder.encode(vision.PreparedImage(b'', 32, 64, pixels))",
        mmproj(**wide),
    )
    ram, vram = vision.measure_encoder(tiny_encoder(**wide), vision.TokenRange(1, 2048), "cpu", 2)
    assert 0.75 < found / (ram.total - DECODING_BYTES) <= 1
    assert vram.total == 0


def test_memory_grows_only_as_the_tokens_do(tiny_encoder, gpu_device):
    for gpu in (None, gpu_device[1]):
        some, twice, four_times = (
            sum(
                u.total
                for u in vision.measure_encoder(
                    tiny_encoder(), vision.TokenRange(1, n), "cpu", 2, gpu
                )
            )
            for n in (4000, 8000, 16000)
        )
        assert four_times - twice == pytest.approx(2 * (twice - some), rel=0.01)


def test_the_largest_image_fits_the_gpus_promise(tiny_encoder, start, gpu_device):
    """The interpreter refuses any address outside what was allocated."""
    device, gpu = gpu_device
    if device != "interpret":
        pytest.skip("a GPU counts the driver's memory too")
    model, tokens = tiny_encoder("BF16", depth=1), vision.TokenRange(1, 9)
    encoder = start(model, "gpu", tokens)
    assert np.isfinite(encoder.encode(random_image(3, 3))).all()
    _, vram = vision.measure_encoder(model, tokens, device, 2, gpu)
    assert encoder._backend._device.memory_used() == vram.total + (8 << 20)  # and the pinned RAM


@linux
@pytest.mark.full
@pytest.mark.parametrize(
    ("mode", "format", "options"),
    [
        ("RGBA", "PNG", {"compress_level": 1}),
        ("LA", "PNG", {"compress_level": 1}),
        ("I;16", "PNG", {"compress_level": 1}),
        ("RGB", "JPEG", {"progressive": True, "subsampling": 0}),
        ("CMYK", "JPEG", {"progressive": True}),
        ("RGBA", "WEBP", {"method": 0}),
    ],
)
def test_the_largest_file_decodes_within_its_allowance(tmp_path, mode, format, options):
    side = int((MAX_COSTLY_PIXELS if mode == "CMYK" or format == "WEBP" else MAX_PIXELS) ** 0.5)
    exif = Image.Exif()
    exif[0x0112] = 6
    image = Image.new(mode, (side, side), 100)
    (tmp_path / "image").write_bytes(saved(image, format, exif=exif, **options))
    read = "vision.ImageReader(vision.TokenRange(1, 64), 32).read(path.read_bytes())"
    assert peak(read, tmp_path / "image") <= DECODING_BYTES
