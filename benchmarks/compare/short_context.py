"""Short prompts: each engine starts, warms up, is timed and ends, round after round.

One process runs at a time, with the file in the page cache, so whatever fits alone can be compared.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from benchmarks import report
from benchmarks.compare import engines
from benchmarks.compare.engines import Seconds, Setup, Timer, Work
from pintpot.backends import cpu
from pintpot.loader import load_model, open_checkpoint

OURS, LLAMA, IK, MEMORY = "pintpot", "llama.cpp", "ik_llama.cpp", "memory, GB/s"
STARTUP_PROMPT, WARM_UP_PROMPT = 8, 128

Start = Callable[[], AbstractContextManager[Timer]]
Turn = Callable[[Work, Work], Sequence[float]]
"""Takes a warm-up and the work to time, and returns one row of figures."""


def throughput(model: Path, args: argparse.Namespace) -> dict[str, report.Rounds]:
    """Each engine's prefill and decode in tokens/s, and the memory's bandwidth beside ours."""
    setup = Setup(model, args.threads, args.ctx_size)
    starts = engine_starts(setup, args)
    turns: dict[str, Turn] = {name: partial(throughput_turn, s) for name, s in starts.items()}
    turns = {OURS: turns[OURS], MEMORY: lambda *_: [cpu.read_bandwidth(args.threads) / 1e9]} | turns
    repacks = {f"{IK} -rtr {n}": n for n in (0, 1) if args.ik_bench}
    turns |= {name: partial(ik_turn, setup, args.ik_bench, n) for name, n in repacks.items()}
    results = take_turns(turns, model, args)
    if repacks:
        results[IK] = report.best_of([results.pop(name) for name in repacks])
    return results


def startup(model: Path, args: argparse.Namespace) -> dict[str, report.Rounds]:
    """Seconds to being ready, and to the first token."""
    starts = engine_starts(Setup(model, args.threads, args.ctx_size), args)
    return take_turns({name: partial(startup_turn, s) for name, s in starts.items()}, model, args)


def engine_starts(setup: Setup, args: argparse.Namespace) -> dict[str, Start]:
    starts: dict[str, Start] = {OURS: partial(engines.pintpot, setup)}
    if args.rival_python:
        starts[LLAMA] = partial(engines.llama_cpp, setup, args.rival_python)
    return starts


def read_into_page_cache(path: Path) -> None:
    buffer = bytearray(2**24)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def speeds(work: Work, seconds: Seconds) -> Sequence[float]:
    return len(work.prompt) / seconds.prefill, len(work.decode) / seconds.decode


def throughput_turn(start: Start, warm_up: Work, work: Work) -> Sequence[float]:
    with start() as timer:
        timer(Work(warm_up.prompt[:WARM_UP_PROMPT], warm_up.decode[:4]))
        return speeds(work, timer(work))


def ik_turn(setup: Setup, program: str, repack: int, _: Work, work: Work) -> Sequence[float]:
    return speeds(work, engines.ik_llama_cpp(setup, program, repack, work))


def startup_turn(start: Start, _: Work, work: Work) -> Sequence[float]:
    began = time.perf_counter()
    with start() as timer:
        ready = time.perf_counter() - began
        timer(Work(work.prompt[:STARTUP_PROMPT], []))
        return ready, time.perf_counter() - began


def take_turns(
    turns: Mapping[str, Turn], model: Path, args: argparse.Namespace
) -> dict[str, report.Rounds]:
    vocabulary, rng = range(load_model(open_checkpoint(model)).vocab_size), random.Random(0)
    results: dict[str, list[Sequence[float]]] = {name: [] for name in turns}
    for number in range(args.rounds):
        warm_up, work = (
            Work(rng.choices(vocabulary, k=args.n_prompt), rng.choices(vocabulary, k=args.n_gen))
            for _ in range(2)
        )
        # The order alternates, so that a drift in the machine's speed favours nobody.
        for name in list(turns)[:: -1 if number % 2 else 1]:
            read_into_page_cache(model)
            results[name].append(turns[name](warm_up, work))
            figures = " / ".join(f"{figure:.2f}" for figure in results[name][-1])
            print(f"Round {number + 1}, {name}: {figures}", file=sys.stderr)
    return dict(results)
