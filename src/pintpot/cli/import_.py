"""`pintpot import`: another server's launch file in, pintpot's command out."""

import argparse
import json
import sys

from pintpot.cli.streams import notice, output, read_text
from pintpot.errors import SettingsError
from pintpot.migrate.importer import import_text
from pintpot.options import Options
from pintpot.options.config_file import MAX_BYTES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "FILE is a shell script, docker run, compose, .bat, PowerShell, systemd, models.ini, "
        f"llama-swap or a forum post, of up to {MAX_BYTES // 1024} KiB. Nothing in it is run."
    )
    option = parser.add_argument
    option("file", nargs="?", default="-", metavar="FILE", help="(default: standard input)")
    option("--pick", metavar="NAME", help="the service, preset or line, if there are several")
    option("--json", action="store_true", help="print settings, conflicts and notes as JSON")


def run(_: Options, args: argparse.Namespace) -> int:
    if args.file == "-" and sys.stdin.isatty():
        notice("Paste the command, then press Ctrl-D.")
    text = read_text(args.file, MAX_BYTES)
    try:
        imported = import_text(text, args.file, args.pick)
    except SettingsError as error:
        name = "standard input" if args.file == "-" else args.file
        raise SettingsError(f"Cannot import {name}. {_printable(str(error))}") from None
    if args.json:
        output(json.dumps(vars(imported), indent=2) + "\n")
    else:  # as comments, so that the whole is a script
        notes = "".join(f"# {_printable(note)}\n" for note in imported.notes)
        output(imported.command + ("\n" + notes if notes else ""))
    return 0


def _printable(text: str) -> str:
    """A file's text must not end a comment, or drive the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)
