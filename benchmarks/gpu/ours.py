"""pintpot's turn: takes a Work as JSON, and prints each result as a line of JSON."""

import json
import queue
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from functools import partial
from random import Random
from statistics import median
from typing import Any

from benchmarks.compare.engines import SAMPLING, BenchError
from benchmarks.gpu.kernel_times import profile
from benchmarks.gpu.steps import Steps
from benchmarks.gpu.work import DECODE, STREAMS, Record, Work, prefill, samples
from pintpot.core.step import Span
from pintpot.engine import Engine, Finish, Request, Sampling
from pintpot.engine.request import Event
from pintpot.errors import PintpotError
from pintpot.options import Options
from pintpot.runtime.loading import Loaded, load_backend

PROFILE_ROUNDS = 3
WARM_UP_TOKENS = 8


def load(work: Work) -> Loaded:
    settings = Options.of(
        work.model,
        device=work.device,
        vram=(work.vram,) if work.vram else None,
        ctx_size=work.ctx_size,
        cache_type_k=work.cache_type_k,
        cache_type_v=work.cache_type_v,
        threads=work.threads,
        parallel=2,
    )
    loaded = load_backend(settings.with_values(**work.settings))
    if loaded.plan.backend.device != work.device:
        loaded.backend.close()
        reasons = " ".join(loaded.plan.warnings)
        device = loaded.plan.backend.device
        raise BenchError(f"It would run on {device}, not {work.device}. {reasons}")
    return loaded


class Turn:
    """Each of work.SECTIONS is a method that yields records."""

    def __init__(self, work: Work, loaded: Loaded) -> None:
        self._work = work
        self._loaded = loaded
        self._gpu: Any = loaded.backend if hasattr(loaded.backend, "kernel_launches") else None
        self._steps = Steps(loaded.backend, loaded.plan.engine.ubatch_size)
        self._random = Random(0)

    def start(self) -> Iterator[Record]:
        yield {
            "kind": "facts",
            "threads": self._loaded.plan.backend.threads,
            "settings": dict(self._loaded.plan.flags),
        }
        self._steps.fill(self._work.ctx_size)

    def decode(self) -> Iterator[Record]:
        for depth in self._work.depths:
            self._steps.decode(depth, min(WARM_UP_TOKENS, self._work.n_gen))
            yield self._rounds(DECODE, depth, partial(self._steps.decode, depth, self._work.n_gen))

    def prefill(self) -> Iterator[Record]:
        for tokens in self._work.prompts:
            self._steps.prefill(0, tokens)
            for depth in self._work.depths:
                timer = partial(self._steps.prefill, depth, tokens)
                yield self._rounds(prefill(tokens), depth, timer)

    def streams(self) -> Iterator[Record]:
        self._steps.two_streams(min(WARM_UP_TOKENS, self._work.n_gen))
        yield self._rounds(STREAMS, 0, partial(self._steps.two_streams, self._work.n_gen))

    def engine(self) -> Iterator[Record]:
        """By the caller's clock, with the scheduler and Qwen's own sampling."""
        loaded, tokens = self._loaded, self._work.n_gen
        engine = loaded.start_engine()

        def wait(prompt: int) -> float:
            return 1000 * self._arrivals(engine, 1, prompt, 1)[0][0]

        def speed(streams: int) -> float:
            arrivals = self._arrivals(engine, streams, WARM_UP_TOKENS, 1 + tokens)
            began = max(times[0] for times in arrivals)
            later = [at for times in arrivals for at in times if at > began]
            return len(later) / (max(later) - began)

        with closing(engine):
            for prompt in self._work.prompts:
                wait(prompt)
                yield self._rounds(f"First token of {prompt}", 0, partial(wait, prompt), "ms")
            for streams, measure in ((1, DECODE), (2, STREAMS)):
                self._arrivals(engine, streams, WARM_UP_TOKENS, min(WARM_UP_TOKENS, tokens))
                yield self._rounds(f"{measure}, sampled", 0, partial(speed, streams))

    def kernels(self) -> Iterator[Record]:
        if not self._gpu:
            return
        yield {"kind": "facts", "bandwidth": self._gpu.read_bandwidth()}
        for depth in sorted({self._work.depths[0], self._work.depths[-1]}):
            yield self._profile(DECODE, depth, partial(self._steps.span, depth, 1))
        tokens = min(self._work.prompts[-1], self._steps.ubatch_size)
        yield self._profile(prefill(tokens), 0, partial(self._steps.span, 0, tokens))

    def end(self) -> Iterator[Record]:
        if self._gpu:
            yield {"kind": "facts", "backend": self._gpu.describe()}
            yield {"kind": "facts", "gpu_bytes": self._gpu.memory_used()}

    def _rounds(
        self, measure: str, depth: int, timer: Callable[[], float], unit: str = "tokens/s"
    ) -> Record:
        return samples(measure, depth, [timer() for _ in range(self._work.rounds)], unit)

    def _arrivals(
        self, engine: Engine, streams: int, prompt: int, tokens: int
    ) -> list[list[float]]:
        """For each stream, the seconds from asking to each token."""
        ids = range(self._loaded.backend.vocab_size)
        choices: Mapping[str, Any] = SAMPLING
        requests = [
            Request(
                self._random.choices(ids, k=prompt),
                Sampling(**{**choices, "seed": self._random.randrange(2**31)}),
                tokens,
            )
            for _ in range(streams)
        ]
        finishes: queue.SimpleQueue[Finish] = queue.SimpleQueue()
        arrivals: list[list[float]] = [[] for _ in requests]

        def note(times: list[float], event: Event) -> None:
            if isinstance(event, Finish):
                finishes.put(event)
            else:
                times.append(time.perf_counter() - began)

        began = time.perf_counter()
        for request, times in zip(requests, arrivals, strict=True):
            engine.submit(request, partial(note, times))
        for finish in [finishes.get() for _ in requests]:
            if finish.generated_tokens != tokens:
                raise BenchError(f"{tokens} tokens were asked for, and it ended with {finish}")
        return arrivals

    def _profile(self, measure: str, depth: int, span: Callable[[], Span]) -> Record:
        self._gpu.step([span()])
        rounds: dict[str, list[list[float]]] = defaultdict(
            lambda: [[0.0] * PROFILE_ROUNDS for _ in range(3)]
        )
        for number in range(PROFILE_ROUNDS):
            for kernel in profile(self._gpu, [span()]):
                launches, seconds, size = rounds[kernel.name]
                launches[number] += kernel.launches
                seconds[number] += kernel.seconds
                size[number] += kernel.bytes
        keys = ("launches", "seconds", "bytes")
        kernels = [
            {"name": name, **dict(zip(keys, map(median, columns), strict=True))}
            for name, columns in rounds.items()
        ]
        return {"kind": "kernels", "measure": measure, "depth": depth, "kernels": kernels}


def emit(record: Record) -> None:
    print(json.dumps(record, default=str), flush=True)


def main(work: Work) -> None:
    loaded = load(work)
    emit({"kind": "facts", "ready": True})
    with closing(loaded.backend):
        turn = Turn(work, loaded)
        for section in ("start", *work.sections, "end"):
            try:
                for record in getattr(turn, section)():
                    emit(record)
            except Exception as error:  # time on a GPU is dear, so the other sections still run
                traceback.print_exc()
                emit({"kind": "error", "message": f"{section}: {error!r}"})


if __name__ == "__main__":
    try:
        main(Work(**json.loads(sys.argv[1])))
    except (BenchError, PintpotError) as error:
        emit({"kind": "error", "message": str(error)})
