"""From a file's bytes to pixels."""

import random
import struct
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pintpot.errors import RequestError, SettingsError
from pintpot.options import Options
from pintpot.vision import ImageReader, TokenRange, image_file, token_range
from pintpot.vision import reader as reader_module
from tests.vision.images import photo, saved

ANY_SIZE = TokenRange(1, 2048)
PHOTO = photo(96, 64)
FORMATS = {"PNG": {}, "JPEG": {"quality": 100, "subsampling": 0}, "WEBP": {"lossless": True}}


def read(data, tokens=ANY_SIZE):
    return ImageReader(tokens, 32).read(data)


def distance(data, expected):
    return np.abs(read(data).pixels().astype(int) - np.asarray(expected)).max()


def chunk(kind, body):
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, rows=b"", depth=8, colour=2, before=b""):
    header = chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, 0))
    data = chunk(b"IDAT", zlib.compress(rows))
    return b"\x89PNG\r\n\x1a\n" + header + before + data + chunk(b"IEND", b"")


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(format, orientation):
    """The tag says where the stored first row and first column belong."""
    upright = np.asarray(PHOTO)
    mirrored = upright[:: -1 if orientation in (3, 4, 7, 8) else 1]
    mirrored = mirrored[:, :: -1 if orientation in (2, 3, 6, 7) else 1]
    stored = Image.fromarray(mirrored.swapaxes(0, 1) if orientation > 4 else mirrored)
    exif = Image.Exif()
    exif[0x0112] = orientation
    data = saved(stored, format, exif=exif, **FORMATS[format])
    assert distance(data, upright) <= (4 if format == "JPEG" else 0)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0MM\0*\0\0\0\x08\xff\xff"])
def test_damaged_tags_do_not_spoil_a_photo(exif):
    assert distance(saved(PHOTO, "JPEG", exif=exif, **FORMATS["JPEG"]), PHOTO) <= 4


