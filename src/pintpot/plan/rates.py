"""How fast this machine reads RAM and multiplies.

No two measurements agree, so the first is kept, and every later run predicts the same speeds. It
is kept among the temporary files, because it should not outlast the machine's present state.
"""

import json
import math
import os
import stat
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pintpot import backends
from pintpot.plan.hardware import probe
from pintpot.plan.units import MIB

LEAST_BYTES, MOST_BYTES = 4 * MIB, 256 * MIB
MULTIPLY_ROUNDS = 4

ZEN3_MULTIPLY_RATE = 51e9


class Rates(NamedTuple):
    bandwidth: float | None  # bytes/s; None if there was no room to measure it
    multiply_rate: float  # float32 products a second, on one core


def measured(threads: int, size: int = MOST_BYTES) -> Rates:
    """A model whose `size` fits in the processor's caches is read at their speed, as is this."""
    size = min(MOST_BYTES, max(LEAST_BYTES, 1 << (size - 1).bit_length()))
    kept, key = _read(), f"{threads} threads, {size} bytes"
    if key not in kept:
        bandwidth = backends.ram_bandwidth(threads, min(size, probe().available_ram // 2))
        kept[key] = Rates(bandwidth, max(_multiply_rate() for _ in range(MULTIPLY_ROUNDS)))
        if bandwidth:
            _write(kept)
    return kept[key]


def forget() -> None:
    with suppress(OSError):
        _path().unlink()


def _multiply_rate() -> float:
    """By the processor's time, so that other programs' turns on the core do not count."""
    from pintpot import _native

    began, began_on_cpu = time.perf_counter(), time.process_time()
    rate = _native.multiply_rate(1, 1)
    taken, on_cpu = time.perf_counter() - began, time.process_time() - began_on_cpu
    is_fine_grained = os.name == "posix" and on_cpu > 0  # Windows counts in ticks of 16 ms
    return rate * max(1, taken / on_cpu) if is_fine_grained else rate


def _user() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0


def _path() -> Path:
    return Path(tempfile.gettempdir()) / f"pintpot-rates-{_user()}.json"


def _read() -> dict[str, Rates]:
    """Empty if the file is missing, damaged or another user's."""
    try:
        status = _path().lstat()
        if status.st_uid != _user() or not stat.S_ISREG(status.st_mode):
            return {}
        kept = {key: Rates(*pair) for key, pair in json.loads(_path().read_bytes()).items()}
        is_sound = all(rate and 1 < rate < math.inf for pair in kept.values() for rate in pair)
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
    return kept if is_sound else {}


def _write(kept: dict[str, Rates]) -> None:
    with suppress(OSError), tempfile.TemporaryDirectory() as folder:
        whole = Path(folder) / "rates.json"
        whole.write_text(json.dumps(kept))
        whole.replace(_path())
