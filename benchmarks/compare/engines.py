"""Starts each engine in a process of its own, and times it."""

import http.client
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from pintpot.plan.search import kv_pairs

PINTPOT = (sys.executable, "-c", "import sys, pintpot.cli; sys.exit(pintpot.cli.main())")
PATIENCE = 1800  # seconds
# Qwen's own settings. Greedy decoding of random weights can repeat one token, whose experts would
# then stay in the CPU's cache.
SAMPLING = {"temperature": 1.0, "top_k": 20, "top_p": 0.95, "presence_penalty": 1.5, "seed": 0}


class BenchError(Exception):
    """An engine did not do the work that was asked."""


@dataclass(frozen=True)
class Setup:
    model: Path
    threads: int
    ctx_size: int
    kv_type: str = "f16"
    ubatch_size: int = 0  # by default, each engine's own


class Work(NamedTuple):
    prompt: list[int]
    decode: list[int]  # an engine that samples its own tokens decodes as many


class Seconds(NamedTuple):
    prefill: float
    decode: float


Timer = Callable[[Work], Seconds]


@contextmanager
def pintpot(setup: Setup) -> Iterator[Timer]:
    """Through the server, by the client's clock: sampling and HTTP count against us."""
    with server(setup) as port:
        yield lambda work: complete(port, work)


def server(setup: Setup) -> AbstractContextManager[int]:
    """`pintpot serve`, without speculation. Yields its port."""
    command = [*PINTPOT, "serve", "-m", str(setup.model), "-t", str(setup.threads)]
    command += ["-c", str(setup.ctx_size), *kv_pairs.as_flags((setup.kv_type,) * 2).split()]
    command += ["-ub", str(setup.ubatch_size)] if setup.ubatch_size else []
    return serving("pintpot", [*command, "--spec-type", "none", "--repack", "--cache-disk", "0"])


@contextmanager
def serving(name: str, command: list[str]) -> Iterator[int]:
    """Starts a server that takes llama-server's flags, on loopback. Yields its port."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with _process(name, command, piped=False) as process:
        deadline = time.monotonic() + PATIENCE
        while not _healthy(port):
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchError("it did not become ready")
            time.sleep(0.02)
        yield port


@contextmanager
def llama_cpp(setup: Setup, python: str) -> Iterator[Timer]:
    script = Path(__file__).with_name("llama_worker.py")
    command = [python, str(script), str(setup.model), str(setup.threads), str(setup.ctx_size)]
    command.append(str(setup.ubatch_size or 512))
    with _process("llama.cpp", command, piped=True) as worker:

        def timer(work: Work) -> Seconds:
            print(json.dumps(work._asdict()), file=worker.stdin, flush=True)
            return Seconds(*json.loads(_read_line(worker)))

        _read_line(worker)
        yield timer


def ik_llama_cpp(setup: Setup, program: str, repack: int, work: Work) -> Seconds:
    """Its llama-bench warms up and draws tokens by itself, and decodes at depth 0."""
    command = [program, "-m", str(setup.model), "-t", str(setup.threads), "-rtr", str(repack)]
    command += ["-p", str(len(work.prompt)), "-n", str(len(work.decode))]
    command += ["-fa", "1", "-r", "1", "-o", "json"]
    if setup.ubatch_size:
        command += ["-ub", str(setup.ubatch_size), "-b", str(max(setup.ubatch_size, 2048))]
    with _process("ik_llama.cpp", command, piped=True) as bench:
        output, _ = bench.communicate(timeout=PATIENCE)
        if bench.returncode:
            raise BenchError(f"it exited with status {bench.returncode}")
        prefill, decode = (test["avg_ns"] / 1e9 for test in json.loads(output))
    return Seconds(prefill, decode)


@contextmanager
def ik_sweep(setup: Setup, bench: str, work: Work) -> Iterator[Callable[[int], Seconds]]:
    """Yields a function that lets llama-sweep-bench run on to a depth, and gives its times there.

    The program times every other batch. It is paused in the untimed ones, while others run.
    """
    program = Path(bench).resolve().with_name("llama-sweep-bench")
    command = [str(program), "-m", str(setup.model.resolve()), "-t", str(setup.threads), "-rtr"]
    command += [
        "-c",
        str(setup.ctx_size),
        "-ub",
        str(len(work.prompt)),
        "-n",
        str(len(work.decode)),
    ]
    command += ["-ctk", setup.kv_type, "-ctv", setup.kv_type, "-fa", "on"]
    command += ["--sweep-stride", "2", "--output-format", "jsonl"]
    with (
        tempfile.TemporaryDirectory() as folder,  # for the log that it writes
        _process("ik_llama.cpp", command, piped=True, merged=True, folder=folder) as sweep,
    ):

        def run_to(depth: int) -> Seconds:
            psutil.Process(sweep.pid).resume()
            while f'"n_kv": {depth},' not in (line := _read_line(sweep)):
                pass
            psutil.Process(sweep.pid).suspend()
            row = json.loads(line)
            return Seconds(row["t_pp"], row["t_tg"])

        psutil.Process(sweep.pid).suspend()
        yield run_to


@contextmanager
def _process(
    name: str, command: list[str], piped: bool, merged: bool = False, folder: str | None = None
) -> Iterator["subprocess.Popen[str]"]:
    """Ends the process on leaving, and adds the end of its log to any failure."""
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        try:
            stdout = subprocess.PIPE if piped else log
            with subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=stdout,
                stderr=subprocess.STDOUT if merged else log,
                cwd=folder,
                text=True,
                errors="replace",
            ) as process:
                try:
                    yield process
                finally:
                    process.kill()
        except (BenchError, OSError, ValueError, http.client.HTTPException) as error:
            log.seek(0)
            raise BenchError(f"{name} failed: {error}\n{log.read()[-2000:]}") from error


def _read_line(worker: "subprocess.Popen[str]") -> str:
    if not (worker.stdout and (line := worker.stdout.readline())):
        raise BenchError("it exited")
    return line


def _healthy(port: int) -> bool:
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except ConnectionError:
            return False


def complete(port: int, work: Work, cached: int | None = None) -> Seconds:
    """`cached` is how much of the prompt the server must still have. None turns its cache off."""
    wanted = 1 + len(work.decode)  # the first comes from the prefill
    body = {"prompt": work.prompt, "n_predict": wanted, "stream": True, **SAMPLING}
    body |= {"ignore_eos": True, "cache_prompt": cached is not None, "return_tokens": True}
    arrivals: list[float] = []
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
        began = time.perf_counter()
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/completion", json.dumps(body), headers)
        response = connection.getresponse()
        if response.status != 200:
            raise BenchError(f"it answered {response.status}: {response.read().decode()}")
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            if not (event := json.loads(line[6:])).get("stop"):
                arrivals += [time.perf_counter()] * len(event.get("tokens", ()))
            elif (found := event["timings"]["cache_n"]) != (cached or 0):
                raise BenchError(f"it took {found} tokens from its cache, not {cached or 0}")
    if len(arrivals) != wanted:
        raise BenchError(f"it sent {len(arrivals)} tokens, not {wanted}")
    return Seconds(arrivals[0] - began, arrivals[-1] - arrivals[0])
