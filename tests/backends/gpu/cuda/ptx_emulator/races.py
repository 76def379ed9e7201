"""Finds accesses to one place, at least one of them a store, that nothing puts in order.

Two accesses are in order if one thread makes both, if their block or their warp passes a barrier
between them, or if the first one's block then passes a barrier and releases a counter, which the
second one's block acquires before a barrier of its own. A warp's threads need not run in step.
"""

from typing import NamedTuple

import numpy as np

MAX_THREADS = 1024
LINE = 16  # bytes of the widest access


class Access(NamedTuple):
    """One instruction's, in any number of threads."""

    text: str
    size: int
    offsets: np.ndarray
    threads: np.ndarray  # MAX_THREADS * the block's number + the thread's
    stored: np.ndarray | None  # [threads, size] bytes, or None for a load
    barriers: int  # that its blocks had passed
    warp_barriers: int
    clock: np.ndarray  # it follows what each block did while it had passed fewer barriers than this
    early: bool  # the launch before may still be running
    number: int = 0  # among its launch's accesses to global memory


class Race(NamedTuple):
    first: Access
    second: Access
    threads: np.ndarray  # of the first
    between_blocks: bool

    def __str__(self):
        who = "blocks" if self.between_blocks else "a block's threads"
        return f"a race between {who}: `{self.first.text}` and `{self.second.text}`"


def lines_stored(stores, memory_bytes):
    lines = np.zeros(memory_bytes // LINE + 1, bool)
    for store in stores:
        lines[store.offsets // LINE] = True
    return lines


def contested(accesses, memory_bytes):
    """Without the loads of what no store touches, or only those that their clock says are done."""
    stores, lines = [each for each in accesses if each.stored is not None], {}
    for each in accesses:
        if each.stored is not None:
            yield each
            continue
        if (key := id(each.clock)) not in lines:
            unordered = [
                store
                for store in stores
                if (each.clock[store.threads // MAX_THREADS] <= store.barriers).any()
            ]
            lines[key] = lines_stored(unordered, memory_bytes)
        if (hit := lines[key][each.offsets // LINE]).any():
            yield each._replace(offsets=each.offsets[hit], threads=each.threads[hit])


def find_races(accesses):
    """`accesses` are in the order in which they ran. Stores of equal bytes do not race."""
    if all(each.stored is None for each in accesses):
        return []
    access, places, threads, values = _by_place(accesses)
    first, second = _neighbours(places, np.array([a.stored is not None for a in accesses])[access])
    is_load = np.array([each.stored is None for each in accesses])[access]
    differ = is_load[first] | is_load[second] | (values[first] != values[second])
    conflicts = differ & (threads[first] != threads[second])
    first, second = first[conflicts], second[conflicts]

    barriers = np.array([each.barriers for each in accesses])[access]
    clocks, block = np.stack([each.clock for each in accesses]), threads // MAX_THREADS
    apart = block[first] != block[second]
    passed = np.where(apart, clocks[access[second], block[first]], barriers[second])
    syncs, warp = np.array([each.warp_barriers for each in accesses])[access], threads // 32
    by_warp = (warp[first] == warp[second]) & (syncs[first] < syncs[second])
    races = (barriers[first] >= passed) & ~by_warp
    together = (access[first] == access[second]) & (warp[first] == warp[second])
    races[together] &= ~_differ_by_rounding(values[first[together]], values[second[together]])
    first, second, apart = first[races], second[races], apart[races]
    pairs = access[first] * len(accesses) + access[second]
    return [
        Race(
            *(accesses[index] for index in divmod(pair, len(accesses))),
            threads[first[pairs == pair]],
            apart[pairs == pair].any(),
        )
        for pair in np.unique(pairs)
    ]


def _differ_by_rounding(a, b):
    """A warp's threads store their copies of one sum, which fused multiplies round differently."""
    if a.itemsize < 4:
        return np.zeros(len(a), bool)
    with np.errstate(all="ignore"):
        floats = (each[:, None].view(np.float32) for each in (a, b))
        return np.isclose(*floats, rtol=1e-3, atol=0).all(axis=1)


def _by_place(accesses):
    """Cut into pieces of one size, and sorted by place and then time, as four columns."""
    unit, columns = min(each.size for each in accesses), []
    for index, each in enumerate(accesses):
        places = (each.offsets[:, None] + np.arange(0, each.size, unit)).ravel()
        data = np.zeros(places.size * unit, np.uint8) if each.stored is None else each.stored
        threads, values = each.threads.repeat(each.size // unit), data.ravel().view(f"V{unit}")
        columns.append((np.full(places.size, index), places, threads, values))
    access, places, threads, values = map(np.concatenate, zip(*columns, strict=True))
    order = places.argsort(kind="stable")
    return access[order], places[order], threads[order], values[order]


def _neighbours(places, is_store):
    """Each access with its place's last store, and each load with the next. The rest follow."""
    stores, loads = np.flatnonzero(is_store), np.flatnonzero(~is_store)
    following = stores.searchsorted(loads)
    has_last, has_next = following > 0, following < len(stores)
    first = np.concatenate([stores[:-1], stores[following[has_last] - 1], loads[has_next]])
    second = np.concatenate([stores[1:], loads[has_last], stores[following[has_next]]])
    same = places[first] == places[second]
    return first[same], second[same]
