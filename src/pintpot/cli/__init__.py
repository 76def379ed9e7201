"""The `pintpot` command. Each subcommand imports what it needs only when it runs."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from pintpot.cli.flags import help, resolve
from pintpot.cli.streams import discard_stdout, mend_streams, notice, output
from pintpot.errors import PintpotError, SettingsError
from pintpot.migrate.flags.table import BY_KEY, TABLE
from pintpot.options import Options, lookup
from pintpot.options.command_flags import SERVE_GROUPS
from pintpot.options.flag import Group
from pintpot.options.parser import ParsedFlags, flag_name


class _Subcommand(NamedTuple):
    """`cli/NAME.py` has `run(options, args) -> int`, and may have `add_arguments(parser)`."""

    help: str
    groups: tuple[Group, ...]
    usage: str = "-m MODEL [options]"
    needs_model: bool = True  # if it has any groups
    passes_on: bool = False  # the words after -- are another program's


_LOADING: tuple[Group, ...] = (
    "model", "fit", "placement", "rope", "speculation", "images", "cache"
)  # fmt: skip
_COMMANDS = {
    "serve": _Subcommand(
        "serve a model over HTTP, or with no -m whichever one a request names",
        SERVE_GROUPS,
        "[-m MODEL] [options]",
        needs_model=False,
    ),
    "run": _Subcommand("answer one prompt, or chat", (*_LOADING, "prompt", "chat", "sampling")),
    "launch": _Subcommand(
        "start claude, codex or opencode with a local model, and a server if need be",
        SERVE_GROUPS,
        "AGENT [-m MODEL] [options of serve] [-- options of the agent]",
        needs_model=False,
        passes_on=True,
    ),
    "pull": _Subcommand(
        "download owner/repo:QUANT, or with no QUANT the best file for this machine",
        ("model", "fit", "images"),
        "MODEL [options]",
        needs_model=False,
    ),
    "list": _Subcommand("list the models on this machine", (), "[options]"),
    "rm": _Subcommand("delete downloaded models", (), "NAME [NAME ...] [--yes]"),
    "ps": _Subcommand("show the model that a server has loaded", (), "[options]"),
    "stop": _Subcommand("make a server unload its model", (), "[NAME] [options]"),
    "plan": _Subcommand("show what fits this machine, and why", SERVE_GROUPS),
    "import": _Subcommand(
        "turn another server's launch command into pintpot's", (), "[FILE] [options]"
    ),
    "export": _Subcommand(
        "write the plan for compose, systemd, llama.cpp or vllm",
        SERVE_GROUPS,
        "TARGET -m MODEL [options]",
    ),
    "bench": _Subcommand("measure prefill and decode speed", _LOADING),
    "eval": _Subcommand(
        "measure the quality of models and KV types, side by side",
        ("model", "fit", "placement", "rope"),
        "-m MODEL [MODEL ...] [options]",
        needs_model=False,
    ),
    "quantize": _Subcommand(
        "write a model as a smaller GGUF",
        ("model", "fit"),
        "-m MODEL -o FILE [options]",
        needs_model=False,
    ),
    "doctor": _Subcommand(
        "report the hardware and check the GPU kernels", _LOADING, "[options]", needs_model=False
    ),
}
_ALIASES = {"ls": "list"}


def module_of(command: str) -> str:
    return f"pintpot.cli.{command}{'_' * (command in ('import', 'list'))}"  # both are Python's


def main(argv: Sequence[str] | None = None) -> int:
    mend_streams()
    try:
        return _dispatch(list(sys.argv[1:] if argv is None else argv))
    except PintpotError as error:
        notice(f"pintpot: {error}")
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader has all that it wants
        discard_stdout()
        return 141


def _dispatch(argv: list[str]) -> int:
    argv[:1] = [_ALIASES.get(name, name) for name in argv[:1]]
    if not argv or argv[0] not in _COMMANDS:
        return _without_command(argv)
    name, *words = argv
    command = _COMMANDS[name]
    end = words.index("--") if command.passes_on and "--" in words else len(words)
    words, passed_on = words[:end], words[end + 1 :]
    module = importlib.import_module(module_of(name))
    parser = _Parser(
        prog=f"pintpot {name}",
        description=f"{command.help[0].upper()}{command.help[1:]}.",
        usage=f"%(prog)s {command.usage}",
    )
    if hasattr(module, "add_arguments"):
        module.add_arguments(parser)
    if command.groups:
        options, args = _read_flags(parser, command, words)
    else:
        args, rest = parser.parse_known_args(words)
        if rest:
            named = [flag_name(word) for word in rest if lookup.is_flag(word)]
            parser.error(f"unknown: {named[0]}" if named else "there are too many arguments")
        options = Options()
    args.words, args.passed_on = words, passed_on
    status: int = module.run(options, args)
    return status


def _without_command(argv: list[str]) -> int:
    parser = _Parser(
        prog="pintpot",
        description="Run Qwen3.6-35B-A3B on one machine.",
        usage="%(prog)s COMMAND [options]",
        epilog="`pintpot COMMAND --help` lists all of a command's flags.",
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, command in _COMMANDS.items():
        subparsers.add_parser(name, help=command.help)
    help.describe_main_flags(parser)
    if argv and lookup.is_flag(argv[0]) and argv[0] not in ("-h", "--help", "--version"):
        parser.error(f"a command comes first, as in `pintpot serve {flag_name(argv[0])} ...`")
    if argv and (near := lookup.nearest(argv[0], _COMMANDS)):
        parser.error(f"unknown: {argv[0]}. Did you mean {near}?")
    parser.parse_args(argv)
    parser.print_help()
    return 2


def _read_flags(
    parser: "_Parser", command: _Subcommand, words: list[str]
) -> tuple[Options, argparse.Namespace]:
    parser.epilog = help.EPILOG
    parser.add_argument("--help-all", action=_HelpAll, nargs=0, help=argparse.SUPPRESS)
    parser.add_argument("--usage", action="help", help=argparse.SUPPRESS)
    parser.add_argument("--version", action=_Version, nargs=0, help=argparse.SUPPRESS)
    flags = ParsedFlags(TABLE, command.groups)
    own = flags.read_words(words, parser.options())
    operands = parser.operand_count()
    help.describe(parser, command.groups)
    args = parser.parse_args(flags.positional[:operands] + own)

    extra = flags.positional[operands:]
    if extra and extra[0].strip() and "model" not in flags.values:  # as vLLM takes it
        flags.put("model", extra[0], extra.pop(0))
    if any(not word.strip() for word in extra):
        parser.error("one argument is blank. Is there a space after a backslash?")
    for name in flags.unknown:
        parser.error(f"unknown: {name}.{TABLE.suggestion(name)}")
    if extra:  # not shown, since it may be half of a key
        after = flags.preceding[-len(extra)]
        parser.error(
            f"an argument{after and f' after {after}'} belongs to no flag. Put quotes around a "
            "value with spaces"
        )

    settings = resolve(flags, os.environ)
    if command.needs_model and not settings.values.get("model"):
        raise SettingsError("Name a model with -m. To try pintpot on a small one, use -m demo.")
    for note in settings.notes:
        notice(f"pintpot: {note}")
    os.environ.update(settings.environ)
    for key in (key for key, flag in BY_KEY.items() if flag.group in command.groups):
        setattr(args, key, settings.values.get(key))
    return settings.options, args


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        stop = "" if message.endswith((".", "?")) else "."
        self.exit(2, f"pintpot: {message}{stop} See `{self.prog} --help`.\n")

    def options(self) -> dict[str, bool]:
        """For each name of a flag, whether it takes a value."""
        return {name: act.nargs != 0 for act in self._actions for name in act.option_strings}

    def operand_count(self) -> int:
        operands = [action for action in self._actions if not action.option_strings]
        return sys.maxsize if any(each.nargs == "*" for each in operands) else len(operands)

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """Match whole flags only: argparse would read `--js` as `--json`."""
        return []


class _HelpAll(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        output(f"{parser.format_help()}\n{help.foreign_flags()}")
        parser.exit()


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata  # slower to import than all the rest

        try:
            print(f"pintpot {metadata.version('pintpot')}")
        except metadata.PackageNotFoundError:
            print("pintpot (a source tree, not installed)")
        parser.exit()
