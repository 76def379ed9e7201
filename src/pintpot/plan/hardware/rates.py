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
from pintpot.core.units import MIB
from pintpot.plan.hardware.host import probe

LEAST_BYTES, MOST_BYTES = 4 * MIB, 256 * MIB
ROUNDS = 3
QUIET_SHARE = 0.8  # of a core, that a thread gets unless the machine is busy
BUSY_SECONDS, QUIET_SECONDS = 600, 365 * 86400  # for which a measurement is kept

ZEN3_MULTIPLY_RATE = 51e9


class Rates(NamedTuple):
    bandwidth: float | None  # bytes/s; None if there was no room to measure it
    multiply_rate: float  # float32 products a second, on one core


class _StoredRates(NamedTuple):
    bandwidth: float
    multiply_rate: float
    until: float


def measured(threads: int, size: int = MOST_BYTES) -> Rates:
    """A model whose `size` fits in the processor's caches is read at their speed, as is this."""
    size = min(MOST_BYTES, max(LEAST_BYTES, 1 << (size - 1).bit_length()))
    kept, key = _read(), f"{threads} threads, {size} bytes"
    if key in kept and time.time() < kept[key].until:
        return Rates(kept[key].bandwidth, kept[key].multiply_rate)
    size = min(size, probe().available_ram // 2)
    bandwidth, rounds = 0.0, []
    for _ in range(ROUNDS):  # in turns, so that one slow moment does not spoil either
        bandwidth = max(bandwidth, backends.ram_bandwidth(threads, size) or 0)
        rounds += [_multiply(), _multiply()]
    multiply_rate = max(rate / share for rate, share in rounds)
    if bandwidth:
        is_quiet = min(share for _, share in rounds) > QUIET_SHARE
        until = time.time() + (QUIET_SECONDS if is_quiet else BUSY_SECONDS)
        _write(kept | {key: _StoredRates(bandwidth, multiply_rate, until)})
    return Rates(bandwidth or None, multiply_rate)


def forget() -> None:
    with suppress(OSError):
        _path().unlink()


def _multiply() -> tuple[float, float]:
    """Products a second, and the share of a core that other programs left for them."""
    from pintpot import _native

    began, began_on_cpu = time.perf_counter(), time.process_time()
    rate = _native.multiply_rate(1, 1)
    taken, on_cpu = time.perf_counter() - began, time.process_time() - began_on_cpu
    is_fine_grained = os.name == "posix" and on_cpu > 0  # Windows counts in ticks of 16 ms
    return rate, min(1, on_cpu / taken) if is_fine_grained else 1


def _user() -> int:
    return os.getuid() if hasattr(os, "getuid") else 0


def _path() -> Path:
    return Path(tempfile.gettempdir()) / f"pintpot-rates-{_user()}.json"


def _read() -> dict[str, _StoredRates]:
    """Empty if the file is missing, damaged or another user's."""
    try:
        status = _path().lstat()
        if status.st_uid != _user() or not stat.S_ISREG(status.st_mode):
            return {}
        kept = {key: _StoredRates(*each) for key, each in json.loads(_path().read_bytes()).items()}
        is_sound = all(1 < figure < math.inf for each in kept.values() for figure in each)
    except (OSError, ValueError, TypeError, AttributeError):
        return {}
    return kept if is_sound else {}


def _write(kept: dict[str, _StoredRates]) -> None:
    with suppress(OSError), tempfile.TemporaryDirectory() as folder:
        whole = Path(folder) / "rates.json"
        whole.write_text(json.dumps(kept))
        whole.replace(_path())
