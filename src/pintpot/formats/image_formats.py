"""Naming an unsupported image format (not PNG, JPEG or WebP) from a file's first bytes."""

import re

HEAD_BYTES = 256

_STARTS = {
    rb"GIF8": "a GIF",
    rb"BM": "a BMP",
    rb"II\*\0|MM\0\*": "a TIFF",
    rb"\0\0\x01\0": "an icon file",
    rb"%PDF": "a PDF",
    rb"....ftyp": "a HEIC, AVIF or video file",
    rb"\xff\x0a|\0\0\0\x0cJXL ": "JPEG XL",
    rb"(\xef\xbb\xbf)?\s*<": "SVG, HTML or XML",
}


def unsupported_format(data: bytes) -> str | None:
    head = data[:HEAD_BYTES]
    return next((kind for start, kind in _STARTS.items() if re.match(start, head, re.DOTALL)), None)
