"""Runs every task through each API of each server, and prints a table."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks import report
from benchmarks.agents.audit import Audit, audit
from benchmarks.agents.dialects import DIALECTS
from benchmarks.agents.loop import Run, run_task
from benchmarks.agents.tasks import TASKS
from benchmarks.arguments import names_from, positive
from benchmarks.compare import engines
from benchmarks.compare.engines import PINTPOT, BenchError
from benchmarks.compare.models import ROOT
from benchmarks.compare.short_context import OURS, read_into_page_cache
from pintpot.errors import PintpotError
from pintpot.loader import resolve_model

MODELS = ("HuggingFaceTB/SmolLM3-3B", "ibm-granite/granite-3.1-1b-a400m-instruct")
RIVAL = "llama-server"
HEADER = [
    *(
        "Model",
        "API",
        "Server",
        f"Solved, of {len(TASKS)}",
        "With help",
        "Calls",
        "Lost",
        "Altered",
    ),
    *("Turns", "Unchecked", "Errors", "Tokens read again", "Tokens written", "Seconds"),
]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.agents", description=__doc__)
    option = parser.add_argument
    option("-m", "--model", help=f"a GGUF, or a model to quantize (default: {', '.join(MODELS)})")
    option("-t", "--threads", type=positive, default=2)
    option("--apis", type=names_from(tuple(DIALECTS)), default=list(DIALECTS))
    option("--log", type=Path, help="append every turn to this file, as lines of JSON")
    option(
        "--llama-server",
        default=os.environ.get("LLAMA_SERVER"),
        help="the rival, built for this CPU (default: $LLAMA_SERVER; otherwise it is left out)",
    )
    return parser.parse_args(argv)


def as_gguf(name: str) -> Path:
    """Both servers read the same file."""
    if (model := resolve_model(name)).is_file():
        return model
    path = ROOT / "build" / "models" / f"{Path(name).name}-Q4_K_M.gguf"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        command = [*PINTPOT, "quantize", "-m", name, "--recipe", "Q4_K_M", "-o", str(path)]
        if subprocess.run(command, stdout=sys.stderr).returncode:
            raise BenchError(f"{name} could not be quantized.")
    return path


def rows(model: Path, args: argparse.Namespace) -> Iterator[list[str]]:
    """Each API has a new server, so that it finds nothing of the last one's in the cache."""
    programs = {OURS: [*PINTPOT, "serve", "--cache-disk", "0"]}
    if args.llama_server:
        programs[RIVAL] = [args.llama_server]
    flags = ["-m", str(model), "-t", str(args.threads), "-c", "8192"]
    flags += ["--temp", "0", "--reasoning", "off"]
    for number, api in enumerate(args.apis):
        for name in list(programs)[:: -1 if number % 2 else 1]:
            read_into_page_cache(model)
            with engines.serving(name, programs[name] + flags) as port:
                url, runs, checked = f"http://127.0.0.1:{port}", [], Audit()
                for task in TASKS:
                    runs.append(run := run_task(task, DIALECTS[api](url, task.request)))
                    _note(run, [model.stem, api, name], args.log)
                for run in runs:
                    audit(run, url, checked)
            yield [model.stem, api, name, *map(str, _figures(runs, checked))]


def _figures(runs: Sequence[Run], checked: Audit) -> list[int]:
    turns = [turn for run in runs for turn in run.turns]
    return [
        sum(run.solved and not run.helped for run in runs),
        sum(run.solved for run in runs),
        *(sum(len(turn.calls) for turn in turns), checked.lost, checked.altered),
        *(len(turns), checked.unchecked, sum(bool(run.error) for run in runs)),
        sum(run.tokens_read_again for run in runs),
        sum(turn.generated_tokens for turn in turns),
        round(sum(run.seconds for run in runs)),
    ]


def _note(run: Run, where: list[str], log: Path | None) -> None:
    outcome = "solved" if run.solved else f"not solved {run.error}".strip()
    print(f"{', '.join(where)}, {run.task.name}: {outcome}, {run.seconds:.1f} s", file=sys.stderr)
    if log:
        record = {"where": where, "task": run.task.name, "outcome": outcome, "results": run.results}
        with log.open("a", encoding="utf-8") as file:
            print(json.dumps(record | {"turns": list(map(asdict, run.turns))}), file=file)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        for name in [args.model] if args.model else MODELS:
            print(report.markdown(HEADER, list(rows(as_gguf(name), args))), end="\n\n", flush=True)
    except (BenchError, PintpotError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
