"""Long conversations: each engine reads a real prompt once, then they take turns extending it."""

import argparse
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks import report
from benchmarks.compare import engines
from benchmarks.compare.engines import BenchError, Seconds, Setup, Work
from benchmarks.compare.short_context import IK, MEMORY, OURS, speeds
from pintpot.backends import cpu
from pintpot.loader import load_model, open_checkpoint


def depths(args: argparse.Namespace) -> range:
    """One for each round, two batches apart, after one that only warms up."""
    stride = 2 * args.n_prompt
    first = (args.depth // stride - args.rounds // 2 - 1) * stride
    if first <= 0:
        raise BenchError(f"-d is too small for {args.rounds} rounds of {args.n_prompt} tokens.")
    return range(first, first + (args.rounds + 1) * stride, stride)


def throughput(model: Path, kv_type: str, args: argparse.Namespace) -> dict[str, report.Rounds]:
    """As `turns.throughput`, around `args.depth`."""
    stops = depths(args)
    setup = Setup(model, args.threads, stops[-1] + 2 * args.n_prompt + args.n_gen, kv_type)
    vocabulary = range(load_model(open_checkpoint(model)).vocab_size)
    text = random.Random(0).choices(vocabulary, k=setup.ctx_size)
    work = Work(text[: args.n_prompt], text[: args.n_gen])
    with ExitStack() as stack:
        running = {OURS: stack.enter_context(_conversation(setup, text, work))}
        if args.ik_bench:
            running[IK] = stack.enter_context(engines.ik_sweep(setup, args.ik_bench, work))
        results: dict[str, list[Sequence[float]]] = {name: [] for name in (MEMORY, *running)}
        for number, depth in enumerate(stops):
            results[MEMORY].append([cpu.read_bandwidth(args.threads) / 1e9])
            for name in list(running)[:: -1 if number % 2 else 1]:
                results[name].append(speeds(work, running[name](depth)))
                figures = " / ".join(f"{figure:.2f}" for figure in results[name][-1])
                print(f"Depth {depth}, {kv_type}, {name}: {figures}", file=sys.stderr)
    return {name: rounds[1:] for name, rounds in results.items()}


@contextmanager
def _conversation(setup: Setup, text: list[int], work: Work) -> Iterator[Callable[[int], Seconds]]:
    cached = 0
    with engines.server(setup) as port:

        def run_to(depth: int) -> Seconds:
            nonlocal cached
            engines.complete(port, Work(text[:depth], []), cached)
            cached = depth + len(work.prompt)
            return engines.complete(port, Work(text[:cached], work.decode), depth)

        yield run_to
