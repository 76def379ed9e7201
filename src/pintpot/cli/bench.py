"""`pintpot bench`: how fast the back end reads and writes tokens, beside the memory's limit."""

import argparse
import json
import statistics
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass

import numpy as np
from rich.console import Console
from rich.table import Table

from pintpot.backends import cpu
from pintpot.cli.streams import output, warn
from pintpot.core.candidates import QueuedStep, Rules, SamplingBackend, Selection, if_sampling
from pintpot.core.step import PAGE_TOKENS, Backend, Span, pages_for
from pintpot.errors import SettingsError
from pintpot.options import Options
from pintpot.plan.fit import Fit
from pintpot.plan.hardware import rates
from pintpot.runtime import Loaded, load_backend

TOP_K = 20  # as in Qwen's sampling settings
DEPTH_NOTE = (
    "Depth is reached by copying one page of real keys and values, not by reading a long prompt."
)


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Spread":
        return cls(statistics.median(samples), min(samples), max(samples))

    def text(self, unit: float = 1) -> str:
        return f"{self.median / unit:.1f} ({self.low / unit:.1f}-{self.high / unit:.1f})"


@dataclass(frozen=True)
class Row:
    depth: int
    prefill: Spread  # tokens/s
    decode: Spread
    decode_bytes: int  # weights, cache and state that one token reads
    bandwidth_share: float
    predicted_prefill: float | None  # by the planner
    predicted_decode: float | None
    prefill_profile: dict[str, float]  # each operation's share of the time, on the CPU back end
    decode_profile: dict[str, float]


@dataclass(frozen=True)
class BenchReport:
    model: str
    threads: int
    instruction_set: str
    prompt_tokens: int
    decode_tokens: int
    rounds: int
    bandwidth: Spread  # bytes/s
    rows: list[Row]
    note: str = DEPTH_NOTE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option = parser.add_argument
    option("-p", "--n-prompt", type=int, default=512, help="tokens to prefill (default: 512)")
    option("-n", "--n-gen", type=int, default=64, help="tokens to decode (default: 64)")
    option("-d", "--n-depth", default="0,4096", help="tokens already cached (default: 0,4096)")
    option("-r", "--repetitions", type=int, default=5, help="rounds (default: 5)")
    option("--json", action="store_true", help="print JSON, with each op's time share")


def run(options: Options, args: argparse.Namespace) -> int:
    for flag, value in (("-p", args.n_prompt), ("-n", args.n_gen), ("-r", args.repetitions)):
        if value < 1:
            raise SettingsError(f"{flag} must be at least 1, not {value}.")
    options.validate()  # here, so that the note on -c below is not added to its errors
    depths = _parse_depths(args.n_depth)
    needed = max(max(depths) + max(args.n_prompt, args.n_gen), PAGE_TOKENS)
    rates.forget()  # so that the prediction is for the machine as it is now
    try:
        loaded = load_backend(
            options.with_values(ctx_size=needed, parallel=1, cache_ram=0, no_mmproj=True)
        )
    except SettingsError as error:
        raise SettingsError(f"{error} (For bench, -c is the greatest -d plus -p or -n.)") from error
    with closing(loaded.backend), loaded.watch.checking():
        warn(*loaded.plan.warnings)
        if needed > loaded.plan.fit.ctx_size:
            raise SettingsError(
                f"The greatest -d plus -p or -n is {needed}, and this model's context is "
                f"{loaded.plan.fit.ctx_size}. Lower -d."
            )
        report = _measure(loaded, options, depths, args)
    if args.json:
        output(json.dumps(asdict(report), indent=2) + "\n")
    else:
        _print_table(report)
    return 0


class Stopwatch:
    """Times steps of random tokens in one sequence."""

    def __init__(self, backend: Backend, ubatch_size: int) -> None:
        self._backend = backend
        self._ubatch_size = ubatch_size
        self._pages = np.arange(backend.capacity.pages, dtype=np.int32)
        self._random = np.random.default_rng(0)

    def fill(self) -> None:
        """Write every page. Untouched ones would all be one zero page, which the CPU caches."""
        self.prefill(0, PAGE_TOKENS)
        for page in range(1, len(self._pages)):
            self._backend.copy_page(0, page)

    def prefill(self, depth: int, tokens: int) -> float:
        began, end = time.perf_counter(), depth + tokens
        for start in range(depth, end, self._ubatch_size):
            count = min(self._ubatch_size, end - start)
            self._backend.step([self._span(start, count, outputs=int(start + count == end))])
        return tokens / (time.perf_counter() - began)

    def decode(self, depth: int, tokens: int) -> float:
        began = time.perf_counter()
        spans = (self._span(start, 1, outputs=1) for start in range(depth, depth + tokens))
        if sampling := if_sampling(self._backend):
            self._sample(sampling, spans)
        else:
            for span in spans:
                self._backend.step([span])
        return tokens / (time.perf_counter() - began)

    def take_profile(self) -> dict[str, float]:
        return self._backend.take_profile() if isinstance(self._backend, cpu.CpuBackend) else {}

    def _sample(self, backend: SamplingBackend, spans: Iterable[Span]) -> None:
        """As the engine does: where it can, each step is queued before the last is read."""
        overlaps = bool(backend.enable_overlap())
        unread: list[QueuedStep] = []
        for span in spans:
            unbiased, k = (np.empty(0, np.int32), np.empty(0, np.float32)), span.top_k
            rules = Rules(self._backend.vocab_size, *unbiased, 1, 0, 0, k, k, 1, 0, 1)
            selection = Selection(rules, [], 0, self._random.random())
            unread.append(backend.queue([span], [selection], follows=bool(unread)))
            if len(unread) > overlaps:
                unread.pop(0)()
        for wait in unread:
            wait()

    def _span(self, start: int, count: int, outputs: int) -> Span:
        tokens = self._random.integers(self._backend.vocab_size, size=count, dtype=np.int32)
        pages = self._pages[: pages_for(start + count)]
        top_k = min(TOP_K, self._backend.vocab_size)
        return Span(tokens, start, pages, 0, outputs, top_k=top_k)


