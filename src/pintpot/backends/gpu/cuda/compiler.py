"""Compiles kernels in worker processes, and keeps the binaries on disk.

Triton runs only in the workers, so a later start never imports it.
"""

import hashlib
import json
import os
import pickle
import re
import sys
import tempfile
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from queue import Empty, SimpleQueue
from subprocess import PIPE, Popen
from typing import Any, NamedTuple

from pintpot.backends.gpu.cuda.launch import TritonKernel, map_nested, resolve
from pintpot.core.cache_dir import cache_dir
from pintpot.errors import GpuStartError, SettingsError
from pintpot.formats.output_file import write_cache_file

FORMAT = 1
MAX_WORKERS = 16


class CompileTarget(NamedTuple):
    backend: str  # "cuda" or "hip"
    arch: int | str  # 86, or "gfx1100"


class Binary(NamedTuple):
    entry: str
    parameters: tuple[str, ...]  # in the order that it takes them
    shared_bytes: int
    awaits: bool  # it waits for the kernel before it, and so may be launched early
    code: bytes


def missing() -> str | None:
    """What to install, if anything."""
    try:
        metadata.version("triton")
    except metadata.PackageNotFoundError:
        return 'GPU support is not installed. In pintpot\'s folder, run: pip install ".[gpu]"'
    return None


@cache
def fingerprint() -> str:
    """Of everything that decides what a kernel compiles to."""
    digest = hashlib.sha256(f"{FORMAT} {metadata.version('triton')}".encode())
    for source in sources():
        digest.update(source.read_bytes())
    return digest.hexdigest()[:16]


def sources() -> list[Path]:
    """The kernels, and every module whose constants they compile in."""
    here = Path(__file__).parent
    ours = "../weight_layout.py", "compiler.py", "launch.py", "sizes.py", "../executor/tables.py"
    shared = "core/step.py", "core/kv_codecs.py", "formats/quants.py", "formats/turboquant.py"
    return [
        *sorted(here.glob("kernels/*.py")),
        *((here / name).resolve() for name in ours),
        *(here.parents[2] / name for name in shared),
    ]


def kernel_folder() -> Path:
    return cache_dir() / "kernels" / fingerprint()


def compile_kernels(
    kernels: Collection[TritonKernel], target: CompileTarget
) -> dict[TritonKernel, Binary]:
    if problem := kernels and missing():
        raise SettingsError(problem)
    binaries = {kernel: found for kernel in kernels if (found := _read(_path(kernel, target)))}
    if wanted := [kernel for kernel in kernels if kernel not in binaries]:
        for kernel, binary in _build(wanted, target):
            binaries[kernel] = binary
            _write(_path(kernel, target), binary)
    return binaries


def _path(kernel: TritonKernel, target: CompileTarget) -> Path:
    digest = hashlib.sha256(repr(kernel).encode()).hexdigest()[:24]
    return kernel_folder() / f"{target.arch}-{kernel.name.rpartition('+')[2]}-{digest}.bin"


def _read(path: Path) -> Binary | None:
    """A file is a line with the checksum of the rest, a line of JSON, and the code."""
    with suppress(OSError):
        checksum, _, rest = path.read_bytes().partition(b"\n")
        if checksum.decode("latin-1") == hashlib.sha256(rest).hexdigest():
            line, _, code = rest.partition(b"\n")
            entry, parameters, shared_bytes, awaits = json.loads(line)
            return Binary(entry, tuple(parameters), shared_bytes, awaits, code)
    return None


def _write(path: Path, binary: Binary) -> None:
    rest = json.dumps(binary[:-1]).encode() + b"\n" + binary.code
    with suppress(OSError):  # without a cache, the next start compiles again
        path.parent.mkdir(parents=True, exist_ok=True)
        write_cache_file(path, hashlib.sha256(rest).hexdigest().encode(), b"\n", rest)


