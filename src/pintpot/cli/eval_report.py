"""The results of `pintpot eval`: as tables, as JSON, and as a plot."""

import json
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from pintpot.cli.streams import notice, output
from pintpot.evaluate.comparison import EvalResult, EvalSuite, short_name
from pintpot.evaluate.estimates import Estimate
from pintpot.evaluate.plot import Point, plot
from pintpot.formats.output_file import writing

JSON_VERSION = 1
LOG_SECONDS = 120


@contextmanager
def progress() -> Iterator[Callable[[str], None]]:
    """Yields a function that shows each step: in place in a terminal, and now and then in a log."""
    console, logged = Console(stderr=True), time.monotonic()

    def show(step: str) -> None:
        nonlocal logged
        status.update(Text(step))  # a file's name is not markup
        if not console.is_terminal and time.monotonic() - logged >= LOG_SECONDS:
            logged = time.monotonic()
            notice(step)

    with console.status("Starting") as status:
        yield show


def one_line(result: EvalResult) -> str:
    figures = ", ".join(f"{name} {figure}" for name, figure in _figures(result).items() if figure)
    return f"{short_name(result.model)}, {_pair(result)}: {figures}"


def print_json(results: Sequence[EvalResult], suite: EvalSuite, reference: str | None) -> None:
    report = {
        "version": JSON_VERSION,
        "reference": reference,
        "chunk_length": suite.length,
        "unscored": suite.unscored,
        "hellaswag_tasks": len(suite.tasks),
        "results": [asdict(result) for result in results],
    }
    # The error of a single sample is unknown, and JSON has no NaN.
    report = json.loads(json.dumps(report), parse_constant=lambda _: None)
    output(json.dumps(report, indent=2) + "\n")


def print_tables(results: Sequence[EvalResult], suite: EvalSuite, reference: str | None) -> None:
    rows, depths = [], []
    for name, result in zip(_names(results), results, strict=True):
        who = {"Model": name, "KV": _pair(result)}
        sizes = {"Weights GB": result.weight_bytes, "KV GB": result.kv_bytes}
        rows.append(who | {k: f"{size / 1e9:.2f}" for k, size in sizes.items()} | _figures(result))
        for recall in result.needles:
            found = {f"At {depth}%": _percent(share) for depth, share in recall.by_depth.items()}
            depths.append(who | {"Needles in": f"{recall.length:,}"} | found)
    notes = ["± is one standard error. KV GB is with the model's own context full."]
    if tokens := sorted({result.tokens for result in results} - {0}):
        notes.append(
            f"Scored: {' or '.join(f'{count:,}' for count in tokens)} tokens, the last "
            f"{suite.length - suite.unscored:,} of each chunk of {suite.length:,}."
        )
    if any(result.kl_divergence for result in results):
        notes.append(f"KL divergence, in nats, and top-1 agreement are against {reference}.")
    if suite.tasks:
        notes.append(f"HellaSwag: {len(suite.tasks):,} tasks.")
    output("\n".join([*map(_table, filter(None, (rows, depths))), *notes]) + "\n")


def write_plot(results: Sequence[EvalResult], path: Path) -> None:
    title, qualities = _quality(results)
    points = [
        Point(f"{name}, {_pair(result)}", (result.weight_bytes + result.kv_bytes) / 1e9, quality)
        for name, result, quality in zip(_names(results), results, qualities, strict=True)
        if quality
    ]
    size = "Weights and a full KV cache, GB"
    with writing(path, overwrite=True) as file:
        file.write(plot(points, size, title, title.startswith("KL")).encode())


def _quality(results: Sequence[EvalResult]) -> tuple[str, Sequence[Estimate | None]]:
    """The most sensitive measure that was taken."""
    measures: dict[str, Sequence[Estimate | None]] = {
        "KL divergence (lower is better)": [
            r.kl_divergence.mean if r.kl_divergence else None for r in results
        ],
        "Perplexity (lower is better)": [r.perplexity for r in results],
        "HellaSwag (higher is better)": [r.hellaswag for r in results],
        "Needle recall (higher is better)": [r.needles[-1].overall for r in results if r.needles],
    }
    return next(measure for measure in measures.items() if any(measure[1]))


def _figures(result: EvalResult) -> dict[str, str]:
    kl = result.kl_divergence
    return {
        "Perplexity": _with_error(result.perplexity, 3) if result.perplexity else "",
        "KL mean": _with_error(kl.mean, _places(kl.mean.value)) if kl else "",
        "KL 99%": f"{kl.p99:.{_places(kl.p99)}f}" if kl else "",
        "KL max": f"{kl.max:.{_places(kl.max)}f}" if kl else "",
        "Top-1 %": _percent(kl.top1) if kl else "",
        "HellaSwag %": _percent(result.hellaswag) if result.hellaswag else "",
    } | {f"Needles in {recall.length:,}, %": _percent(recall.overall) for recall in result.needles}


def _places(value: float) -> int:
    """For three digits, down to what saved logits can tell apart."""
    return min(7, max(1, 2 - math.floor(math.log10(max(value, 1e-9)))))


def _with_error(estimate: Estimate, places: int, times: int = 1) -> str:
    value, error = (f"{number * times:z.{places}f}" for number in vars(estimate).values())
    return value if math.isnan(estimate.error) else f"{value} ± {error}"


def _percent(share: Estimate) -> str:
    return _with_error(share, 1, 100)


def _pair(result: EvalResult) -> str:
    return f"{result.cache_type_k}/{result.cache_type_v}"


def _names(results: Sequence[EvalResult]) -> list[str]:
    """Short, unless two files would then look alike."""
    models = {result.model for result in results}
    distinct = len(set(map(short_name, models))) == len(models)
    return [short_name(result.model) if distinct else result.model for result in results]


def _table(rows: Sequence[dict[str, str]]) -> str:
    """Markdown, which is how such tables get posted. No cell is cut to fit a terminal."""
    table = Table(box=box.MARKDOWN)
    names = [name for name in rows[0] if any(row[name] for row in rows)]
    for name in names:
        table.add_column(name, justify="left" if name in ("Model", "KV") else "right")
    for row in rows:
        table.add_row(*(Text(row[name] or "-") for name in names))
    console = Console(width=1000)
    with console.capture() as captured:
        console.print(table)
    return "".join(f"{line}\n" for line in captured.get().splitlines() if "|" in line)
