"""Runs an engine in a process of its own, so that a crash or a hang costs only its turn."""

import ctypes
import json
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pynvml

from benchmarks.compare.engines import BenchError
from benchmarks.gpu.work import Record
from pintpot.backends.gpu.vulkan.physical import physical_devices
from pintpot.plan.hardware import vulkan

ROOT = Path(__file__).resolve().parents[2]
POLL_SECONDS = 0.1


@dataclass
class Peak:
    """Bytes, sampled. VRAM is the rise over all GPUs, since containers hide whose it is."""

    vram: int = 0
    ram: int = 0


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def gpu_memory() -> tuple[int, int]:
    """Bytes used and free over all GPUs; zeros without a driver."""
    try:
        pynvml.nvmlInit()
        handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
        gpus = [pynvml.nvmlDeviceGetMemoryInfo(handle) for handle in handles]
    except pynvml.NVMLError:
        return _vulkan_memory()
    return sum(gpu.used for gpu in gpus), sum(gpu.free for gpu in gpus)


def _vulkan_memory() -> tuple[int, int]:
    """What other processes hold comes off a heap's budget."""
    found = vulkan.detect().gpus
    heaps = [heap for gpu in found for heap in physical_devices()[gpu.index].usable_heaps()]
    return sum(heap.size - heap.free for heap in heaps), sum(heap.free for heap in heaps)


def run(
    command: Sequence[str],
    on_record: Callable[[Record], object],
    deadline: float,
    environment: Mapping[str, str] | None = None,
    quiet: bool = False,
) -> Peak:
    """Hand over each line of JSON as it is printed. `deadline` is a time.monotonic()."""
    if time.monotonic() > deadline:
        raise BenchError("it was not started, since --timeout had passed")
    peak, idle, ended = Peak(), gpu_memory()[0], threading.Event()

    def watch() -> None:
        while not ended.wait(POLL_SECONDS):
            peak.vram = max(peak.vram, gpu_memory()[0] - idle)
            with suppress(psutil.Error):
                peak.ram = max(peak.ram, psutil.Process(process.pid).memory_info().rss)
            if time.monotonic() > deadline:
                process.kill()

    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=log if quiet else None,
            cwd=ROOT,
            env=environment,
            errors="replace",
        ) as process,
    ):
        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            for line in process.stdout or ():
                if line.startswith("{"):
                    on_record(json.loads(line))
            process.wait()
        finally:
            ended.set()
            watcher.join()
            process.kill()
        if process.returncode and time.monotonic() > deadline:
            raise BenchError("it was stopped at --timeout")
        if process.returncode:
            log.seek(0)
            raise BenchError(f"it exited with status {process.returncode}\n{log.read()[-1500:]}")
    return peak
