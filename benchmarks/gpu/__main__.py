"""Gives each engine its turns, keeps what they report, and prints the summary."""

import argparse
import json
import sys
import time
from collections.abc import Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from benchmarks.compare.engines import BenchError
from benchmarks.gpu import options, process, standin, tables
from benchmarks.gpu.rival import Choices, Rival
from benchmarks.gpu.work import OURS, RIVAL, STREAM_PROMPT, Record, Work, within
from pintpot.core.step import PAGE_TOKENS, pages_for
from pintpot.errors import PintpotError
from pintpot.loader import load_model, open_checkpoint, resolve_model
from pintpot.plan.hardware import vulkan

FORMAT = 1
CAPPED_RIVAL_DEPTH = 32768  # with experts in RAM, a longer prompt takes it minutes


class Results:
    """Every record so far. The file is replaced whole, so it is valid whenever the run dies."""

    def __init__(self, work: Work, path: Path | None, began: float) -> None:
        self.work = work
        self.records: list[Record] = []
        self._path = path
        self._began = began
        self._save()

    def add(self, engine: str, record: Record) -> None:
        elapsed = time.monotonic() - self._began
        self.records.append({"engine": engine, "elapsed": round(elapsed, 1), **record})
        self._save()
        if line := tables.progress(self.records[-1]):
            print(f"{elapsed:4.0f} s  {line}", file=sys.stderr, flush=True)

    def _save(self) -> None:
        if self._path:
            content = {"format": FORMAT, "work": asdict(self.work), "records": self.records}
            unfinished = self._path.with_name(self._path.name + ".partial")
            unfinished.write_text(json.dumps(content, indent=1) + "\n")
            unfinished.replace(self._path)


def room(ctx_size: int, prompts: list[int], n_gen: int) -> int:
    """The greatest depth that leaves space for the timed tokens."""
    return ctx_size - max(*prompts, n_gen)


def plan_work(args: argparse.Namespace) -> Work:
    if args.device == "cuda" and not process.has_driver():
        raise BenchError("No NVIDIA driver was found. Without one, try --device cpu --size tiny.")
    if args.device == "vulkan" and (obstacle := vulkan.detect(software=True).obstacle):
        raise BenchError(f"{obstacle} Without a GPU, try --device cpu --size tiny.")
    if args.model:
        model = resolve_model(args.model)
    else:
        print(f"The stand-in is kept in {args.folder}", file=sys.stderr, flush=True)
        model = standin.provide(args.folder, args.size, args.mix, args.router)
    longest = load_model(open_checkpoint(model)).context_length
    # llama.cpp gives each of two streams half of the context, in steps of 256 tokens.
    least = max(args.prompts[-1] + 1, 2 * (STREAM_PROMPT + args.n_gen + 256))
    needed = max(args.depths[-1] + max(*args.prompts, args.n_gen), least)
    ctx_size = args.ctx_size or min(longest, pages_for(needed) * PAGE_TOKENS)
    if ctx_size < least:
        raise BenchError(f"A context of {ctx_size} is too short: this -p and -n need {least}.")
    return Work(
        str(model.absolute()),
        args.device,
        ctx_size,
        within(args.depths, room(ctx_size, args.prompts, args.n_gen)),
        args.prompts,
        args.n_gen,
        args.rounds,
        args.sections,
        args.cache_type_k,
        args.cache_type_v,
        args.vram,
        args.threads,
        dict(args.set),
    )


def our_turn(results: Results, deadline: float) -> None:
    began = time.monotonic()

    def note(record: Record) -> None:
        if record.pop("ready", False):
            record["startup"] = time.monotonic() - began
        results.add(OURS, record)

    command = [sys.executable, "-m", "benchmarks.gpu.ours", json.dumps(asdict(results.work))]
    peak = process.run(command, note, deadline)
    results.add(OURS, {"kind": "facts", "peak_vram": peak.vram, "peak_ram": peak.ram})


def rival_turn(results: Results, args: argparse.Namespace, deadline: float) -> None:
    work = results.work
    threads = next((r["threads"] for r in results.records if "threads" in r), work.threads)
    usual = [depth for depth in work.depths if not work.vram or depth <= CAPPED_RIVAL_DEPTH]
    depths = within(args.rival_depths or usual, room(work.ctx_size, work.prompts, work.n_gen))
    folder = Path(args.rival).absolute()
    choices = Choices(folder, depths, args.rival_ubatch, args.rival_cpu_moe, args.rival_mmap)
    emit = partial(results.add, RIVAL)
    Rival(replace(work, threads=threads), choices, emit, deadline).take_turn()


def main(argv: Sequence[str] | None = None) -> int:
    args, began = options.parse(argv), time.monotonic()
    try:
        results = Results(plan_work(args), args.json, began)
    except (BenchError, PintpotError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    for turn in args.turns:
        try:
            if turn == "ours":
                our_turn(results, began + args.timeout)
            else:
                rival_turn(results, args, began + args.timeout)
        except (BenchError, OSError) as error:
            results.add(OURS if turn == "ours" else RIVAL, {"kind": "error", "message": str(error)})
        if not any(record["kind"] in ("samples", "kernels") for record in results.records):
            break  # with nothing to compare, more turns would only spend the GPU's time
    print(tables.summary(results.work, results.records))
    return int(any(record["kind"] == "error" for record in results.records))


if __name__ == "__main__":
    sys.exit(main())
