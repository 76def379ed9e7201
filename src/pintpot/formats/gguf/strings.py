"""Reading a run of GGUF strings at once. A Python loop over a real vocabulary slows startup."""

import numpy as np


def read_run(window: memoryview, limit: int) -> tuple[list[str], int]:
    """Up to `limit` strings from the start of `window`, and the bytes that they took.

    Each string's u64 length ends in zeros and text has none, so one scan proposes where the
    strings start. Only the proposals that the lengths confirm are taken: the run stops short,
    perhaps at once, at a string that is empty, holds a zero byte or leaves the window.
    """
    raw = np.frombuffer(window, np.uint8)
    zero = raw == 0
    starts = np.flatnonzero(zero[6:-2] & zero[7:-1] & ~zero[8:])[:limit]
    if len(starts) == 0:
        return [], 0
    words = np.ndarray(len(raw) - 7, "<u8", window, strides=(1,))
    ends = starts + 8 + np.minimum(words[starts], len(raw)).astype(np.int64)
    confirmed = (starts == np.append(0, ends[:-1])) & (ends <= len(raw))
    count = int(np.argmin(np.append(confirmed, False)))
    if count == 0:
        return [], 0
    size = int(ends[count - 1])
    keep = np.ones(size, bool)
    for byte in range(7):  # the eighth, a zero, stays as the separator
        keep[starts[:count] + byte] = False
    strings = str(raw[:size][keep][1:].data, "utf-8", "replace").split("\0")
    return (strings, size) if len(strings) == count else ([], 0)
