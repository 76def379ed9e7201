"""What a smaller KV cache, or smaller weights, do to the back end's speed."""

import argparse
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from benchmarks import report
from benchmarks.compare import options
from benchmarks.compare.models import standin
from benchmarks.compare.profile import GROWTH_PROMPT, PHASES, bench

KV_PAIRS = ("f16/f16", "q8_0/q8_0", "turbo8/turbo8", "turbo8/turbo4")
MIXES = ("q8_0", "config_i")


def table(args: argparse.Namespace) -> str:
    prompt, (model, *_) = min(args.n_prompt, GROWTH_PROMPT), options.models(args)
    run = partial(bench, threads=args.threads, prompt=prompt, decode=args.n_gen, rounds=1)
    caches = {
        f"{model.stem} at {args.depth:,}, {pair}": partial(run, model, depths=[args.depth], kv=pair)
        for pair in KV_PAIRS
    }
    files = [standin(args.size, mix, args.router) for mix in MIXES]
    weights = {file.stem: partial(run, file, depths=[0]) for file in files}
    header = ["Case", f"Prefill {prompt}, tokens/s", "Ratio", "Decode, tokens/s", "Ratio"]
    return report.markdown(header, [*_rows(caches, args.rounds), *_rows(weights, args.rounds)])


def _rows(cases: Mapping[str, Callable[[], Any]], rounds: int) -> Iterator[list[str]]:
    """Each case is compared with the first, round by round."""
    results: dict[str, list[Any]] = {name: [] for name in cases}
    for number in range(rounds):
        for name in list(cases)[:: -1 if number % 2 else 1]:
            results[name] += cases[name]()["rows"]
    first = next(iter(cases))
    for name in cases:
        cells = [name]
        for phase in PHASES:
            these, usual = ([row[phase]["median"] for row in results[n]] for n in (name, first))
            ratio = "" if name == first else report.spread(report.ratios(these, usual), 2)
            cells += [report.spread(these, 1), ratio]
        yield cells
