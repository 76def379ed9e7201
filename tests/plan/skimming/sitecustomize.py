"""On PYTHONPATH, lets a server fill a whole context in seconds instead of hours.

Past its first 2,048 tokens, a prompt's pages are copies of the first. Only its end is computed.
"""

from dataclasses import replace

import numpy as np

from pintpot.backends.cpu import CpuBackend
from pintpot.core.step import PAGE_TOKENS

COMPUTED, LAST = 2048, 16
compute = CpuBackend.step


def step(backend, spans):
    (span,) = spans
    if span.start < COMPUTED or len(span.tokens) <= LAST:
        return compute(backend, spans)
    for page in span.pages[span.start // PAGE_TOKENS :]:
        backend.copy_page(span.pages[0], page)
    if not span.outputs:
        return np.empty((0, backend.vocab_size), np.float32)
    start = span.start + len(span.tokens) - LAST
    return compute(backend, [replace(span, tokens=span.tokens[-LAST:], start=start)])


CpuBackend.step = step
