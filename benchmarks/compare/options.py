"""The command line of `make bench`."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from benchmarks.arguments import counts, names_from, positive
from benchmarks.compare.engines import BenchError
from benchmarks.compare.models import standin
from pintpot.loader import resolve_model
from tools.standin import ROUTERS, SIZES

MIXES = "ud_iq4_xs,ud_q4_k_xl,apex_compact"
SECTIONS = (
    *("short", "trained", "deep", "prompt", "operations", "growth", "compression", "threads"),
    *("overheads", "speculation", "streams"),
)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description="Times pintpot and its rivals, and prints Markdown."
    )
    option = parser.add_argument
    option("-m", "--model", help="a GGUF to use instead of stand-ins")
    option(
        "--size",
        default="slice",
        choices=SIZES,
        metavar="SIZE",
        help="the stand-ins' size: tiny, slice (default), full, slice-gemma4-26b and so on",
    )
    option("--mix", help=f"their quant types (default: {MIXES}; for another size, its usual ones)")
    option("--router", choices=ROUTERS, default="even", help="theirs (default: even)")
    option(
        "-s",
        "--sections",
        type=names_from(SECTIONS),
        help=f"some of {','.join(SECTIONS)} (default: all; with -m, --mix or another size, short)",
    )
    option("-t", "--threads", type=positive, default=2)
    option("-r", "--rounds", type=positive, default=5)
    option("-p", "--n-prompt", type=positive, default=512)
    option("-n", "--n-gen", type=positive, default=64)
    option("-c", "--ctx-size", type=positive, default=4096, help="for the short rows")
    option("-d", "--depth", type=positive, default=32768, help="of the deep rows' middle round")
    option("--long-prompt", type=positive, default=20_000, help="the prompt section's tokens")
    option("--growth", type=counts, default="0,32768,131072,261632", help="that section's depths")
    option("--plot", type=Path, help="write speed against depth to this SVG file")
    option("--startup", action="store_true", help="time process start to ready and to first token")
    option(
        "--rival-python",
        default=os.environ.get("RIVAL_PYTHON"),
        help="a Python that has llama-cpp-python (default: $RIVAL_PYTHON)",
    )
    option(
        "--ik-bench",
        default=os.environ.get("IK_BENCH"),
        help="ik_llama.cpp's llama-bench, with llama-sweep-bench beside it (default: $IK_BENCH)",
    )
    args = parser.parse_args(argv)
    if not args.startup and args.n_prompt + args.n_gen >= args.ctx_size:
        parser.error("-c must be more than -p plus -n")
    narrowed = args.model or args.mix or args.size != "slice"
    args.sections = args.sections or (["short"] if narrowed else SECTIONS)
    return args


def models(args: argparse.Namespace) -> list[Path]:
    """Sections that need only one take the first."""
    if not args.model:
        usual = MIXES if args.size == "slice" else SIZES[args.size].mix
        return [standin(args.size, mix, args.router) for mix in (args.mix or usual).split(",")]
    model = resolve_model(args.model)
    if not model.is_file():
        raise BenchError(f"The rivals read only GGUF files, and {model} is a folder.")
    return [model]
