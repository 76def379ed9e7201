"""`pintpot quantize`: writes a model as a smaller GGUF."""

import argparse
import os
import re
import time
from dataclasses import replace
from pathlib import Path

from pintpot.cli.signals import unwinding_on_signals
from pintpot.cli.streams import output, warn
from pintpot.core.units import amount, counted
from pintpot.errors import SettingsError
from pintpot.formats.checkpoint import Checkpoint
from pintpot.formats.gguf.reader import SHARD_NAME
from pintpot.formats.mapped_file import FileWatcher
from pintpot.formats.output_file import check_target, writing
from pintpot.loader import load_model, open_headers, resolve_model
from pintpot.loader.resolve import read_headers
from pintpot.options import Options
from pintpot.plan.hardware.host import probe
from pintpot.quantize import report
from pintpot.quantize.best_fit import best_fit
from pintpot.quantize.calibrate import DEFAULT_CHUNKS, calibrate, read_chunks
from pintpot.quantize.convert import convert, make_writer
from pintpot.quantize.imatrix import CHUNK_TOKENS, Imatrix, read_imatrix
from pintpot.quantize.mix import QuantMix, apply_recipe
from pintpot.quantize.progress import progress
from pintpot.quantize.recipe import SHIPPED, Recipe, find_recipe

DEFAULT_RECIPE = "Q4_K_M"

_RECIPE_NAME = re.compile("|".join([r"[IT]?Q\d_\w+", "B?F16", "F32", *SHIPPED]), re.IGNORECASE)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    for operand in ("source", "target", "mix"):  # as llama-quantize takes them
        add(operand, nargs="?", help=argparse.SUPPRESS)
    add("-o", "--output", type=_path, metavar="FILE", help="the GGUF to write")
    add(
        "--recipe",
        metavar="NAME",
        help=f"{', '.join(SHIPPED)}, one type, or a TOML file (default: {DEFAULT_RECIPE}; with "
        "--vram, --ram, --gpu or -c, the best mix that fits)",
    )
    sources = parser.add_mutually_exclusive_group().add_argument
    sources("--imatrix", type=_path, metavar="FILE", help="an importance matrix: .gguf or .dat")
    sources("--calibrate", type=_path, metavar="TEXT", help="compute one from this text file")
    add("--save-imatrix", type=_path, metavar="FILE", help="and keep it, for llama.cpp too")
    add(
        "--chunks",
        type=int,
        default=DEFAULT_CHUNKS,
        metavar="N",
        help=f"the most pieces of {CHUNK_TOKENS} tokens to read (default: {DEFAULT_CHUNKS})",
    )
    add("--dry-run", action="store_true", help="show the types and the size, and write nothing")
    add("--force", action="store_true", help="replace files that exist")


