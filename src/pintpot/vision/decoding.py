"""A file's bytes as upright RGB pixels of the size that the tower takes."""

import io
from typing import TYPE_CHECKING

import numpy as np

from pintpot.errors import RequestError
from pintpot.vision.picture import Pixels, TokenRange

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILE_BYTES = 32 << 20
MAX_PIXELS = 52_000_000  # a phone's 50-megapixel photo has a little more than its name says
MAX_ASPECT = 200  # the model's own limit
DECODING_BYTES = 9 * MAX_PIXELS
"""The most that decoding takes: two copies at four bytes a pixel, and a mask."""

_ORIENTATION = 0x0112
_OTHER_FORMATS = {
    b"GIF8": "a GIF",
    b"BM": "a BMP",
    b"II*\0": "a TIFF",
    b"MM\0*": "a TIFF",
    b"%PDF": "a PDF",
    b"<svg": "an SVG",
    b"<": "HTML or XML",
}


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise RequestError(
            f"The image has {size:,} bytes, and the limit is {MAX_FILE_BYTES >> 20} MiB. "
            "Scale it down, or save it as JPEG."
        )


def decode(data: bytes, tokens: TokenRange, side: int) -> Pixels:
    """Raises RequestError. The size is checked from the header, before any pixel is decoded."""
    from PIL.Image import Resampling

    try:
        image = _open(data)
        _check_size(*image.size)
        image.load()
    except RequestError:
        raise
    except MemoryError as error:
        raise RequestError("There is no memory to decode the image. Scale it down.") from error
    except Exception as error:  # Pillow's parsers raise many kinds
        reason = str(error).partition("\n")[0][:120] or type(error).__name__
        raise RequestError(
            f"The image is damaged or cut short ({reason}). Save it again, and send the whole file."
        ) from error
    image = _upright(image)
    image = _opaque(image)
    rows, columns = tokens.grid(image.height, image.width, side)
    return np.asarray(image.resize((columns * side, rows * side), Resampling.BICUBIC))


def _open(data: bytes) -> "Image":
    """Not through `Image.open`, which has many more parsers and a global limit on size."""
    from PIL import JpegImagePlugin, PngImagePlugin, WebPImagePlugin

    if data.startswith(b"\x89PNG"):
        return PngImagePlugin.PngImageFile(io.BytesIO(data))
    if data.startswith(b"\xff\xd8\xff"):
        return JpegImagePlugin.JpegImageFile(io.BytesIO(data))
    if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        return WebPImagePlugin.WebPImageFile(io.BytesIO(data))
    kinds = (kind for start, kind in _OTHER_FORMATS.items() if data.startswith(start))
    kind = (
        "a HEIC, AVIF or video file" if data[4:8] == b"ftyp" else next(kinds, "of no known format")
    )
    raise RequestError(f"The image is {kind if data else 'empty'}. Send a PNG, JPEG or WebP file.")


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise RequestError(
            f"The image is {width:,} x {height:,} pixels, and the limit is "
            f"{MAX_PIXELS // 10**6} million. Scale it down."
        )
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise RequestError(
            f"The image is {width:,} x {height:,} pixels, and one side may be at most "
            f"{MAX_ASPECT} times the other. Crop it, or pad it."
        )


def _upright(image: "Image") -> "Image":
    from PIL.Image import Transpose

    turns = {
        2: Transpose.FLIP_LEFT_RIGHT,
        3: Transpose.ROTATE_180,
        4: Transpose.FLIP_TOP_BOTTOM,
        5: Transpose.TRANSPOSE,
        6: Transpose.ROTATE_270,
        7: Transpose.TRANSVERSE,
        8: Transpose.ROTATE_90,
    }
    try:
        return image.transpose(turns[image.getexif()[_ORIENTATION]])
    except Exception:  # no tag, or damaged ones, which viewers pass over too
        return image


def _opaque(image: "Image") -> "Image":
    """As RGB, over white where it is transparent."""
    from PIL import Image

    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    image = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
