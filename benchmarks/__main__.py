"""Times pintpot and its rivals in turns, and prints a Markdown table.

One process runs at a time, with the file in the page cache, so whatever fits alone can be compared.
"""

import argparse
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

from benchmarks import contenders, report
from benchmarks.arguments import positive
from benchmarks.contenders import BenchError, Seconds, Setup, Timer, Work
from pintpot.errors import PintpotError
from pintpot.formats import open_checkpoint, resolve_model
from pintpot.models import load_model

ROOT = Path(__file__).resolve().parents[1]
STARTUP_PROMPT = 8

Start = Callable[[], AbstractContextManager[Timer]]
Turn = Callable[[Work, Work], Sequence[float]]
"""Takes a warm-up and the work to time, and returns one row of figures."""


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    option = parser.add_argument
    option("-m", "--model", help="a GGUF to use instead of a stand-in")
    option("--size", default="slice", help="the stand-in's size: tiny, slice (default) or full")
    option("--mix", default="ud_iq4_xs", help="the stand-in's quant types (default: ud_iq4_xs)")
    option("-t", "--threads", type=positive, default=2)
    option("-r", "--rounds", type=positive, default=5)
    option("-p", "--n-prompt", type=positive, default=512)
    option("-n", "--n-gen", type=positive, default=64)
    option("-c", "--ctx-size", type=positive, default=4096)
    option("--startup", action="store_true", help="time process start to ready and to first token")
    option(
        "--rival-python",
        default=os.environ.get("RIVAL_PYTHON"),
        help="a Python that has llama-cpp-python (default: $RIVAL_PYTHON)",
    )
    option(
        "--ik-bench",
        default=os.environ.get("IK_BENCH"),
        help="ik_llama.cpp's llama-bench (default: $IK_BENCH)",
    )
    args = parser.parse_args(argv)
    if not args.startup and args.n_prompt + args.n_gen >= args.ctx_size:
        parser.error("-c must be more than -p plus -n")
    return args


def standin(size: str, mix: str) -> Path:
    path = ROOT / "build" / "standins" / f"{size}-{mix}.gguf"
    if not path.exists():
        print(f"Writing {path}", file=sys.stderr)
        path.parent.mkdir(parents=True, exist_ok=True)
        partial_file = path.with_suffix(".partial")
        command = [sys.executable, str(ROOT / "tools" / "standin.py"), str(partial_file)]
        command += ["--size", size, "--mix", mix]
        if subprocess.run(command, stdout=subprocess.DEVNULL).returncode:
            raise BenchError("The stand-in could not be written.")
        partial_file.rename(path)
    return path


def read_into_page_cache(path: Path) -> None:
    buffer = bytearray(2**24)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def speeds(work: Work, seconds: Seconds) -> Sequence[float]:
    return len(work.prompt) / seconds.prefill, len(work.decode) / seconds.decode


def throughput_turn(start: Start, warm_up: Work, work: Work) -> Sequence[float]:
    with start() as timer:
        timer(Work(warm_up.prompt, warm_up.decode[:4]))
        return speeds(work, timer(work))


def ik_turn(setup: Setup, program: str, repack: int, _: Work, work: Work) -> Sequence[float]:
    return speeds(work, contenders.ik_llama_cpp(setup, program, repack, work))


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


def compare(args: argparse.Namespace) -> str:
    model = resolve_model(args.model) if args.model else standin(args.size, args.mix)
    if not model.is_file():
        raise BenchError(f"The rivals read only GGUF files, and {model} is a folder.")
    setup = Setup(model, args.threads, args.ctx_size)
    starts: dict[str, Start] = {"pintpot": partial(contenders.pintpot, setup)}
    if args.rival_python:
        starts["llama.cpp"] = partial(contenders.llama_cpp, setup, args.rival_python)
    turn = startup_turn if args.startup else throughput_turn
    turns: dict[str, Turn] = {name: partial(turn, start) for name, start in starts.items()}
    repacks = {f"ik_llama.cpp -rtr {n}": n for n in (0, 1) if args.ik_bench and not args.startup}
    turns |= {name: partial(ik_turn, setup, args.ik_bench, n) for name, n in repacks.items()}

    results = take_turns(turns, model, args)
    if repacks:
        results["ik_llama.cpp, best -rtr"] = report.best_of([results.pop(name) for name in repacks])
    if args.startup:
        headings = ["Ready, s", "First token, s"]
    else:
        headings = [f"Prefill {args.n_prompt}, tokens/s", f"Decode {args.n_gen}, tokens/s"]
    return (
        f"{model.name}, {args.threads} threads, -c {args.ctx_size}: "
        f"the median (lowest-highest) of {args.rounds} rounds.\n\n"
        + report.table(headings, results, higher_is_better=not args.startup)
    )


def main(argv: Sequence[str] | None = None) -> int:
    try:
        print(compare(parse(argv)))
    except (BenchError, PintpotError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
