"""python -m benchmarks.streams FILE...: four streams' tokens/s in all, over one stream's."""

import argparse
import queue
import time
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from statistics import median

import numpy as np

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+")
    parser.add_argument("-r", "--rounds", type=int, default=7)
    args, random = parser.parse_args(), np.random.default_rng(0)
    for file in args.files:
        loaded = load_backend(Options.of(file, ctx_size=4096, parallel=STREAMS))
        engine = loaded.start_engine()
        with closing(loaded.backend), closing(engine):
            speed(engine, STREAMS, random)
            pairs = [[speed(engine, n, random) for n in (1, STREAMS)] for _ in range(args.rounds)]
        alone, together = map(median, zip(*pairs, strict=True))
        ratios = [many / one for one, many in pairs]
        spread = f"{median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
        print(f"| {file} | {alone:.0f} | {together:.0f} | {spread} |")


if __name__ == "__main__":
    main()