def _measure(
    loaded: Loaded, options: Options, depths: list[int], args: argparse.Namespace
) -> BenchReport:
    plan, watch = loaded.plan, Stopwatch(loaded.backend, loaded.plan.engine.ubatch_size)
    bandwidths: list[float] = []
    prefills: dict[int, list[float]] = {depth: [] for depth in depths}
    decodes: dict[int, list[float]] = {depth: [] for depth in depths}
    profiles = {depth: (Counter[str](), Counter[str]()) for depth in depths}
    with Console(stderr=True).status("Warming up") as status:
        watch.fill()
        watch.prefill(0, args.n_prompt)
        watch.decode(0, 1)
        watch.take_profile()
        # Every round visits every depth, so that a busy moment does not fall on one row.
        for number in range(1, args.repetitions + 1):
            bandwidths.append(_read_bandwidth(loaded))
            for depth in depths:
                status.update(f"Round {number} of {args.repetitions}, depth {depth:,}")
                prefills[depth].append(watch.prefill(depth, args.n_prompt))
                profiles[depth][0].update(watch.take_profile())
                decodes[depth].append(watch.decode(depth, args.n_gen))
                profiles[depth][1].update(watch.take_profile())

    bandwidth, rows = Spread.of(bandwidths), []
    for depth in depths:
        cache = (depth + args.n_gen // 2) * plan.fit.footprint.page_bytes // PAGE_TOKENS
        read = loaded.model.decode_bytes + cache + plan.fit.footprint.slot_bytes
        read -= loaded.backend.head_saving if isinstance(loaded.backend, cpu.CpuBackend) else 0
        decode = Spread.of(decodes[depth])
        share = decode.median * read / bandwidth.median
        shares = ({op: p[op] / p.total() for op in p} for p in profiles[depth])
        predicted = _predict(plan.fit, depth, args.n_prompt, args.n_gen)
        rows.append(
            Row(depth, Spread.of(prefills[depth]), decode, read, share, *predicted, *shares)
        )
    kernels = "numpy" if options.fit.device == "reference" else cpu.instruction_sets()[0]
    kernels += (
        f" and {plan.backend.device}, {plan.fit.headline()}" if plan.backend.placement else ""
    )
    counts = args.n_prompt, args.n_gen, args.repetitions
    return BenchReport(options.model, plan.backend.threads, kernels, *counts, bandwidth, rows)


def _predict(fit: Fit, depth: int, prompt: int, answer: int) -> tuple[float | None, float | None]:
    """Tokens a second, of prefill and of decode."""
    if fit.predictor is None:
        return None, None
    return (
        prompt / fit.predictor.prefill_seconds(fit.layout, depth, prompt),
        1 / fit.predictor.decode_seconds(fit.layout, depth + answer // 2),
    )


def _read_bandwidth(loaded: Loaded) -> float:
    """Of the memory that holds the dense weights."""
    if loaded.plan.backend.placement:
        from pintpot.backends import gpu

        if isinstance(loaded.backend, gpu.GpuBackend) and not loaded.backend.platform.emulated:
            return loaded.backend.read_bandwidth()
    return cpu.read_bandwidth(loaded.plan.backend.threads)


def _parse_depths(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in parts):
        raise SettingsError(
            f"-d takes token counts with commas between, like 0,4096, not {text!r}."
        )
    return sorted({int(part) for part in parts})


def _rate(predicted: float | None) -> str:
    return f"{predicted:.1f}" if predicted else "-"


def _print_table(report: BenchReport) -> None:
    table = Table()
    for heading in ("Depth", "Work", "Tokens/s", "Predicted", "GB a token", "Of bandwidth"):
        table.add_column(heading, justify="right")
    prefill, decode = f"Prefill {report.prompt_tokens}", f"Decode {report.decode_tokens}"
    for row in report.rows:
        limit = f"{row.decode_bytes / 1e9:.2f}", f"{row.bandwidth_share:.0%}"
        table.add_row(f"{row.depth:,}", prefill, row.prefill.text(), _rate(row.predicted_prefill))
        table.add_row("", decode, row.decode.text(), _rate(row.predicted_decode), *limit)
    console = Console(markup=False, highlight=False)
    console.print(f"{report.model}: {report.threads} threads, {report.instruction_set}")
    console.print(f"Memory reads at {report.bandwidth.text(1e9)} GB/s.")
    console.print(table)
    console.print(f"Tokens/s: the median (lowest-highest) of {report.rounds} rounds.")
    if report.rows[-1].depth:
        console.print(report.note)
