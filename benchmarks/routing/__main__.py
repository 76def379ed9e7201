"""Counts what a model's router does with real text, and prints Markdown. Nothing is timed.

Beside the texts are two made-up cases. `shifting` is the mixed text with new favourites every 256
tokens, and `even` is a router with none.
"""

import argparse
import hashlib
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from benchmarks import report
from benchmarks.arguments import positive, sizes
from benchmarks.compare.engines import BenchError
from benchmarks.routing import caches, habits, small_card, texts
from benchmarks.routing.trace import Choices, trace
from pintpot.chat import Tokenizer
from pintpot.errors import PintpotError
from pintpot.loader import load_model, open_checkpoint, resolve_model
from pintpot.plan.search import routing

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SHARES = (0.1, 0.25, 0.5)
FAR, STEP, SUBJECT = 256, 4, 256  # in tokens
DECAYS, MARGINS = (0.9, 0.95, 0.97, 0.98, 0.99, 0.995), (0.5, 1, 1.5, 2, 3)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.routing", description=__doc__)
    option = parser.add_argument
    option("-m", "--model", default=GRANITE, help=f"(default: {GRANITE})")
    option("-n", "--tokens", type=positive, default=2048, help="of each text (default: 2048)")
    option("-t", "--threads", type=positive, default=2)
    option("--top", type=sizes, default="1,2,4,8", help="count only a token's best so many experts")
    option("--random", action="store_true", help="read random tokens, as the speed benchmarks do")
    option("--keep", type=Path, metavar="FOLDER", help="keep the choices here, for the next run")
    option("--policies", action="store_true", help="also try other constants in the cache")
    option("--small-card", action="store_true", help="also predict Qwen3.6 on an 8 GB card")
    args = parser.parse_args(argv)
    if args.tokens <= max(caches.PROMPT, FAR):
        parser.error(f"-n must be more than {max(caches.PROMPT, FAR)}")
    return args


def traces(args: argparse.Namespace) -> tuple[dict[str, Choices], int]:
    """Each text's choices, and how many experts there are in all."""
    path = resolve_model(args.model)
    checkpoint = open_checkpoint(path)
    model = load_model(checkpoint)
    tokenizer, found = Tokenizer(checkpoint.vocabulary, model.vocab_size), {}
    read = texts.noise if args.random else texts.read
    for name, tokens in {n: read(n, tokenizer, args.tokens) for n in texts.NAMES}.items():
        source = f"{path.resolve()} {path.stat().st_mtime_ns}".encode() + tokens.tobytes()
        kept = args.keep and args.keep / f"{name}-{hashlib.sha256(source).hexdigest()[:16]}.npy"
        if kept and kept.exists():
            found[name] = np.load(kept)
            continue
        print(f"Reading the {name} text", file=sys.stderr)
        found[name] = trace(model, tokens, args.threads)
        if kept:
            args.keep.mkdir(parents=True, exist_ok=True)
            np.save(kept, found[name])
    return found, len(model.mixers) * checkpoint.hyperparameters["expert_count"]


def tables(found: Mapping[str, Choices], experts: int, tops: Sequence[int]) -> Iterator[str]:
    mixed = found["mixed"]
    shifting, even = (habits.renumbered(mixed, experts, every) for every in (SUBJECT, 1))
    cases = {**found, "shifting": shifting, "even": even}
    _, layers, used = mixed.shape
    for top in sorted({min(top, used) for top in tops}):
        best = {name: choices[..., :top] for name, choices in cases.items()}
        yield f"### The best {top} of {experts // layers} experts"
        yield _habits(best, experts, top * layers / experts)
        yield _caches(best, experts, top * layers / experts)


def _habits(cases: Mapping[str, Choices], experts: int, used_share: float) -> str:
    header = ["Text", "Repeats", f"Repeats at {FAR}", *(f"Busiest {s:.0%}" for s in SHARES)]
    rows = [
        [
            name,
            *(f"{habits.repeats(choices, distance):.1%}" for distance in (1, FAR)),
            *(f"{habits.busiest(choices, experts, share):.1%}" for share in SHARES),
            f"{habits.distinct(choices, STEP):.2f}",
        ]
        for name, choices in cases.items()
    ]
    two, several = (routing.touched_share(n, used_share) / used_share for n in (2, STEP))
    busiest = (f"{routing.hit_rate(share, used_share):.1%}" for share in SHARES)
    rows.append(["predicted", *[f"{2 - two:.1%}"] * 2, *busiest, f"{several:.2f}"])
    return report.markdown([*header, f"Experts of {STEP} tokens"], rows)


def _caches(cases: Mapping[str, Choices], experts: int, used_share: float) -> str:
    rows = []
    for share in SHARES:
        size = int(share * experts)
        for name, choices in cases.items():
            rates = (
                *caches.ours(choices, experts, size),
                routing.hit_rate(share, used_share),
                caches.most_used(choices, experts, size, cases["tuning"]),
                caches.lru(choices, size),
                caches.optimum(choices, experts, size),
            )
            rows.append([f"{share:.0%}", name, *(f"{rate:.1%}" for rate in rates)])
    header = ["Cached", "Text", "Hits", "Copies", "Predicted", "Fixed list", "LRU", "Optimum"]
    return report.markdown(header, rows)


def _policies(tuning: Choices, experts: int) -> str:
    """Hits less copies, as a mean over the cache's sizes: on one subject, and on changing ones."""
    cases = tuning, habits.renumbered(tuning, experts, SUBJECT)

    def gain(choices: Choices, decay: float, margin: float) -> str:
        rates = [caches.ours(choices, experts, int(s * experts), decay, margin) for s in SHARES]
        return f"{100 * np.mean([hits - copies for hits, copies in rates]):.1f}"

    rows = [
        [
            str(decay),
            *(", ".join(gain(each, decay, margin) for each in cases) for margin in MARGINS),
        ]
        for decay in DECAYS
    ]
    return report.markdown(["Decay", *(f"Margin {margin}" for margin in MARGINS)], rows)


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        found, experts = traces(args)
    except (BenchError, PintpotError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    for table in tables(found, experts, args.top):
        print(table, end="\n\n", flush=True)
    if args.policies:
        print(_policies(found["tuning"][..., : min(args.top)], experts), end="\n\n")
    if args.small_card:
        with tempfile.TemporaryDirectory() as folder:
            _, fit = small_card.plan_card(Path(folder))
            print(fit.headline(), small_card.table(fit, found, experts), sep="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