@pytest.mark.parametrize(("mode", "format"), [("RGBA", "PNG"), ("LA", "PNG"), ("RGBA", "WEBP")])
def test_what_is_transparent_lies_on_white(mode, format):
    image, alpha = PHOTO.convert(mode[:-1]), np.tile(np.arange(96) * 255 // 95, (64, 1))
    share = alpha[..., None] / 255
    expected = np.asarray(image.convert("RGB")) * share + 255 * (1 - share)
    image.putalpha(Image.fromarray(alpha.astype(np.uint8)))
    assert distance(saved(image, format, **FORMATS[format]), expected) <= 0.5


def test_a_palette_and_a_transparent_colour():
    indices = np.arange(64 * 96, dtype=np.uint8).reshape(64, 96) % 3
    colours = np.array([[200, 0, 0], [0, 100, 0], [0, 0, 50]], np.uint8)
    image = Image.fromarray(indices)
    image.putpalette(colours.tobytes())
    assert distance(saved(image), colours[indices]) == 0
    keyed = [saved(image, transparency=1), saved(image.convert("RGB"), transparency=(0, 100, 0))]
    colours[1] = 255
    assert [distance(data, colours[indices]) for data in keyed] == [0, 0]


@pytest.mark.parametrize(("mode", "format"), [("L", "PNG"), ("1", "PNG"), ("L", "JPEG")])
def test_grey_fills_all_three_colours(mode, format):
    image = PHOTO.convert(mode)
    expected = np.asarray(image.convert("L"))[..., None]
    assert distance(saved(image, format, **FORMATS[format]), expected) <= (format == "JPEG")


@pytest.mark.parametrize(("colour", "channels"), [(0, 1), (4, 2), (2, 3), (6, 4)])
def test_sixteen_bits_are_scaled_and_not_clipped(colour, channels):
    values = np.random.default_rng(0).integers(1 << 16, size=(32, 32, channels))
    shown = channels - (colour >= 4)
    values[..., shown:] = 65535
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    assert distance(png(32, 32, rows, 16, colour), values[..., :shown] / 257) <= 1


def test_a_transparent_shade_of_sixteen_bits():
    rows = (b"\0" + struct.pack(">2H", 0x4000, 0x4001) * 16) * 32
    pixels = read(png(32, 32, rows, 16, 0, chunk(b"tRNS", b"\x40\x01"))).pixels()
    assert pixels[5, :2].tolist() == [[64] * 3, [255] * 3]


def test_cmyk_and_progressive_jpeg():
    assert distance(saved(PHOTO.convert("CMYK"), "JPEG", **FORMATS["JPEG"]), PHOTO) <= 4
    assert distance(saved(PHOTO, "JPEG", progressive=True, **FORMATS["JPEG"]), PHOTO) <= 4


@pytest.mark.parametrize("format", ["PNG", "WEBP"])
def test_an_animation_shows_its_first_frame(format):
    more = {"save_all": True, "append_images": [photo(96, 64, seed=1)], **FORMATS[format]}
    assert distance(saved(PHOTO, format, **more), PHOTO) == 0


def resized_jpeg(width, height, mode="RGB"):
    data = saved(PHOTO.convert(mode), "JPEG")
    at = data.index(b"\xff\xc0") + 5
    return data[:at] + struct.pack(">HH", height, width) + data[at + 4 :]


def resized_webp(side):
    data = saved(PHOTO, "WEBP", lossless=True)
    return data[:21] + struct.pack("<I", (side - 1) | (side - 1) << 14) + data[25:]


JPEG = saved(PHOTO, "JPEG", progressive=True)
LAST_SCAN = JPEG[JPEG.rindex(b"\xff\xda") : -2]
REFUSED = {
    "empty": (b"", "is empty"),
    "text": (b"hello", "no known format"),
    "gif": (saved(PHOTO, "GIF"), "is a GIF"),
    "heic": (b"\0\0\0\x18ftypheic", "HEIC"),
    "html": (b"\n<!doctype html>", "HTML"),
    **{f"half a {f}": (saved(PHOTO, f)[:700], "damaged or cut short") for f in FORMATS},
    "no pixels": (png(0, 0), "damaged"),
    "sliver": (saved(photo(402, 2)), "200 times"),
    "png bomb": (png(50_000, 50_000), "50,000 x 50,000 pixels.*52 million"),
    "jpeg bomb": (resized_jpeg(60_000, 60_000), "52 million"),
    "large cmyk": (resized_jpeg(6000, 6000, "CMYK"), "30 million"),
    "large webp": (resized_webp(6000), "30 million"),
    "webp bomb": (resized_webp(16_384), "30 million"),
    "padding": (JPEG[:20] + bytes(1 << 20), "padding"),
    "endless scans": (JPEG[:-2] + LAST_SCAN * 100 + JPEG[-2:], "100 scans"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_bad_file_is_refused_with_its_cause(name):
    data, cause = REFUSED[name]
    with pytest.raises(RequestError, match=cause):
        read(data)


def test_a_large_file_is_refused():
    with pytest.raises(RequestError, match="32 MiB"):
        read(saved(PHOTO).ljust(image_file.MAX_FILE_BYTES + 1))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", FORMATS)
def test_any_damage_gives_pixels_or_a_refusal(format):
    exif = Image.Exif()
    exif[0x0112] = 6
    sound, rng, refused = saved(photo(40, 30), format, exif=exif), random.Random(0), 0
    for _ in range(150):
        data = bytearray(sound)
        for _ in range(3):
            data[rng.randrange(min(len(data), 220))] = rng.choice([0, 1, 16, 255])
        try:
            image = read(bytes(data), TokenRange(1, 4))
        except RequestError:
            refused += 1
        else:
            assert image.pixels().shape == (32 * image.rows, 32 * image.columns, 3)
    assert refused > 10


def test_the_digest_follows_the_pixels_and_the_encoder():
    files = saved(PHOTO), saved(PHOTO.convert("RGBA")), saved(PHOTO, "WEBP", lossless=True)
    assert len({read(data) for data in files}) == 1
    touched = PHOTO.copy()
    touched.putpixel((50, 50), (1, 2, 3))
    others = [
        read(saved(each)) for each in (touched, Image.new("L", (64, 32)), Image.new("L", (32, 64)))
    ]
    others += [read(files[0]), ImageReader(ANY_SIZE, 32, encoder=b"another").read(files[0])]
    assert len({each.digest for each in others}) == 5


def test_a_file_seen_before_is_not_decoded_again(monkeypatch):
    decoded, decode = [], reader_module.decode
    monkeypatch.setattr(reader_module, "CACHED_FILES", 2)
    monkeypatch.setattr(reader_module, "decode", lambda *a: decoded.append(a[0]) or decode(*a))
    reader, (a, b, c) = ImageReader(ANY_SIZE, 32), (saved(photo(32, 32, n)) for n in range(3))
    images = [reader.read(data) for data in (a, b, a, b, a, c, a, b)]
    assert np.array_equal(images[-1].pixels(), photo(32, 32, 1))
    assert decoded == [a, b, c, b]
    assert np.array_equal(images[2].pixels(), photo(32, 32, 0))


def test_threads_get_their_own_images():
    reader, images = ImageReader(ANY_SIZE, 32), [photo(64, 64, n % 5) for n in range(40)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda image: reader.read(saved(image)).pixels(), images))
    assert np.array_equal(found, images)


@given(st.integers(1, 7000), st.floats(1 / 200, 200), st.integers(1, 16384), st.floats(0, 1))
def test_no_image_passes_the_most_tokens(height, aspect, most, share):
    tokens = TokenRange(max(round(share * most), 1), most)
    rows, columns = tokens.grid(height, max(round(height * aspect), 1), 32)
    assert 1 <= rows * columns <= most and rows > 0


def test_the_defaults_keep_a_screenshot_at_its_size():
    assert token_range(None, None).grid(1080, 1920, 32) == (34, 60)
    assert token_range(None, None, on_gpu=True).grid(1600, 2560, 32) == (50, 80)


def test_a_default_gives_way_to_the_other_flag():
    assert token_range(None, 16) == TokenRange(16, 16)
    assert token_range(3000, None) == TokenRange(3000, 3000)


@pytest.mark.parametrize(("least", "most"), [(100, 99), (0, None), (None, 16385)])
def test_an_impossible_range_is_refused(least, most):
    with pytest.raises(SettingsError, match="--image-m"):
        Options.of("demo", image_min_tokens=least, image_max_tokens=most).validate()


def test_pillow_is_imported_only_for_an_image():
    code = "import sys, pintpot.vision; sys.exit('PIL' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("kind", "head"), [(b"zTXt", b"k\0\0"), (b"iCCP", b"k\0\0"), (b"iTXt", b"k\0\1\0\0\0")]
)
@pytest.mark.parametrize("at", [33, -12], ids=["before the pixels", "after them"])
def test_bloated_metadata_is_passed_over(kind, head, at):
    data = saved(PHOTO)
    bloat = chunk(kind, head + zlib.compress(bytes(4 << 20)))
    assert distance(data[:at] + bloat + data[at:], PHOTO) == 0


@pytest.mark.parametrize(
    ("depth", "colour", "row", "transparent", "shown"),
    [
        (2, 0, b"\x99" * 8, b"\0\1", 170),
        (4, 0, b"\x21" * 16, b"\0\1", 34),
        (16, 2, (b"\x40\0" * 3 + b"\x20\x01" * 3) * 16, b"\x20\x01" * 3, 64),
    ],
    ids=["2-bit grey", "4-bit grey", "16-bit colour"],
)
def test_a_transparent_colour_at_other_depths(depth, colour, row, transparent, shown):
    data = png(32, 32, (b"\0" + row) * 32, depth, colour, chunk(b"tRNS", transparent))
    assert read(data).pixels()[5, :2].tolist() == [[shown] * 3, [255] * 3]