@unwinding_on_signals()
def run(options: Options, args: argparse.Namespace) -> int:
    options = _complete(options, args)
    hardware = options.hardware
    fitting = bool(hardware.vram or hardware.ram or hardware.gpu or options.fit.ctx_size)
    recipe = None if fitting and not args.recipe else find_recipe(args.recipe or DEFAULT_RECIPE)
    outputs = [] if args.dry_run else [path for path in (args.output, args.save_imatrix) if path]
    inputs = [path for path in (args.imatrix, args.calibrate, recipe and recipe.path) if path]
    imatrix = read_imatrix(args.imatrix) if args.imatrix else None
    if not os.path.exists(options.model):  # before a download
        for path in outputs:
            check_target(path, 0, args.force, inputs)

    name = options.model
    checkpoint = read_headers(name) if args.dry_run else open_headers(resolve_model(name))
    model = load_model(checkpoint)
    for path in outputs:
        check_target(path, 0, args.force, inputs + _files_of(checkpoint))
    if imatrix:
        imatrix.check(checkpoint)
    chunks = read_chunks(args.calibrate, checkpoint, model, args.chunks) if args.calibrate else []

    mix = None
    if args.output or args.dry_run:
        mix = apply_recipe(_choose(recipe, fitting, options, checkpoint), checkpoint)
        _print_mix(mix, checkpoint, imatrix, args.dry_run)
        if args.dry_run:
            return 0
        check_target(args.output, make_writer(checkpoint, mix, imatrix).file_bytes, args.force)

    threads, watch = options.fit.threads or probe().cores, FileWatcher(checkpoint.files)
    if chunks:
        tokens, steps = counted(sum(map(len, chunks)), "token"), len(model.mixers) * len(chunks)
        with progress(f"Calibrating on {tokens}", steps) as advance, watch.checking():
            imatrix = calibrate(checkpoint, chunks, args.calibrate.name, threads, advance)
        if args.save_imatrix:
            with writing(args.save_imatrix, args.force) as file:
                imatrix.write(file)
            output(f"Wrote {args.save_imatrix}\n")
    if mix:
        writer, start = make_writer(checkpoint, mix, imatrix), time.monotonic()
        with (
            writing(args.output, args.force) as file,
            progress("Quantizing", mix.bytes) as advance,
            watch.checking(),
        ):
            convert(checkpoint, writer, file, imatrix, threads, advance)
        output(f"Wrote {args.output} in {time.monotonic() - start:.0f} s\n")
    return 0


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _complete(options: Options, args: argparse.Namespace) -> Options:
    """Merges the positional arguments into the flags, and refuses those that conflict."""
    if args.target and not args.mix and _RECIPE_NAME.fullmatch(args.target):  # and not a file
        args.target, args.mix = None, args.target
    twice = (
        (args.source, options.model, "The model is named twice. Give the output with -o."),
        (args.target, args.output, "The output is named twice. Give the recipe with --recipe."),
        (args.mix, args.recipe, "The recipe is named twice. Leave one out."),
    )
    for word, flag, problem in twice:
        if word and flag:
            raise SettingsError(problem)
    options = replace(options, model=options.model or args.source or "")
    args.output = args.output or (args.target and _path(args.target))
    args.recipe = args.recipe or args.mix
    if not options.model:
        raise SettingsError("Name the model to quantize with -m: a GGUF or a safetensors folder.")
    if not (args.output or args.save_imatrix or args.dry_run):
        raise SettingsError("Name the file to write with -o, or look first with --dry-run.")
    if args.save_imatrix and not args.calibrate:
        raise SettingsError("--save-imatrix needs a text to compute it from. Add --calibrate TEXT.")
    real = os.path.realpath
    if args.save_imatrix and real(args.save_imatrix) == real(args.output or ""):
        raise SettingsError("-o and --save-imatrix name the same file. Give each its own.")
    if args.chunks < 1:
        raise SettingsError(f"--chunks must be 1 or more, not {args.chunks}.")
    options.validate()
    return options


def _files_of(checkpoint: Checkpoint) -> list[Path]:
    path = checkpoint.path
    if path.is_dir():
        return [file for file in path.iterdir() if file.suffix != ".gguf"]
    shard = SHARD_NAME.fullmatch(path.name)
    if shard is None:
        return [path]
    others = ((file, SHARD_NAME.fullmatch(file.name)) for file in path.parent.iterdir())
    return [file for file, name in others if name and name["stem"] == shard["stem"]]


def _choose(
    recipe: Recipe | None, fitting: bool, options: Options, checkpoint: Checkpoint
) -> Recipe:
    if recipe:
        if fitting:
            warn("the recipe decides the mix, whatever memory and context.")
        return recipe
    choice = best_fit(options, checkpoint)
    output(f"Chosen: {choice.why}.\nPlan: {choice.plan.fit.headline()}.\n")
    return choice.recipe


def _print_mix(mix: QuantMix, checkpoint: Checkpoint, imatrix: Imatrix | None, whole: bool) -> None:
    lines = [
        f"{checkpoint.name} as {mix.recipe.name}: {amount(mix.bytes)}, "
        f"{mix.bits_per_weight:.2f} bits a weight",
        *(report.table(mix) if whole else ()),
    ]
    output("".join(f"{line}\n" for line in lines))
    warn(*report.warnings(mix, checkpoint, imatrix))
