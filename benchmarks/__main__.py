"""`make bench`: runs the sections that were asked for, and prints each one's table."""

import argparse
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import overheads, report, speculation, streams
from benchmarks.compare import (
    compression,
    long_context,
    long_prompt,
    options,
    profile,
    short_context,
)
from benchmarks.compare.engines import BenchError
from benchmarks.compare.models import standin, trained
from benchmarks.compare.roofline import Demands
from benchmarks.compare.short_context import IK, LLAMA, MEMORY, OURS
from pintpot.errors import PintpotError
from tools.standin import SIZES

HEADER = ["Model", "Work", "pintpot, tokens/s", f"Over {IK}", f"Over {LLAMA}", "Of bandwidth, %"]
TRAINED = ("SmolLM2-1.7B", "Granite-1B-A400M")


def rows(
    model: Path, works: Sequence[str], results: Mapping[str, report.Rounds], token_bytes: int
) -> Iterator[list[str]]:
    """Prefill's and decode's. Every ratio is taken within one round."""
    for column, work in enumerate(works):
        ours = [figures[column] for figures in results[OURS]]
        cells = [model.stem, work, report.spread(ours, 1)]
        for rival in (IK, LLAMA):
            theirs = [figures[column] for figures in results.get(rival, ())]
            cells.append(report.spread(report.ratios(ours, theirs), 2) if theirs else "")
        hundredths = [gigabytes * 1e7 / token_bytes for (gigabytes,) in results[MEMORY]]
        yield [*cells, report.spread(report.ratios(ours, hundredths), 0) if column else ""]


def against_rivals(models: Sequence[Path], args: argparse.Namespace) -> str:
    table: list[list[str]] = []
    works = [f"Prefill {args.n_prompt}", f"Decode {args.n_gen}"]
    short = [*models] if "short" in args.sections else []
    short += [trained(name) for name in TRAINED] if "trained" in args.sections else []
    for model in short:
        read = Demands(model, 1, args.n_prompt).bytes.total()
        table += rows(model, works, short_context.throughput(model, args), read)
    for kv_type in ("f16", "q8_0") if "deep" in args.sections else ():
        read = Demands(models[0], 1, args.depth, kv_type).bytes.total()
        named = [f"{work} at {args.depth:,}, {kv_type}" for work in works]
        table += rows(models[0], named, long_context.throughput(models[0], kv_type, args), read)
    title = f"{args.threads} threads: the median (lowest-highest) of {args.rounds} rounds.\n\n"
    return title + report.markdown(HEADER, table)


def skewed(args: argparse.Namespace) -> Path:
    """For sections in which it matters that a router has favourites, as a trained one does."""
    if args.model:
        return options.models(args)[0]
    return standin(args.size, (args.mix or SIZES[args.size].mix).partition(",")[0], "skewed")


def tables(args: argparse.Namespace) -> Iterator[str]:
    models = options.models(args)
    if args.startup:
        headings = ["Ready, s", "First token, s"]
        yield report.table(headings, short_context.startup(models[0], args), higher_is_better=False)
        return
    if {"short", "trained", "deep"} & set(args.sections):
        yield against_rivals(models, args)
    if "prompt" in args.sections:
        yield long_prompt.table(skewed(args), args)
    if "operations" in args.sections:
        yield profile.operations(models, args)
    if "growth" in args.sections:
        yield profile.growth(models[0], args)
    if "compression" in args.sections:
        yield compression.table(args)
    if "threads" in args.sections:
        yield profile.threads(models[0], args)
    if "overheads" in args.sections:
        yield overheads.table(overheads.measure(args.rounds))
    if "speculation" in args.sections:
        flags = ["-t", str(args.threads), "-r", str(args.rounds)]
        yield speculation.demo(speculation.parse(flags))
        yield speculation.steps(speculation.parse([*flags, "-m", str(skewed(args))]))
    if "streams" in args.sections:
        yield streams.table(models, args.threads, args.rounds)


def main(argv: Sequence[str] | None = None) -> int:
    try:
        for table in tables(options.parse(argv)):
            print(table, end="\n\n", flush=True)
    except (BenchError, PintpotError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
