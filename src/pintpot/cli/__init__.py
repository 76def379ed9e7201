"""The `pintpot` command. Each subcommand imports what it needs only when it runs."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

from pintpot.cli.flags import Group, add_flags, fill_in, settings_from
from pintpot.cli.streams import discard_stdout, mend_streams, notice
from pintpot.errors import PintpotError


class _Command(NamedTuple):
    """`cli/NAME.py` has `run(settings, args) -> int`, and may have `add_arguments(parser)`."""

    help: str
    groups: tuple[Group, ...]


_COMMANDS = {
    "serve": _Command("serve a model over HTTP", ("model", "server", "sampling")),
    "run": _Command("answer one prompt, or chat", ("model", "prompt", "sampling")),
    "bench": _Command("measure prefill and decode speed", ("model",)),
}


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
    parser = _Parser(prog="pintpot", description="Run Qwen3.6-35B-A3B on one machine.")
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version and exit")
    subparsers = parser.add_subparsers(dest="command", metavar="COMMAND")
    module: Any = None
    for name, command in _COMMANDS.items():
        subparser = subparsers.add_parser(
            name,
            help=command.help,
            description=f"{command.help.capitalize()}.",
            usage="%(prog)s -m MODEL [options]",
        )
        if argv[:1] == [name]:
            add_flags(subparser, command.groups)
            module = importlib.import_module(f"pintpot.cli.{name}")
            if hasattr(module, "add_arguments"):
                module.add_arguments(subparser)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        subparsers.choices.get(args.command, parser).error(f"unknown: {' '.join(unknown)}")
    if module is None:
        parser.print_help()
        return 2
    fill_in(args, _COMMANDS[args.command].groups, os.environ)
    status: int = module.run(settings_from(args), args)
    return status


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"pintpot: {message}. See `{self.prog} --help`.\n")

    def _get_option_tuples(self, option_string: str) -> list[Any]:
        """Match whole flags only: argparse would read `-mli` as `-m li`, and `-f` as `-fa`."""
        return []


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib import metadata  # slower to import than all the rest

        try:
            print(f"pintpot {metadata.version('pintpot')}")
        except metadata.PackageNotFoundError:
            print("pintpot (a source tree, not installed)")
        parser.exit()
