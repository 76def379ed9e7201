"""Four streams' tokens a second in all, over one stream's."""

import queue
import time
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import report
from pintpot.engine import Engine, Finish, Request, Sampling, Token
from pintpot.engine.request import Event
from pintpot.options import Options
from pintpot.runtime.loading import load_backend

STREAMS, PROMPT_TOKENS, ANSWER_TOKENS = 4, 16, 64


def generate(engine: Engine, request: Request) -> Generator[Event, None, None]:
    """Runs the request when iterated. Closing the iterator cancels it."""
    events: queue.SimpleQueue[Event] = queue.SimpleQueue()
    handle = engine.submit(request, events.put)
    try:
        while not isinstance(event := events.get(), Finish):
            yield event
        yield event
    finally:
        handle.cancel()


def speed(engine: Engine, streams: int, random: np.random.Generator) -> float:
    """While every stream is decoding. Each samples its own text, and so its own experts."""

    def arrivals(prompt: list[int]) -> list[float]:
        events = generate(engine, Request(prompt, Sampling(temperature=1, top_k=20), ANSWER_TOKENS))
        return [time.perf_counter() for event in events if isinstance(event, Token)]

    with ThreadPoolExecutor(streams) as pool:
        runs = list(
            pool.map(arrivals, random.integers(256, size=(streams, PROMPT_TOKENS)).tolist())
        )
    began, ended = max(run[1] for run in runs), min(run[-1] for run in runs)
    return sum(began <= at < ended for run in runs for at in run) / (ended - began)


def table(models: Sequence[Path], threads: int, rounds: int) -> str:
    random, rows = np.random.default_rng(0), []
    for model in models:
        options = Options.of(
            str(model), device="cpu", threads=threads, ctx_size=4096, parallel=STREAMS, cache_disk=0
        )
        loaded = load_backend(options)
        engine = loaded.start_engine()
        with closing(loaded.backend), closing(engine):
            speed(engine, STREAMS, random)
            pairs = [[speed(engine, n, random) for n in (1, STREAMS)] for _ in range(rounds)]
        alone, together = zip(*pairs, strict=True)
        ratio = report.spread(report.ratios(together, alone), 2)
        rows.append([model.stem, f"{median(alone):.0f}", f"{median(together):.0f}", ratio])
    return report.markdown(["Model", "One stream, tokens/s", "Four, in all", "Ratio"], rows)
