"""The program that `SubprocessWorker` runs. It imports nothing of pintpot's, to start quickly.

It writes a zero byte when it is ready. Then arguments and results alternate, in marshal's format.
Work that takes too much time, memory or stack ends the process.
"""

import importlib
import marshal
import signal
import sys
import threading
from contextlib import suppress


def _limit(memory_bytes: int) -> None:
    if sys.platform != "win32":
        import resource

        signal.signal(signal.SIGPROF, signal.SIG_DFL)  # the parent may ignore it
        for kind, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, memory_bytes)):
            with suppress(ValueError, OSError):  # it is lower already
                resource.setrlimit(kind, (most, most))


def _max_stack_bytes() -> int:
    """Half of what the parent's threads have, so that what fits here surely fits there."""
    usual = 2 << 20
    if sys.platform != "win32":
        import resource

        if (limit := resource.getrlimit(resource.RLIMIT_STACK)[0]) != resource.RLIM_INFINITY:
            usual = limit
    return usual >> 17 << 16  # in whole pages


def _end_after(cpu_seconds: float) -> None:
    """0 means never. The timer fires even inside one endless operation."""
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)


def _serve(module: str, cpu_seconds: float) -> None:
    handle = importlib.import_module(module).handle
    stdin, stdout = sys.stdin.buffer, sys.stdout.buffer
    stdout.write(b"\0")
    with suppress(EOFError):
        while True:
            stdout.flush()
            message = marshal.load(stdin)
            _end_after(cpu_seconds)
            marshal.dump(handle(*marshal.loads(message)), stdout)
            _end_after(0)


def _main(module: str, seconds: str, memory_bytes: str, stack_bytes: str, *folders: str) -> None:
    sys.path += folders
    _limit(int(memory_bytes))
    if int(stack_bytes):
        threading.stack_size(min(int(stack_bytes), _max_stack_bytes()))
        threading.Thread(target=_serve, args=[module, float(seconds)]).start()
    else:
        _serve(module, float(seconds))


if __name__ == "__main__":
    _main(*sys.argv[1:])