def _build(
    kernels: list[TritonKernel], target: CompileTarget
) -> Iterator[tuple[TritonKernel, Binary]]:
    from rich.console import Console
    from rich.progress import track

    waiting: SimpleQueue[TritonKernel] = SimpleQueue()
    done: SimpleQueue[tuple[TritonKernel, Binary | str]] = SimpleQueue()
    for kernel in kernels:
        waiting.put(kernel)

    def work() -> None:
        kernel = kernels[0]
        try:
            with _worker() as worker:
                assert worker.stdin and worker.stdout
                while True:
                    kernel = waiting.get_nowait()
                    pickle.dump((kernel, tuple(target)), worker.stdin)
                    worker.stdin.flush()
                    result = pickle.load(worker.stdout)
                    done.put((kernel, result if isinstance(result, str) else Binary(*result)))
        except Empty:
            pass
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            done.put((kernel, f"the compiler stopped ({error})"))

    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    workers, console = min(cores, MAX_WORKERS, -(-len(kernels) // 2)), Console(stderr=True)
    label = f"Compiling {len(kernels)} GPU kernels, once"
    if not console.is_terminal:
        console.print(f"pintpot: {label}.", highlight=False)
    with ThreadPoolExecutor(workers) as pool:
        try:
            for _ in range(workers):
                pool.submit(work)
            for _ in track(kernels, label, console=console, disable=not console.is_terminal):
                kernel, result = done.get()
                if isinstance(result, str):
                    raise GpuStartError(
                        f"GPU kernel {kernel.name} does not compile for {target.arch}: {result}",
                        "Use --device cpu, and please report this.",
                    )
                yield kernel, result
        finally:
            with suppress(Empty):
                while True:
                    waiting.get_nowait()


@contextmanager
def _worker() -> Iterator[Popen[bytes]]:
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    with tempfile.TemporaryDirectory() as folder:
        # Triton's own cache would not notice a change in the layouts, and we keep what we need.
        environment |= {"TRITON_CACHE_DIR": folder, "PYTHONPATH": os.pathsep.join(sys.path)}
        command = [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"]
        with Popen(command, stdin=PIPE, stdout=PIPE, env=environment) as worker:
            yield worker


def compile_here(kernel: TritonKernel, target: CompileTarget) -> Binary:
    import triton
    from triton.backends.compiler import GPUTarget

    function, constants, names = resolve(
        kernel, int(target.arch) if target.backend == "cuda" else 0
    )

    def as_constant(parts: list[object]) -> object:
        whole = triton.language.tuple(parts)
        whole.cache_key = repr(kernel)
        return whole

    def wrapped(value: object) -> object:  # Triton wants each thing in a tuple wrapped
        return map_nested(triton.language.constexpr, value, as_constant)

    for key, value in constants.items():
        if key == "CONSTANTS":  # each becomes an argument, and so is wrapped whole too
            each = ([triton.language.constexpr(wrapped(c)) for c in part] for part in value)
            constants[key] = as_constant([as_constant(part) for part in each])
        elif isinstance(value, tuple):
            constants[key] = wrapped(value)
    paths = dict(_paths(tuple(names.get(key) for key in function.arg_names)))
    types = {key: kind for key, kind, _ in kernel.signature}
    aligned = {
        paths[key]: [["tt.divisibility", 16]] for key, _, multiple in kernel.signature if multiple
    }
    signature = {
        key: map_nested(types.get, names[key]) if key in names else "constexpr"
        for key in function.arg_names
    }
    options = {"num_warps": kernel.warps, "num_stages": kernel.stages}
    if kernel.registers and target.backend == "cuda":
        options["maxnreg"] = kernel.registers
    built = triton.compile(
        triton.compiler.ASTSource(function, signature, constants, aligned),
        target=GPUTarget(*target, 32),
        options=options,
    )
    # Triton's own launcher would supply both. Ours passes no scratch, and the warps asked for.
    assert not getattr(built.metadata, "global_scratch_size", 0), "it needs scratch memory"
    assert built.metadata.num_warps == kernel.warps, "it needs more warps"
    # Triton 3.6 multiplies wrongly if four threads' runs of an operand exceed its depth.
    for depth, run in re.findall(r"tt\.dot .*\* tensor<(\d+)x.*kWidth = (\d+)", built.asm["ttgir"]):
        assert target.backend != "cuda" or int(depth) >= 4 * int(run), "a product is too shallow"
    awaits = "griddepcontrol.wait" in built.asm.get("ptx", "")
    return Binary(built.metadata.name, tuple(paths), built.metadata.shared, awaits, built.kernel)


def _paths(names: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Each name within nested tuples, in order, and the indices that lead to it."""
    if isinstance(names, tuple):
        for index, each in enumerate(names):
            yield from _paths(each, (*path, index))
    elif names:
        yield names, path


def serve() -> None:
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the compiler prints must not mix with the results
    with suppress(EOFError, KeyboardInterrupt, BrokenPipeError):
        while True:
            kernel, target = pickle.load(sys.stdin.buffer)
            try:
                result: object = tuple(compile_here(kernel, CompileTarget(*target)))
            except Exception as error:
                while error.__cause__:
                    error = error.__cause__  # type: ignore[assignment]
                result = f"{type(error).__name__}: {error}"
            pickle.dump(result, results)
            results.flush()
