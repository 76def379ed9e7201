"""python -m benchmarks.overheads: what the server costs outside the kernels.

The model is a stand-in with a vocabulary of Qwen3.6's size, and its steps only sleep. Run it on an
idle machine: any wait for a core counts as overhead.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import psutil

from benchmarks import agent_requests, simulated_gpu
from benchmarks.agent_requests import DIALECTS, Json
from benchmarks.compare.engines import BenchError
from benchmarks.report import spread
from pintpot.core.step import Span
from tools import standin

VOCABULARY = 248_320
CACHED_TOKENS = 100_000
CALLS = 200  # that those tokens are spread over
IDLE_SECONDS = 3.0


class Figure(NamedTuple):
    name: str
    samples: list[float]
    unit: str
    target: str


class _Client:
    def __init__(self, port: int) -> None:
        self._connection = HTTPConnection("127.0.0.1", port, timeout=120)

    def post(self, path: str, body: Json) -> tuple[str, float]:
        """The answer, and the milliseconds from its first byte sent to the last one received."""
        data = json.dumps(body).encode()
        began = time.perf_counter()
        self._connection.request("POST", path, data)
        response = self._connection.getresponse()
        text = response.read().decode()
        if response.status != 200:
            raise BenchError(f"{path} answered {response.status}: {text}")
        return text, 1000 * (time.perf_counter() - began)

    def timings(self, path: str, body: Json) -> tuple[Any, float]:
        text, elapsed = self.post(path, body | {"stream": True})
        return json.loads(re.findall(r'"timings":({.*?})', text)[-1]), elapsed

    def steps(self) -> int:
        self._connection.request("GET", "/props")
        return int(json.load(self._connection.getresponse())["totals"]["steps"])

    def close(self) -> None:
        self._connection.close()


def measure(rounds: int = 5, template: str = "") -> list[Figure]:
    with _server(template) as (client, process):
        return [*_turns(client, rounds), *_tokens(client, rounds), _idle(process)]


def table(figures: list[Figure]) -> str:
    lines = [("Outside the kernels", "Median (range)", "Target"), ("---",) * 3]
    for name, samples, unit, target in figures:
        lines.append((name, f"{spread(samples, 2 if max(samples) < 10 else 0)} {unit}", target))
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _turns(client: _Client, rounds: int) -> Iterator[Figure]:
    """A whole request for one token, less its steps. Each adds a call and its result."""
    reads = agent_requests.reads(CALLS + len(DIALECTS) * rounds, _result_length(client))
    one_token = {"max_tokens": 1}
    count = CALLS
    for path, body in DIALECTS.items():
        client.post(path, body(reads[:count]) | one_token)
        samples = []
        for _ in range(rounds):
            count, before = count + 1, client.steps()
            timings, elapsed = client.timings(path, body(reads[:count]) | one_token)
            if timings["cache_n"] < CACHED_TOKENS:
                raise BenchError(f"{path} reused only {timings['cache_n']} tokens")
            samples.append(elapsed - 1000 * simulated_gpu.STEP_SECONDS * (client.steps() - before))
        name = f"An agent's turn, {timings['cache_n']:,} tokens cached, `{path}`"
        yield Figure(name, samples, "ms", "under 100 ms")


def _result_length(client: _Client) -> int:
    """In characters, for a history of just over `CACHED_TOKENS`."""

    def tokens(characters: int) -> int:
        body = agent_requests.messages(agent_requests.reads(CALLS, characters))
        return int(json.loads(client.post("/v1/messages/count_tokens", body)[0])["input_tokens"])

    bare = tokens(0)
    return int(1000 * (1.02 * CACHED_TOKENS - bare) / (tokens(1000) - bare))


def _tokens(client: _Client, rounds: int) -> Iterator[Figure]:
    """Streamed reasoning, text and a call, with the model's sampling and presence penalty."""
    cases = [(f"`{path}`", path, body) for path, body in DIALECTS.items()]
    cases.append(("under a tool's grammar", cases[0][1], partial(agent_requests.chat, strict=True)))
    for name, path, body in cases:
        samples = []
        for read in agent_requests.reads(rounds, 200):
            asked = body([read._replace(result=f"{name}\n{read.result}")]) | {"max_tokens": 500}
            timings, _ = client.timings(path, asked)
            if not 50 < timings["predicted_n"] < 500:
                raise BenchError(f"The answer {name} left its script")
            samples.append(timings["predicted_per_token_ms"] - _bare_step_ms())
        yield Figure(f"A streamed token, {name}", samples, "ms", "under 0.3 ms")


def _bare_step_ms(steps: int = 25) -> float:
    """A sleep lasts a little longer than it is asked to, which is not the server's doing."""
    model = simulated_gpu.ScriptedModel(VOCABULARY, [0])
    spans = [Span(np.zeros(1, np.int32), 0, np.zeros(1, np.int32), 0)]
    times = []
    for _ in range(steps):
        model.step(spans)
        times.append(time.perf_counter())
    return 1000 * float(np.median(np.diff(times)))


def _idle(process: psutil.Process) -> Figure:
    time.sleep(0.5)
    before = _cpu_seconds(process)
    time.sleep(IDLE_SECONDS)
    used = _cpu_seconds(process) - before
    return Figure("An idle server", [100 * used / IDLE_SECONDS], "% of a core", "none")


def _cpu_seconds(process: psutil.Process) -> float:
    if sys.platform == "linux":  # as clock_getcpuclockid does; psutil counts in ticks of 10 ms
        return time.clock_gettime(~process.pid << 3 | 2)
    return float(sum(process.cpu_times()[:2]))


@contextmanager
def _server(template: str) -> Iterator[tuple[_Client, psutil.Process]]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with mock.patch.dict(standin.SIZES, wide=replace(standin.TINY, vocab=VOCABULARY)):
            model = standin.write(
                folder / "wide.gguf", "wide", "ud_iq4_xs", template=template, sparse=True
            )
        command = [sys.executable, "-m", "benchmarks.simulated_gpu", "--port", "0"]
        command += ["-m", str(model)]
        command += ["--device", "cpu", "--spec-type", "none", "-ub", "2048", "-c", "262144"]
        log = folder / "log"
        with log.open("w") as file:
            process = subprocess.Popen(command, stderr=file, cwd=Path(__file__).parents[1])
        try:
            while not (found := re.search(r"127\.0\.0\.1:(\d+)/v1", log.read_text())):
                if process.poll() is not None:
                    raise BenchError(f"The server did not start:\n{log.read_text()[-1500:]}")
                time.sleep(0.1)
            with closing(_Client(int(found[1]))) as client:
                yield client, psutil.Process(process.pid)
        finally:
            process.kill()
            process.wait()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-r", "--rounds", type=int, default=5)
    parser.add_argument("--template", type=Path, help="a chat template, such as Qwen3.6's own")
    args = parser.parse_args()
    print(table(measure(args.rounds, args.template.read_text("utf-8") if args.template else "")))


if __name__ == "__main__":
    main()
