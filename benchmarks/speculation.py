"""What speculation gains, and what it costs where it cannot gain. Prints Markdown.

demo: copying, editing and prose on the demo model, with `auto` and with `none`, in turns.
steps: steps of 1 to 8 tokens on a slice, in turns.
failing: a stand-in whose MTP layer is never right, with `auto` and with `none`, token by token.
    A second `none` shows how small a difference the run can tell.
"""

import argparse
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks import lockstep, report
from benchmarks.arguments import names_from, positive
from benchmarks.compare.engines import BenchError
from benchmarks.compare.models import standin
from pintpot.chat import Conversation
from pintpot.core.step import SHORT_SPAN, Span
from pintpot.engine import Finish
from pintpot.engine.request import DraftCounts
from pintpot.errors import PintpotError
from pintpot.loader import resolve_model
from pintpot.options import Options
from pintpot.runtime import Done, Piece, Runtime, TextRequest, load_backend, start
from tools.standin import ROUTERS, write

SECTIONS = ("demo", "steps", "failing")
CTX_SIZE = 2048
STEPS_A_ROUND = 8

FILE = '''def load_orders(path, limit=None):
    """Read the orders of one day, and skip those that were cancelled."""
    orders = []
    with open(path, encoding="utf-8") as source:
        for number, line in enumerate(source, 1):
            fields = line.rstrip().split(";")
            if len(fields) != 4:
                raise ValueError(f"line {number} has {len(fields)} fields")
            customer, item, quantity, state = fields
            if state == "cancelled":
                continue
            orders.append(Order(customer, item, int(quantity)))
            if limit is not None and len(orders) >= limit:
                break
    return orders
'''
CODE = f"```python\n{FILE}```\n\n"
GREEDY = {"temperature": 0}
# What is asked, how it is sampled, and what shows that the model has done it.
TASKS = {
    "Copy a file": (CODE + "Repeat this code exactly, and say nothing else.", GREEDY, FILE[:99]),
    "Edit a file": (
        f"Rename this function to `read_sales`, and change nothing else.\n\n{CODE}",
        GREEDY,
        "def read_sales(path",
    ),
    "Prose": ("Tell a long story about a lighthouse keeper and a storm.", {"seed": 1}, ""),
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.speculation",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    option = parser.add_argument
    option(
        "-s",
        "--sections",
        type=names_from(SECTIONS),
        default=SECTIONS[:2],
        help=f"some of {','.join(SECTIONS)} (default: the first two)",
    )
    option("-m", "--model", help="a model to use instead, in every section")
    option("--mix", default="ud_iq4_xs", help="the stand-ins' quant types (default: ud_iq4_xs)")
    option("--router", choices=ROUTERS, default="even", help="theirs (default: even)")
    option("--size", default="full", help="of the stand-in for `failing` (default: full)")
    option("--hollow", action="store_true", help="write that one with holes for weights")
    option("-t", "--threads", type=positive, default=2)
    option("-r", "--rounds", type=positive, default=5)
    option("-p", "--n-prompt", type=positive, default=512, help="for `failing`")
    option("-n", "--n-gen", type=positive, default=200, help="the most tokens in an answer")
    args = parser.parse_args(argv)
    if args.n_prompt + args.n_gen >= CTX_SIZE:
        parser.error(f"-p plus -n must be less than {CTX_SIZE}")
    return args


def demo(args: argparse.Namespace) -> str:
    rows = []
    with _started(args.model or "demo", args.threads, "none", "auto") as runtimes:
        for name, (text, sampling, sign) in TASKS.items():
            conversation = Conversation([{"role": "user", "content": text}])
            request = TextRequest(conversation, sampling, args.n_gen)
            plain, drafted = _in_turns(runtimes, [request] * args.rounds, sign)
            rows.append([name, *_compared(plain, drafted, _decode), _accepted(drafted)])
    header = ["Work", "`none`, tokens/s", "`auto`, tokens/s", "Ratio", "Drafts accepted"]
    return f"{args.model or 'The demo model'}, decoding.\n\n" + report.markdown(header, rows)


def steps(args: argparse.Namespace) -> str:
    path = resolve_model(args.model) if args.model else standin("slice", args.mix, args.router)
    backend = load_backend(_options(str(path), args.threads, "ngram")).backend
    rng, pages = np.random.default_rng(0), np.arange(backend.capacity.pages, dtype=np.int32)
    counts = range(1, SHORT_SPAN + 1)

    def step(count: int) -> float:
        # Random tokens choose experts of their own, as drafts do.
        tokens = rng.integers(backend.vocab_size, size=count, dtype=np.int32)
        span = Span(tokens, 64, pages, 0, count, top_k=20)
        began = time.perf_counter()
        backend.step([span])
        return time.perf_counter() - began

    with closing(backend):
        backend.step([Span(np.arange(64, dtype=np.int32), 0, pages, 0)])
        rounds = [
            np.median([[step(count) for count in counts] for _ in range(STEPS_A_ROUND)], axis=0)
            for _ in range(1 + args.rounds)
        ][1:]
    rows = [
        [
            str(count),
            report.spread([1e3 * each[count - 1] for each in rounds], 1),
            report.spread([each[count - 1] / each[0] for each in rounds], 2),
        ]
        for count in counts
    ]
    header = ["Tokens", "Step, ms", "In one-token steps"]
    return f"{path.stem}, with the best 20 logits of every token.\n\n" + report.markdown(
        header, rows
    )


def failing(args: argparse.Namespace) -> str:
    with ExitStack() as stack:
        if not (model := args.model):
            path = Path(stack.enter_context(tempfile.TemporaryDirectory())) / f"{args.size}.gguf"
            print(f"Writing {path}", file=sys.stderr)
            write(path, args.size, args.mix, sparse=args.hollow, mtp=True, router=args.router)
            model = str(path)
        runtimes = stack.enter_context(_started(model, args.threads, "none", "auto", "none"))
        if not runtimes[1].plan.weights.mtp:
            raise BenchError(f"{model} was loaded with no MTP layer.")
        vocabulary = runtimes[0].checkpoint.vocabulary
        assert vocabulary
        rng, words = random.Random(0), range(len(vocabulary.tokens) // 2)
        # So hot that the text is noise, which no proposer can draft.
        noise = {"temperature": 1000, "top_k": 0, "top_p": 1, "seed": 1}
        requests = [
            TextRequest(rng.choices(words, k=args.n_prompt), noise, args.n_gen, ignore_eos=True)
            for _ in range(1 + args.rounds)
        ]
        rounds = []
        for request in requests:
            answers = lockstep.answer(runtimes, request, rng)
            _require_same([answer.tokens for answer in answers])
            rounds.append([answer.finish for answer in answers])
    plain, drafted, control = zip(*rounds[1:], strict=True)  # the first round reads the file in
    speeds = {f"Prefill {args.n_prompt}": _prefill, f"Decode {args.n_gen}": _decode}
    rows = [
        [name, *_compared(plain, drafted, speed, 3), _compared(plain, control, speed, 3)[-1]]
        for name, speed in speeds.items()
    ]
    header = ["Work", "`none`, tokens/s", "`auto`, tokens/s", "Ratio", "A second `none`"]
    title = f"{Path(model).stem}{', hollow' * args.hollow}, with an MTP layer that is never right."
    return f"{title} Drafts accepted: {_accepted(drafted)}.\n\n{report.markdown(header, rows)}"


def _options(model: str, threads: int, spec_type: str) -> Options:
    return Options.of(
        model,
        device="cpu",
        threads=threads,
        spec_type=spec_type,
        ctx_size=CTX_SIZE,
        parallel=1,
        cache_ram=0,
    )


@contextmanager
def _started(model: str, threads: int, *spec_types: str) -> Iterator[list[Runtime]]:
    """They map the same file, so its weights are in memory once."""
    with ExitStack() as stack:
        yield [
            stack.enter_context(closing(start(_options(model, threads, spec_type), {})))
            for spec_type in spec_types
        ]


def _in_turns(
    runtimes: Sequence[Runtime], requests: Sequence[TextRequest], sign: str
) -> list[list[Finish]]:
    finishes: list[list[Finish]] = [[] for _ in runtimes]
    for number, request in enumerate(requests):
        answers = []
        # The order alternates, so that a drift in the machine's speed favours neither.
        for side in (0, 1)[:: -1 if number % 2 else 1]:
            *pieces, done = runtimes[side].stream(request)
            assert isinstance(done, Done)
            answers.append([p.token.id for p in pieces if isinstance(p, Piece) and p.token])
            if sign not in "".join(p.content for p in pieces if isinstance(p, Piece)):
                raise BenchError(f"The model did not do as it was asked: {sign!r} is missing.")
            finishes[side].append(done.finish)
        _require_same(answers)
    return finishes


def _require_same(answers: Sequence[list[int]]) -> None:
    if any(answer != answers[0] for answer in answers):
        raise BenchError("Speculation changed an answer, so its speed means nothing.")


def _decode(finish: Finish) -> float:
    return (finish.generated_tokens - 1) / finish.generation_seconds


def _prefill(finish: Finish) -> float:
    return (finish.prompt_tokens - finish.cached_tokens) / finish.prompt_seconds


def _compared(
    plain: Sequence[Finish],
    drafted: Sequence[Finish],
    speed: Callable[[Finish], float],
    digits: int = 2,
) -> list[str]:
    before, after = ([speed(finish) for finish in side] for side in (plain, drafted))
    ratio = report.spread(report.ratios(after, before), digits)
    return [f"{median(before):.1f}", f"{median(after):.1f}", ratio]


def _accepted(finishes: Sequence[Finish]) -> str:
    drafts = sum((each for finish in finishes for each in finish.drafts.values()), DraftCounts())
    tokens = sum(finish.generated_tokens for finish in finishes)
    return f"{drafts.accepted} of {drafts.drafted}, in {tokens} tokens"


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    print(f"{args.threads} threads: the median (lowest-highest) of {args.rounds} rounds.")
    try:
        for name in args.sections:
            section = {"demo": demo, "steps": steps, "failing": failing}[name]
            print(f"\n{section(args)}", flush=True)
    except (BenchError, PintpotError) as error:
        print(error, file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
