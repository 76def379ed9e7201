"""A file's bytes as upright RGB pixels of the size that the encoder takes."""

from typing import TYPE_CHECKING

import numpy as np

from pintpot.errors import RequestError
from pintpot.vision.image import Pixels, TokenRange
from pintpot.vision.image_file import open_image, without_metadata

if TYPE_CHECKING:
    from PIL.Image import Image

_ORIENTATION = 0x0112
_PNG_DEPTH = 24  # the byte that has the bits of a sample


def decode(data: bytes, tokens: TokenRange, side: int) -> Pixels:
    """Of an animation, the first frame. Raises RequestError."""
    from PIL.Image import Resampling

    try:
        # Step by step, so that no more than two copies are alive at once.
        image = _loaded(data)
        image = _upright(image)
        image = _eight_bit(image)
        image = _on_white(image)
        rows, columns = tokens.grid(image.height, image.width, side)
        return np.asarray(image.resize((columns * side, rows * side), Resampling.BICUBIC))
    except RequestError:
        raise
    except MemoryError as error:
        raise RequestError("There is no memory to decode the image. Scale it down.") from error
    except Exception as error:  # Pillow's parsers raise many kinds
        reason = str(error).partition("\n")[0][:120] or type(error).__name__
        raise RequestError(
            f"The image is damaged or cut short ({reason}). Save it again, and send the whole file."
        ) from error


def _loaded(data: bytes) -> "Image":
    image: Image | None
    try:
        (image := open_image(data)).load()
    except ValueError as error:
        if "MAX_TEXT" not in str(error):
            raise
        image = None
    if image is None:  # outside the handler, whose traceback holds the first one's pixels
        (image := open_image(without_metadata(data))).load()
    if image.format == "PNG" and "transparency" in image.info:
        _scale_transparency(image, depth=data[_PNG_DEPTH])
    return image


def _scale_transparency(image: "Image", depth: int) -> None:
    """Pillow brings these pixels to eight bits, but not the colour that is transparent."""
    colour = image.info["transparency"]
    if image.mode == "L" and depth < 8 and colour < 1 << depth:
        image.info["transparency"] = colour * 255 // ((1 << depth) - 1)
    elif image.mode == "RGB" and depth == 16:
        image.info["transparency"] = tuple(each >> 8 for each in colour)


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
        turn = turns[image.getexif()[_ORIENTATION]]
    except Exception:  # no tag, or damaged ones, which viewers pass over too
        return image
    return image.transpose(turn)


def _eight_bit(image: "Image") -> "Image":
    """As RGB, or RGBA if any of it may be transparent."""
    from PIL import Image

    if image.mode == "I;16":  # Pillow would clip 16-bit grey, not scale it
        table = ((np.arange(1 << 16) + 128) // 257).astype(np.uint8)
        if (transparent := image.info.get("transparency")) is not None:
            table[transparent] = 255
        image = Image.fromarray(table[np.asarray(image)])
    mode = "RGBA" if image.has_transparency_data else "RGB"
    return image if image.mode == mode else image.convert(mode)


def _on_white(image: "Image") -> "Image":
    from PIL import Image

    if image.mode == "RGB":
        return image
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page
