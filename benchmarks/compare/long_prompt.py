"""An agent's first prompt, all at once, with each engine at the batch size that suits it best."""

import argparse
import random
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks import report
from benchmarks.compare import engines
from benchmarks.compare.engines import Setup, Work
from benchmarks.compare.short_context import IK, LLAMA, OURS, WARM_UP_PROMPT, engine_starts
from pintpot.loader import load_model, open_checkpoint

BATCHES = (512, 1024, 2048, 4096)
TRIAL_TOKENS = 4096

Prefill = Callable[[Setup, list[int]], float]
"""Tokens a second."""


def table(model: Path, args: argparse.Namespace) -> str:
    setup = Setup(model, args.threads, args.long_prompt + 256)
    vocabulary = range(load_model(open_checkpoint(model)).vocab_size)
    prompt = random.Random(0).choices(vocabulary, k=args.long_prompt)
    prefills = _prefills(args)
    setups = {name: _best(name, each, setup, prompt) for name, each in prefills.items()}
    speeds: dict[str, list[float]] = {name: [] for name in prefills}
    rounds = min(args.rounds, 2)  # each takes minutes
    for number in range(rounds):
        for name in list(prefills)[:: -1 if number % 2 else 1]:
            speeds[name].append(prefills[name](setups[name], prompt))
    rows = [
        [
            *(name, str(setups[name].ubatch_size), report.spread(each, 1)),
            "" if name == OURS else report.spread(report.ratios(speeds[OURS], each), 2),
        ]
        for name, each in speeds.items()
    ]
    title = f"{model.stem}: a prompt of {len(prompt):,} tokens, over {rounds} rounds.\n\n"
    return title + report.markdown(["Engine", "Best -ub", "Tokens/s", f"{OURS} over it"], rows)


def _prefills(args: argparse.Namespace) -> dict[str, Prefill]:
    def through(name: str, setup: Setup, prompt: list[int]) -> float:
        with engine_starts(setup, args)[name]() as timer:
            timer(Work(prompt[:WARM_UP_PROMPT], []))
            return len(prompt) / timer(Work(prompt, [])).prefill

    def ik(setup: Setup, prompt: list[int]) -> float:
        return (
            len(prompt) / engines.ik_llama_cpp(setup, args.ik_bench, 1, Work(prompt, [0])).prefill
        )

    found: dict[str, Prefill] = {OURS: partial(through, OURS)}
    if args.ik_bench:
        found[IK] = ik
    if args.rival_python:
        found[LLAMA] = partial(through, LLAMA)
    return found


def _best(name: str, prefill: Prefill, setup: Setup, prompt: Sequence[int]) -> Setup:
    """The batch size matters to the weights and not to attention, so a shorter prompt will do."""
    trial = list(prompt[:TRIAL_TOKENS])
    choices = [replace(setup, ubatch_size=size) for size in BATCHES if size <= max(len(trial), 512)]
    speeds = [prefill(each, trial) for each in choices]
    print(f"{name}, by batch size: {', '.join(f'{x:.0f}' for x in speeds)}", file=sys.stderr)
    return choices[speeds.index(max(speeds))]
