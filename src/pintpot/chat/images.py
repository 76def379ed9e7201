"""Images among a message's parts, in each API's shape."""

import base64
import re
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import unquote_to_bytes

from pintpot.errors import RequestError
from pintpot.formats.image_formats import unsupported_format

IMAGE_PARTS = ("image", "image_url", "input_image")
VISION_START, IMAGE_PAD, VISION_END = "<|vision_start|>", "<|image_pad|>", "<|vision_end|>"
# Where an image stands in a message's text. No text can forge it: surrogates are replaced first.
IMAGE_PLACE = "\ud801"
_DATA_URL = re.compile(r"(?is)\s*data:([^,]{0,200}),(.{0,1000})")

UNREADABLE_IMAGE = "[image left out: it could not be read]"
NO_VISION = (
    "A message has an image, but this model has no vision encoder, and so reads only text. Start "
    "pintpot with --mmproj FILE, which is published beside the model, or leave the image out."
)


def user_message(text: str, images: Sequence[object]) -> dict[str, Any]:
    """The images come first, as in the model's training."""
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, text]}


def is_other_format(source: object) -> bool:
    """Whether it is plainly an image of a kind that pintpot does not read."""
    if not (isinstance(source, str) and (found := _DATA_URL.match(source))):
        return False
    head = unquote_to_bytes(found[2].encode(errors="replace"))
    if found[1].strip().lower().endswith("base64"):
        letters = re.sub(rb"[^\w+/-]", b"", head)
        head = base64.b64decode(letters[: len(letters) // 4 * 4], b"-_")
    return unsupported_format(head) is not None


def image_source(part: Mapping[str, Any]) -> object:
    """A URL, or from Python also bytes, a `Path` or a Pillow image. It is not yet checked."""
    match part:
        case {"source": {"type": "base64", "data": str(data)}} | {"data": str(data)}:  # or MCP's
            return f"data:;base64,{data}"
        case {"source": {"url": str(url)}} | {"image_url": {"url": str(url)} | str(url)}:
            return url
        case {"url": str(url)}:
            return url
        case {"image": image} if image is not None:
            return image
    raise RequestError(
        "An image has no data or URL, and pintpot stores no files. Send it as a data: URL in "
        "'image_url', or to /v1/messages as a base64 'source'."
    )
