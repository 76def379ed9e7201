"""`pintpot rm`."""

import argparse

from pintpot.cli.streams import notice, output
from pintpot.cli.terminal import can_ask, confirm, file_size
from pintpot.errors import SettingsError
from pintpot.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="+", metavar="NAME", help="as `pintpot list` shows it")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask first")


def run(options: Options, args: argparse.Namespace) -> int:
    from pintpot.hub.remove import plan_removal

    # One wrong name deletes nothing.
    names = dict.fromkeys(plan_removal(name).name for name in args.names)
    if not (args.yes or can_ask()):
        raise SettingsError("There is no terminal to ask on, so nothing is deleted. Add --yes.")
    status = 0
    for name in names:
        removal = plan_removal(name)  # again, since shared files go with the last model
        what = f"{removal.name} ({file_size(removal.size)})"
        if not args.yes:  # a blob's name says nothing, so its link is shown
            notice("\n".join(f"  {file}" for file in removal.files if file.parent.name != "blobs"))
            if any(copy.store == "huggingface" for copy in removal.copies):
                notice("Other programs may use Hugging Face's cache too.")
        if args.yes or confirm(f"Delete {what}?"):
            removal.delete()
            output(f"Deleted {what}.\n")
        else:
            notice(f"{removal.name} is kept.")
            status = 1
    return status
