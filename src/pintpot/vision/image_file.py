"""Opening a PNG, JPEG or WebP file that anyone may have sent, within limits of memory and time."""

import io
import re
from itertools import islice
from typing import TYPE_CHECKING

from pintpot.errors import RequestError
from pintpot.formats.image_formats import unsupported_format

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_FILE_BYTES = 32 << 20
MAX_PIXELS = 52_000_000  # a phone's 50-megapixel photo has a little more than its name says
MAX_COSTLY_PIXELS = 30_000_000  # for WebP and CMYK, whose decoders take up to 17 bytes a pixel
MAX_ASPECT = 200  # the model's own limit
MAX_SCANS = 100  # of a progressive JPEG, each a pass over all pixels; encoders write about ten
MAX_READS = 100_000  # eight times what the largest PNG needs

DECODING_BYTES = 10 * MAX_PIXELS + MAX_FILE_BYTES
"""The most that decoding takes. A progressive JPEG holds six bytes a pixel beside the four."""

_SCAN = re.compile(rb"\xff\xda\x00(\x08\x01|\x0a\x02|\x0c\x03|\x0e\x04)")
_PACKED_METADATA = (b"zTXt", b"iTXt", b"iCCP")


class _LimitedReader(io.BytesIO):
    """Pillow walks through padding byte by byte, which for megabytes takes many seconds."""

    reads = 0

    def read(self, size: int | None = -1) -> bytes:
        self.reads += 1
        if self.reads > MAX_READS:
            raise ValueError("it is mostly padding")
        return super().read(size)


def check_file_size(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise RequestError(
            f"The image has {size:,} bytes, and the limit is {MAX_FILE_BYTES >> 20} MiB. "
            "Scale it down, or save it as JPEG."
        )


def open_image(data: bytes) -> "Image":
    """Reads only the header. Raises RequestError, or if that is damaged whatever Pillow does."""
    # Not through `Image.open`, which has many more parsers and a global limit on size.
    from PIL import JpegImagePlugin, PngImagePlugin, WebPImagePlugin
    from PIL.Image import DecompressionBombError

    image: Image
    if data.startswith(b"\x89PNG"):
        image = PngImagePlugin.PngImageFile(_LimitedReader(data))
    elif data.startswith(b"\xff\xd8\xff"):
        if next(islice(_SCAN.finditer(data), MAX_SCANS, None), None):
            raise ValueError(f"it has more than {MAX_SCANS} scans")
        image = JpegImagePlugin.JpegImageFile(_LimitedReader(data))
    elif data.startswith(b"RIFF") and data[8:12] == b"WEBP":
        try:
            image = WebPImagePlugin.WebPImageFile(_LimitedReader(data))
        except DecompressionBombError:
            raise _too_large("far too large", MAX_COSTLY_PIXELS) from None
    else:
        kind = unsupported_format(data) or ("of no known format" if data else "empty")
        raise RequestError(f"The image is {kind}. Send a PNG, JPEG or WebP file.")
    _check_size(image)
    return image


def without_metadata(png: bytes) -> bytes:
    """Drops the chunks that may unpack to more than Pillow allows. None of them has pixels."""
    kept, at = [png[:8]], 8
    for _ in range(MAX_READS):
        end = at + 12 + int.from_bytes(png[at : at + 4], "big")
        if png[at + 4 : at + 8] not in _PACKED_METADATA:
            kept.append(png[at:end])
        if (at := end) >= len(png):
            break
    return b"".join(kept)


def _check_size(image: "Image") -> None:
    width, height = image.size
    size = f"{width:,} x {height:,} pixels"
    limit = MAX_COSTLY_PIXELS if image.format == "WEBP" or image.mode == "CMYK" else MAX_PIXELS
    if width * height > limit:
        raise _too_large(size, limit)
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise RequestError(
            f"The image is {size}, and one side may be at most {MAX_ASPECT} times the other. "
            "Crop it, or pad it."
        )


def _too_large(size: str, limit: int) -> RequestError:
    return RequestError(
        f"The image is {size}, and the limit for its format is {limit // 10**6} million pixels. "
        "Scale it down."
    )
