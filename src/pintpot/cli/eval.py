"""`pintpot eval`: models and cache types side by side, on the same tests."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pintpot.cli.signals import unwinding_on_signals
from pintpot.cli.streams import read_text, warn
from pintpot.core.kv_codecs import CODECS
from pintpot.errors import SettingsError
from pintpot.migrate.flags.adapt import kv_type
from pintpot.options import Options, values

if TYPE_CHECKING:
    from pintpot.evaluate.comparison import EvalSuite
    from pintpot.evaluate.saved_logits import SavedLogits

DEFAULT_CHUNK = 512
MAX_TEXT_BYTES = 64 * 2**20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    count, many = _typed(values.at_least(1)), {"action": "append", "default": []}

    def option(names: str, value: str, help: str, **more: Any) -> None:
        parser.add_argument(*names.split(), metavar=value, help=help, **more)

    def switch(name: str, help: str) -> None:
        parser.add_argument(name, action="store_true", help=help)

    parser.add_argument("others", nargs="*", metavar="MODEL", help="more models to compare")
    option("-m --model", "MODEL", argparse.SUPPRESS, dest="models", **many)
    option("--kv", "K/V,K/V", "cache types to compare, as in q8_0,q8_0/turbo4", **many)
    option("-f --file", "TEXT", "a text, for perplexity and divergence; -c is a chunk's length")
    option("--chunks", "N", "use only the first N (default: all)", type=_typed(values.at_least(-1)))
    option("--unscored", "N", "a chunk's first tokens, only read (default: half)", type=count)
    option("--reference", "MODEL", "a model, or saved logits, to take the divergence from")
    option("--save-logits --save-all-logits", "FILE", "keep the reference's, or the first model's")
    option("--kl-divergence-base", "FILE", argparse.SUPPRESS)
    switch("--kl-divergence", "take the first model as the reference")
    option("--hellaswag", "FILE", "its validation set, as JSONL or text", nargs="?", const="")
    option("--hellaswag-tasks", "N", "how many to draw (default: 400)", type=count, default=400)
    option("--needle", "N,N", "lengths of context to test recall in", type=_typed(_lengths))
    option("--needle-trials", "N", "texts of each length (default: 4)", type=count, default=4)
    option("--plot", "FILE", "draw quality against size, as SVG")
    switch("--json", "print the results as JSON")


@unwinding_on_signals()
def run(options: Options, args: argparse.Namespace) -> int:
    from pintpot.cli import eval_report as report
    from pintpot.evaluate.comparison import Comparison

    _as_llama_perplexity(args)
    saved = _saved_reference(args)
    candidates, compare = _candidates(options, args, saved is not None)
    suite = _suite(options, args, saved)
    save_to, plot_to = _outputs(args)
    if suite.text is None and not saved and (save_to or args.reference or args.kl_divergence):
        raise SettingsError("Divergence is taken over a text. Name one with -f.")
    if len(candidates) == 1 and not (saved or save_to) and (args.reference or args.kl_divergence):
        raise SettingsError(
            "There is nothing to compare the reference with. Name another model, or --kv types."
        )
    results = []
    comparison = Comparison(candidates, suite, saved, save_to, compare and len(candidates) > 1)
    with report.progress() as show:
        for result in comparison.run(show):
            results.append(result)
            if len(candidates) > 1:  # so that an interrupted run leaves its figures
                print(report.one_line(result), file=sys.stderr, flush=True)
    warn(*comparison.warnings)
    reference = comparison.reference.model if comparison.reference else None
    (report.print_json if args.json else report.print_tables)(results, suite, reference)
    if plot_to:
        report.write_plot(results, plot_to)
    return 0


def _as_llama_perplexity(args: argparse.Namespace) -> None:
    if args.hellaswag == "":
        if not args.file:
            raise SettingsError("--hellaswag needs a file, such as hellaswag_val.jsonl.")
        args.hellaswag, args.file = args.file, None
    if base := args.kl_divergence_base:  # it writes this file, unless told to compare with it
        if args.kl_divergence or os.path.exists(base):
            args.reference = base
        else:
            args.save_logits = base


def _saved_reference(args: argparse.Namespace) -> "SavedLogits | None":
    from pintpot.evaluate.saved_logits import SavedLogits, holds_logits

    name = os.path.expanduser(args.reference or "")
    if name and (args.kl_divergence_base or holds_logits(name)):
        if args.save_logits:
            raise SettingsError(f"{name} is saved already. Leave out --save-logits.")
        return SavedLogits(Path(name))
    return None


def _candidates(
    options: Options, args: argparse.Namespace, is_saved: bool
) -> tuple[list[Options], bool]:
    """Every model with every pair, and whether the first is to be the reference."""
    from pintpot.plan.search import kv_pairs

    models = list(filter(None, [*args.models, *args.others])) or [options.model]
    if not models[0]:
        raise SettingsError("Name a model with -m. To try pintpot on a small one, use -m demo.")
    pairs = [_pair(text) for given in args.kv for text in given.split(",")]
    keys, stored = options.fit.cache_type_k or "f16", options.fit.cache_type_v or "f16"
    # --kv names codecs exactly, so that a rotated one can be compared with a plain one.
    pairs = pairs or kv_pairs.ladder(
        replace(options.fit, cache_type_k=keys, cache_type_v=stored), ()
    )
    rows = [(model, *pair) for model in models for pair in pairs]
    compare = not is_saved and bool(args.reference or args.kv or args.kl_divergence)
    if compare:
        rows.insert(0, (args.reference or models[0], "f16", "f16"))
    return [
        options.with_values(model=model, **kv_pairs.as_options((keys, stored)))
        for model, keys, stored in dict.fromkeys(rows)
    ], compare


def _pair(text: str) -> tuple[str, str]:
    names = [kv_type(name.strip().lower()) for name in text.split("/")]
    if len(names) > 2 or not all(name in CODECS for name in names):
        raise SettingsError(
            f"--kv takes a type, or one for keys and one for values as in q8_0/turbo4, not "
            f"{text!r:.40}. The types are {', '.join(CODECS)}."
        )
    return names[0], names[-1]


def _suite(options: Options, args: argparse.Namespace, saved: "SavedLogits | None") -> "EvalSuite":
    from pintpot.evaluate import hellaswag
    from pintpot.evaluate.chunks import default_unscored
    from pintpot.evaluate.comparison import EvalSuite

    if not (args.file or saved or args.hellaswag or args.needle):
        raise SettingsError("Name a test: -f TEXT for perplexity, --hellaswag FILE, or --needle N.")
    length = options.fit.ctx_size or (saved.chunks.length if saved else DEFAULT_CHUNK)
    unscored = args.unscored or (saved.chunks.unscored if saved else default_unscored(length))
    if saved and (length, unscored) != (saved.chunks.length, saved.chunks.unscored):
        raise SettingsError(
            f"{saved.path} was made with -c {saved.chunks.length} --unscored "
            f"{saved.chunks.unscored}. Leave both out, or make it again."
        )
    if unscored >= length:
        raise SettingsError(
            f"A chunk of {length} tokens has none to score. Raise -c above {unscored}."
        )
    tasks = hellaswag.read_tasks(_read(args.hellaswag), args.hellaswag) if args.hellaswag else []
    return EvalSuite(
        _read(args.file) if args.file else None,
        length,
        unscored,
        args.chunks if (args.chunks or 0) > 0 else None,
        hellaswag.draw(tasks, args.hellaswag_tasks),
        args.needle or (),
        args.needle_trials,
    )


def _read(name: str) -> str:
    text = read_text(os.path.expanduser(name), MAX_TEXT_BYTES, "Give the start of it.")
    if "\0" in text[:4096]:
        raise SettingsError(
            f"{name} is not text. Unpack an archive, or export Parquet as plain text or JSONL."
        )
    return text.replace("\r\n", "\n")


def _outputs(args: argparse.Namespace) -> tuple[Path | None, Path | None]:
    """Where the logits and the plot go."""
    from pintpot.evaluate.saved_logits import LLAMA_MAGIC, MAGIC

    save_to = _output(args.save_logits, "--save-logits", MAGIC, LLAMA_MAGIC)
    plot_to = _output(args.plot, "--plot", b"<svg")
    if save_to and plot_to and os.path.realpath(save_to) == os.path.realpath(plot_to):
        raise SettingsError("--save-logits and --plot name the same file. Give each its own.")
    if plot_to and plot_to.suffix.lower() in (".png", ".jpg", ".jpeg", ".pdf"):
        raise SettingsError(f"--plot draws SVG only. Name it {plot_to.with_suffix('.svg')}.")
    return save_to, plot_to


def _output(name: str | None, flag: str, *starts: bytes) -> Path | None:
    """Checked now, not after the tests. It replaces only an earlier file of its kind."""
    from pintpot.formats.output_file import check_target

    if not name:
        return None
    path = Path(os.path.expanduser(name))
    check_target(path, 0, overwrite=True)
    try:
        if path.exists():
            with path.open("rb") as file:
                if (start := file.read(8)) and not start.startswith(starts):
                    raise SettingsError(f"{flag} would overwrite {path}. Choose another name.")
    except OSError as error:
        raise SettingsError(f"{flag}: cannot write {path}: {error.strerror}.") from None
    return path


def _lengths(text: str) -> Sequence[int]:
    lengths = sorted({values.tokens(part) for part in text.split(",")})
    if not 0 < lengths[0] <= lengths[-1] <= 2**20:
        raise values.WrongValueError("lengths of up to 1M tokens, such as 4096,32K")
    return lengths


def _typed(read: Callable[[str], Any]) -> Callable[[str], Any]:
    def checked(text: str) -> Any:
        try:
            return read(text)
        except values.WrongValueError as error:
            raise argparse.ArgumentTypeError(f"it takes {error}, not {text!r:.40}") from None

    return checked
