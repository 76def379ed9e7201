"""Times pintpot on a GPU, in turns with llama.cpp's CUDA or Vulkan build if that is at hand."""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.arguments import counts, gibibytes, names_from, positive, sizes
from benchmarks.gpu import standin
from benchmarks.gpu.process import ROOT, has_driver
from benchmarks.gpu.rival import BENCH
from benchmarks.gpu.work import SECTIONS
from pintpot.options.declared import FIELDS


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.gpu",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    option = parser.add_argument_group("the model").add_argument
    option("-m", "--model", help="a GGUF to use instead of a stand-in")
    option("--size", default="full", choices=standin.SIZES, help="the stand-in's size")
    option("--mix", default="ud_iq4_xs", choices=standin.MIXES, metavar="MIX", help="its types")
    option("--router", default="even", choices=standin.ROUTERS, help="skewed has favourites")
    option("--folder", type=Path, default=ROOT / "build" / "standins", help="where it is kept")
    option(
        "--device",
        default="cuda" if has_driver() else "vulkan",
        choices=("cuda", "vulkan", "interpret", "cpu"),
        help="pintpot's",
    )
    option("--vram", type=gibibytes, help="act as a smaller GPU, such as 8GiB")
    option("-c", "--ctx-size", type=positive, help="if unset, what the greatest depth needs")
    option("-ctk", "--cache-type-k", default="f16", help="the type of cached keys")
    option("-ctv", "--cache-type-v", default="f16", help="the type of cached values")
    option("-t", "--threads", type=positive, help="if unset, pintpot chooses for both")
    option(
        "--set",
        type=setting,
        action="append",
        default=[],
        metavar="NAME=JSON",
        help="another of pintpot's settings, such as ubatch_size=2048 or n_cpu_moe=40",
    )

    option = parser.add_argument_group("the work").add_argument
    option("-s", "--sections", type=names_from(SECTIONS), default=",".join(SECTIONS), help="to run")
    option("-d", "--depths", type=counts, default="0,32768,262144", help="tokens already cached")
    option("-p", "--prompts", type=sizes, default="512,4096", help="tokens to prefill")
    option("-n", "--n-gen", type=positive, default=64, help="tokens to decode")
    option("-r", "--rounds", type=positive, default=3, help="timings of each, in each turn")
    option(
        "--turns",
        type=names_from(("ours", "rival")),
        help="if unset, ours; or with a rival, ours,rival,ours",
    )
    option("--timeout", type=positive, default=540, help="stop after these seconds, and report")
    option("--json", type=Path, metavar="FILE", help="write every result here as it comes")

    option = parser.add_argument_group("llama.cpp").add_argument
    option(
        "--rival",
        metavar="FOLDER",
        help="holds llama-bench and llama-batched-bench; or $LLAMA_CUDA_BIN, $LLAMA_VULKAN_BIN",
    )
    option(
        "--rival-depths",
        type=counts,
        help="it must read a prompt this long; if unset, --depths, but 32768 at most with --vram",
    )
    option("--rival-ubatch", type=sizes, default="512,2048,4096", help="the -ub values to try")
    option("--rival-cpu-moe", type=int, help="its --n-cpu-moe; if unset, the fewest that fit")
    option(
        "--rival-mmap",
        default="best",
        choices=("best", "on", "off"),
        help="best tries both when experts are in RAM",
    )

    args = parser.parse_args(argv)
    variable = "LLAMA_VULKAN_BIN" if args.device == "vulkan" else "LLAMA_CUDA_BIN"
    args.rival = args.rival or os.environ.get(variable)
    args.turns = args.turns or (["ours", "rival", "ours"] if args.rival else ["ours"])
    if "rival" in args.turns and not (args.rival and Path(args.rival, BENCH).is_file()):
        parser.error(f"--rival or {variable} must name a folder that holds {BENCH}")
    return args


def setting(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    if name not in FIELDS:
        raise ValueError(text)
    return name, json.loads(value)
