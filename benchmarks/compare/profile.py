"""pintpot's back end by itself: where its time goes, and how that grows with depth and threads."""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks import report
from benchmarks.compare import plot
from benchmarks.compare.engines import BenchError
from benchmarks.compare.roofline import Demands
from pintpot import _native
from pintpot.backends import cpu
from pintpot.plan.search import kv_pairs

PHASES = ("prefill", "decode")
# A multiplier takes two pairs of int16 where it takes one pair of floats, or four pairs of int8 if
# it has a dot product.
MATMUL_GAIN = 2 if cpu.instruction_sets()[0] == "avx2" else 4
PRODUCTS_FOR_A_FLOATS = {
    "project": MATMUL_GAIN,
    "experts": MATMUL_GAIN,
    "attention": 2,
    "delta_net": 1,
}
GROWTH_PROMPT = 128


def operations(models: Sequence[Path], args: argparse.Namespace) -> str:
    rows = []
    for model in models:
        depths = [0, args.depth] if model == models[0] else [0]
        found = bench(model, args.threads, depths, args.n_prompt, args.n_gen, min(args.rounds, 3))
        bandwidth, rate = found["bandwidth"]["median"], _native.multiply_rate(args.threads, 5)
        for row in found["rows"]:
            for phase, tokens in zip(PHASES, (args.n_prompt, 1), strict=True):
                demands, cells = Demands(model, tokens, row["depth"]), []
                for name, gain in PRODUCTS_FOR_A_FLOATS.items():
                    share = row[f"{phase}_profile"].get(name, 0)
                    share += row[f"{phase}_profile"].get("top_logits", 0) * (name == "project")
                    least = max(
                        demands.bytes[name] / bandwidth, demands.products[name] / gain / rate
                    )
                    taken = share * tokens / row[phase]["median"]
                    cells.append(f"{share:.0%} at {least / taken:.0%}" if taken else "")
                rows.append([model.stem, f"{row['depth']:,}", phase, *cells])
    header = ["Model", "Depth", "Work", "Projections", "Experts", "Attention", "DeltaNet"]
    limits = f"{bandwidth / 1e9:.0f} GB/s and {rate / 1e9:.0f} billion float32 products a second"
    return f"Share of the time, at what share of its limit ({limits}).\n\n" + report.markdown(
        header, rows
    )


def growth(model: Path, args: argparse.Namespace) -> str:
    prompt = min(args.n_prompt, GROWTH_PROMPT)
    found = bench(model, args.threads, args.growth, prompt, args.n_gen, min(args.rounds, 3))["rows"]
    rows = []
    for before, row in zip([None, *found], found, strict=False):
        rows.append([f"{row['depth']:,}"])
        for phase in PHASES:
            rows[-1] += [
                f"{row[phase]['median']:.1f}",
                _slope(before, row, phase) if before else "",
            ]
    if args.plot:
        curves = {p: [(row["depth"], row[p]["median"]) for row in found] for p in PHASES}
        args.plot.write_text(plot.speed_against_depth(model.stem, curves), encoding="utf-8")
    slope = "µs more for each 1,000 cached"
    header = ["Depth", f"Prefill {prompt}, tokens/s", slope, "Decode, tokens/s", slope]
    return f"{model.stem}, by depth.\n\n" + report.markdown(header, rows)


def threads(model: Path, args: argparse.Namespace) -> str:
    usual = args.threads
    cases = [(usual, False), (1, False), (4 * usual, False), (usual, True)]
    speeds: dict[tuple[int, bool], list[list[float]]] = {case: [] for case in cases}
    for _ in range(min(args.rounds, 3)):
        for count, busy in speeds:
            with _busy_core() if busy else nullcontext():
                (row,) = bench(model, count, [0], args.n_prompt, args.n_gen, 1)["rows"]
            speeds[count, busy].append([row[phase]["median"] for phase in PHASES])
    rows = []
    for (count, busy), rounds in speeds.items():
        columns = zip(zip(*rounds, strict=True), zip(*speeds[cases[0]], strict=True), strict=True)
        shares = [f"{median(report.ratios(these, usuals)):.2f}" for these, usuals in columns]
        rows.append([f"{count}{', beside a busy process' * busy}", *shares])
    title = f"{model.stem}: speed over that of {usual} threads.\n\n"
    return title + report.markdown(["Threads", "Prefill", "Decode"], rows)


def bench(
    model: Path,
    threads: int,
    depths: Sequence[int],
    prompt: int,
    decode: int,
    rounds: int,
    kv: str = "f16/f16",
) -> Any:
    """The report of `pintpot bench`."""
    keys, values = kv.split("/")
    command = [sys.executable, "-m", "pintpot", "bench", "-m", str(model), "--json"]
    command += [
        "--device",
        "cpu",
        "--spec-type",
        "none",
        *kv_pairs.as_flags((keys, values)).split(),
    ]
    command += ["-t", str(threads), "-d", ",".join(map(str, depths))]
    command += ["-p", str(prompt), "-n", str(decode), "-r", str(rounds)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"pintpot bench failed:\n{done.stderr[-2000:]}")
    return json.loads(done.stdout)


def _slope(before: Any, row: Any, phase: str) -> str:
    """Level, if a token's time grows linearly."""
    more = 1 / row[phase]["median"] - 1 / before[phase]["median"]
    return f"{more * 1e9 / (row['depth'] - before['depth']):.0f}"


@contextmanager
def _busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinner:
        try:
            yield
        finally:
            spinner.kill()
