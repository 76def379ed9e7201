"""The cores and memory that this process may really use, inside a container too."""

import ctypes
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from pintpot.backends.cpu import instruction_sets


@dataclass(frozen=True)
class Hardware:
    cores: int  # physical, and not slow: a second thread on a core adds no memory bandwidth
    available_ram: int  # bytes, counting file cache that the kernel would give up
    wsl: bool = False
    instruction_set: str = "avx2"  # of the CPU kernels


def probe(root: Path = Path("/")) -> Hardware:
    """`root` is where /proc and /sys are found."""
    if hasattr(os, "sched_getaffinity"):
        cores = physical_cores(fast_cpus(os.sched_getaffinity(0), root), root)
    else:
        cores = _apple_performance_cores() or psutil.cpu_count(logical=False) or os.cpu_count() or 1
    cores = min([cores, *cpu_quotas(root)])
    ram = min([psutil.virtual_memory().available, *memory_headrooms(root)])
    wsl = "microsoft" in read_text(root / "proc/sys/kernel/osrelease").lower()
    return Hardware(cores, ram, wsl, instruction_sets()[0])


def fast_cpus(cpus: Iterable[int], root: Path) -> list[int]:
    """Those that are over half as fast as the fastest.

    Threads take tasks as they finish them, so a slower core still helps. One that is far slower
    adds less than is lost in waiting for its last task.
    """
    cpus = list(cpus)
    for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"):
        texts = [read_text(root / f"sys/devices/system/cpu/cpu{cpu}/{name}") for cpu in cpus]
        if all(map(str.isdigit, texts)) and len(set(texts)) > 1:
            fastest = max(map(int, texts))
            return [cpu for cpu, text in zip(cpus, texts, strict=True) if 2 * int(text) > fastest]
    return cpus


def _apple_performance_cores() -> int:
    """0 on any other machine. An efficiency core there is about a third as fast."""
    count = ctypes.c_int()
    if sys.platform == "darwin":
        size = ctypes.c_size_t(ctypes.sizeof(count))
        name, none = b"hw.perflevel0.physicalcpu", ctypes.c_size_t()
        ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, none)
    return count.value


def physical_cores(cpus: Iterable[int], root: Path) -> int:
    folder = root / "sys/devices/system/cpu"
    return len(
        {read_text(folder / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in cpus}
    )


def cpu_quotas(root: Path) -> Iterator[int]:
    """Each enclosing cgroup's quota in whole cores, rounded down: a throttled thread stalls all."""
    for group in _cgroups(root, "cpu"):
        quota, _, period = read_text(group / "cpu.max").partition(" ")
        quota = quota or read_text(group / "cpu.cfs_quota_us")
        period = period or read_text(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            yield max(1, int(quota) // int(period))


def memory_headrooms(root: Path) -> Iterator[int]:
    """The bytes left under each enclosing cgroup's limit."""
    for group in _cgroups(root, "memory"):
        limit = read_text(group / "memory.max") or read_text(group / "memory.limit_in_bytes")
        used = read_text(group / "memory.current") or read_text(group / "memory.usage_in_bytes")
        if limit.isdigit() and used.isdigit():
            stat = dict(line.split() for line in read_text(group / "memory.stat").splitlines())
            # Version 1 counts the groups below only in its total_ keys.
            cache = sum(
                int(stat.get(f"total_{key}", stat.get(key, "0")))
                for key in ("active_file", "inactive_file")
            )
            yield max(0, int(limit) - int(used) + cache)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and those above it, in version 1 or 2. Some may not be visible."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / (controller if controllers else "")
            group = Path(path.lstrip("/"))
            yield from (mount / each for each in (group, *group.parents))


def read_text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
